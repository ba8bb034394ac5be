"""Serves an ONNX model with TorchServe, on loopback: python serve.py MODEL [TORCHSERVE ARGUMENTS]

It writes model_store/, config.properties and TorchServe's own files in the working directory.
"""

import os
import subprocess
import sys
from pathlib import Path

import ortrocm

HERE = Path(__file__).resolve().parent
TOOLS = Path(sys.executable).parent

if len(sys.argv) < 2:
    sys.exit(__doc__)
model, *arguments = sys.argv[1:]

Path("model_store").mkdir(exist_ok=True)
archive = ["--model-name=onnx", "--version=1", "--export-path=model_store", "--force"]
archive += [f"--serialized-file={model}", f"--handler={HERE / 'handler.py'}"]
subprocess.run([TOOLS / "torch-model-archiver", *archive], check=True)

settings = {"metrics_mode": "prometheus"}
if gpus := ortrocm.devices():
    # Without nvidia-smi, this variable is how TorchServe counts GPUs.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(str(gpu.index) for gpu in gpus))
    os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
    settings["system_metrics_cmd"] = "-m gpu_metrics"

config = Path("config.properties")
kept = config.read_text() if config.exists() else ""
added = [f"{name}={value}" for name, value in settings.items() if f"{name}=" not in kept]
config.write_text("\n".join([*kept.splitlines(), *added, ""]))

command = ["--start", "--foreground", "--ncs", f"--ts-config={config}", "--model-store=model_store"]
os.execv(TOOLS / "torchserve", ["torchserve", *command, "--models", "onnx.mar", *arguments])
