"""The main job on the real MIGraphX: sentences through all-MiniLM-L6-v2, under a memory limit.

It starts twice on one compile cache, and twice more with hipMemGetInfo failing. It fails unless
each start stays on the GPU and within the limit, agrees with the CPU provider, and takes its figure
for free memory from the expected source, and unless each second start compiles nothing.
"""

import argparse
import sys
import tempfile
import time

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import ortrocm
from tests.models import downloaded, minilm
from tests.simulator import parts
from tests.simulator.driver import Driver
from tests.simulator.hosts import MIB
from tests.support import CPU, MIGRAPHX

from . import host

# They are short, since MIGraphX's CPU target takes a third of a second for each token.
SENTENCES = (
    "A dog chases a ball.",
    "Share prices fell today.",
    "The puppy is playing fetch.",
    "The stock market dropped.",
)
LIMIT = 256 * MIB
TOLERANCE = 1e-4


def tokenised():
    tokenizer = Tokenizer.from_file(downloaded("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest sentence, where the file asks for 128 tokens.
    encodings = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
        for name, field in fields.items()
    }


def embed(session, feed):
    """Each sentence's mean over its tokens, scaled to length 1."""
    sums = (session.run(None, feed)[0] * feed["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def start(source):
    """One start of the program, on the simulated host."""
    driver, started = Driver.attach(), time.monotonic()
    driver.mem_info_error = source != "hip"
    with ortrocm.InferenceSession(minilm(), memory_limit=LIMIT) as session:
        embeddings = embed(session, tokenised())
        host.report(
            embeddings=embeddings.tolist(),
            plan=str(session.plan),
            provider=session.plan.provider,
            source=session.plan.memory.source,
            enforced=session.plan.enforced,
            session_peak=session.memory_usage().peak,
            driver_peak=driver.gpu.peak,
            compiles=driver.compiles,
            loads=driver.loads,
            runs=driver.gpu.gemms,
            seconds=time.monotonic() - started,
        )


def check(seen, expected, source, first):
    """Prints one start's figures, and ends the program if they are not as they must be."""
    error = np.abs(np.array(seen["embeddings"]) - expected).max()
    print(
        f"  {'first' if first else 'second'} start: {seen['compiles']} compiles, "
        f"{seen['loads']} loads, {seen['seconds']:.0f} s; within {error:.1e} of the CPU provider; "
        f"peak {seen['session_peak'] // MIB} MiB, and {seen['driver_peak'] // MIB} with HIP's own",
        flush=True,
    )
    demands = {
        "be on MIGraphX": seen["provider"] == MIGRAPHX and seen["runs"] > 0,
        f"be within {TOLERANCE} of the CPU provider": error <= TOLERANCE,
        # Another order of summation always moves the last bits.
        "answer from MIGraphX, and not from the CPU provider": error > 0,
        f"take its figure from {source}": seen["source"] == source,
        "keep to its limit": seen["enforced"] and 0 < seen["session_peak"] <= LIMIT,
        "compile" if first else "compile nothing": (seen["compiles"] > 0) == first,
    }
    if unmet := [demand for demand, met in demands.items() if not met]:
        sys.exit(f"That start should {', and '.join(unmet)}.")


def main():
    packages = (parts.rocm7() / "packages.txt").read_text().split()
    print(*(each for each in packages if each.startswith(("libmigraphx", "libamdhip64-7"))))
    print("The GPU is simulated and runs no kernel. Answers are from MIGraphX's CPU target.")
    expected = embed(onnxruntime.InferenceSession(minilm(), providers=[CPU]), tokenised())
    for source in ("hip", "rocm_smi"):
        with tempfile.TemporaryDirectory() as cache:
            for first in (True, False):
                command = (__spec__.name, f"--start={source}")
                worker = host.worker_on(host.DEFAULT, "both", *command, ORTROCM_CACHE_DIR=cache)
                seen = host.report_of(worker)
                if first:
                    print(f"\n{seen['plan']}")
                check(seen, expected, source, first)
    print("\nEach sentence, and the nearest other:")
    embeddings = np.array(seen["embeddings"])
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        nearest = np.argsort(similarities)[-2]
        print(f"  {sentence:30}{SENTENCES[nearest]:30}{similarities[nearest]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", choices=("hip", "rocm_smi"), help=argparse.SUPPRESS)
    source = parser.parse_args().start
    start(source) if source else main()
