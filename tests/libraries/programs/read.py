"""rapidocr, with the models in its wheel: python read.py cuda|cpu OUTPUT"""

import sys

import cv2
import numpy as np
from rapidocr import RapidOCR

where, output = sys.argv[1:]
page = np.full((120, 480, 3), 255, np.uint8)
cv2.putText(page, "PLATFORM 9", (20, 80), cv2.FONT_HERSHEY_SIMPLEX, 2, (0, 0, 0), 4)
result = RapidOCR(params={"EngineConfig.onnxruntime.use_cuda": where == "cuda"})(page)
np.save(output, [repr((result.txts, result.scores))])
