"""onnx-asr: python transcribe.py MODEL_FOLDER OUTPUT"""

import sys

import numpy as np
import onnx_asr

folder, output = sys.argv[1:]
model = onnx_asr.load_model("whisper", folder)
speech = np.load(f"{folder}/speech.npy")
np.save(output, [model.recognize(speech, sample_rate=22_050, language="en")])
