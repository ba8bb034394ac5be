"""insightface: python recognise.py MODEL_FOLDER OUTPUT"""

import pickle
import sys

import numpy as np
from insightface.model_zoo import get_model

folder, output = sys.argv[1:]
model = get_model(f"{folder}/model.onnx")
model.prepare(ctx_id=0)
face = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
np.save(output, [model.get_feat(face), pickle.loads(pickle.dumps(model)).get_feat(face)])
