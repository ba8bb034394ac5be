"""Batch inference with a pool of Ray actors, four to a GPU.

    python examples/ray_batch_inference.py MODEL.onnx INPUT.npy OUTPUT.npy

The model takes one input, whose first axis is the batch. OUTPUT.npy gets its first output.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
from ray.util import ActorPool

import ortrocm

SHARE = 0.25
BATCH_SIZE = 64


@ray.remote(num_gpus=SHARE, num_cpus=0)
class Model:
    def __init__(self, model):
        # Ray has chosen the GPU, and ortrocm makes the share a memory limit.
        self.session = ortrocm.InferenceSession(model, require_gpu=True)

    def predict(self, batch):
        return self.session.run(None, {self.session.get_inputs()[0].name: batch})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("model", "input", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    data = np.load(arguments.input)
    batches = [data[start : start + BATCH_SIZE] for start in range(0, len(data), BATCH_SIZE)]

    ray.init(ignore_reinit_error=True)
    places = int(ray.cluster_resources().get("GPU", 0) / SHARE)
    if not places:
        raise SystemExit("Ray has found no GPU. Start it with `ray start --head --num-gpus N`.")
    model = ray.put(arguments.model.read_bytes())
    pool = ActorPool([Model.remote(model) for _ in range(min(places, len(batches)))])
    results = pool.map(lambda actor, batch: actor.predict.remote(batch), batches)
    np.save(arguments.output, np.concatenate(list(results)))


if __name__ == "__main__":
    main()
