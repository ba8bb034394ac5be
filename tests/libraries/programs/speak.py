"""piper: python speak.py cuda|cpu VOICE TEXT OUTPUT"""

import sys

import numpy as np
from piper import PiperVoice, SynthesisConfig

where, path, text, output = sys.argv[1:]
voice = PiperVoice.load(path, use_cuda=where == "cuda")
without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize(text, without_noise)
np.save(output, [sample for chunk in chunks for sample in chunk.audio_float_array])
