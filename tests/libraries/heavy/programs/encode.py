"""sentence-transformers: python encode.py MODEL_FOLDER OUTPUT"""

import sys

import numpy as np
from sentence_transformers import SentenceTransformer

folder, output = sys.argv[1:]
model = SentenceTransformer(folder, backend="onnx")
np.save(output, model.encode(["The kettle has boiled.", "The train is late."]))
