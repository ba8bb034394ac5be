"""The cost of choosing a GPU: lock the ledger, read it and sysfs, decide, record and release."""

import resource

from benchmarks.timing import duration, seconds_per_call
from ortrocm.sharing import admission
from ortrocm.sharing.claim import new_claim
from ortrocm.sharing.ledger import open_ledger
from ortrocm.sizes import GIB, parse_limit


def place():
    request = admission.Request(admission.candidates(), parse_limit("1GiB", "memory_limit"))
    admission.reserve(request, timeout=0).release()


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
gpus, holdings, costs = admission.candidates(), [], []
for count in (64, 640):
    with open_ledger() as ledger:
        while len(holdings) < count:
            holdings.append(ledger.record(new_claim(gpus[len(holdings) % 8].key, GIB, GIB)))
    costs += seconds_per_call(place, calls=5)
    print(f"{len(gpus)} GPUs, {count} claims: {duration(costs[-1])}, {costs[-1] / costs[0]:.1f}x")
