"""rembg: python cut_out.py MODEL_FOLDER OUTPUT"""

import os
import sys

import numpy as np
from rembg import new_session, remove

folder, output = sys.argv[1:]
os.environ["U2NET_HOME"] = folder  # it takes models from nowhere else
session = new_session("u2net_custom", model_path=f"{folder}/model.onnx")
picture = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
np.save(output, remove(picture, session=session, only_mask=True))
