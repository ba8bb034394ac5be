"""Workloads whose true need on MIGraphX is known, and the most that a session holds in each."""

import random
from typing import NamedTuple

from tests.models import blank_rows, chain
from tests.support import MIGRAPHX

FLOAT = 4


class Workload(NamedTuple):
    width: int
    layers: int
    batches: list[int]
    static: bool = False
    bound: bool = False  # through an IOBinding, with the output left on the GPU

    @property
    def need(self):
        """Weights, input, output, and as scratch one tensor between two layers.

        A binding keeps its last input until the next one has been uploaded.
        """
        tensors = 4 if self.bound else 3
        return FLOAT * self.width * (self.layers * self.width + tensors * max(self.batches))

    @property
    def program(self):
        """What a compiling process holds: the weights and the scratch."""
        return FLOAT * self.width * (self.layers * self.width + max(self.batches))

    def peak(self, driver, session_class):
        """As the driver sees it, apart from HIP's own memory and BLAS workspaces."""
        driver.skip_arithmetic, driver.handle_workspace = 1, 0
        before = driver.gpu.allocated
        driver.gpu.reset_peaks()
        model = chain(self.width, self.layers, self.batches[0] if self.static else "batch")
        session = session_class(model, None, [MIGRAPHX])
        binding = session.io_binding()
        for batch in self.batches:
            feed = blank_rows(batch, self.width)
            if self.bound:
                binding.bind_cpu_input("x", feed["x"])
                binding.bind_output("y", "cuda")
                session.run_with_iobinding(binding)
            else:
                session.run(None, feed)
        assert session.get_providers()[0] == MIGRAPHX
        return driver.gpu.allocated_peak - before


WORKLOADS = {
    "weights alone": Workload(2048, 4, [1, 1], static=True),
    "one shape": Workload(1024, 2, [10_000] * 3, static=True),
    "growing": Workload(1024, 2, list(range(2000, 20_001, 3000))),
    "random": Workload(1024, 2, random.Random(0).sample(range(1, 20_000), 8)),
    "bound": Workload(1024, 2, [10_000] * 3, bound=True),
}
