"""Optimum: python extract.py MODEL_FOLDER OUTPUT"""

import sys

import numpy as np
import onnxruntime
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

folder, output = sys.argv[1:]
amd = [name for name in onnxruntime.get_available_providers() if name.startswith(("ROCM", "MIG"))]
provider = amd[0] if amd else "CPUExecutionProvider"
model = ORTModelForFeatureExtraction.from_pretrained(folder, provider=provider)
tokens = AutoTokenizer.from_pretrained(folder)(["The kettle has boiled."], return_tensors="np")
np.save(output, model(**tokens).last_hidden_state)
