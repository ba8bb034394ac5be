"""kokoro-onnx: python narrate.py MODEL_FOLDER OUTPUT"""

import sys

import numpy as np
from kokoro_onnx import Kokoro

folder, output = sys.argv[1:]
kokoro = Kokoro(f"{folder}/model.onnx", f"{folder}/voices.npz")
# A voice's shapes depend on what its kernels compute, so on the simulator it only loads.
if kokoro.sess.get_providers() == ["CPUExecutionProvider"]:
    np.save(output, kokoro.create("The train is late.", voice="plain")[0])
