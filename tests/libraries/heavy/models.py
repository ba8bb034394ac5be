"""Fills a folder with what each library needs, so that the library itself needs no network."""

import shutil
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from tests.libraries.test_libraries import TOKENIZER, files
from tests.models import downloaded, minilm
from tests.support import run

BUILD = Path(__file__).parents[3] / "build/libraries"
SPOKEN = "The train is late."


def folder_for(library):
    folder = BUILD / library
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        _FILLERS[library](partial)
        partial.rename(folder)
    return folder


def _random_model(folder, nodes, shapes, weights):
    """For libraries that publish their models on no model hub: the same inputs and outputs."""
    draw = np.random.default_rng(0).standard_normal
    tensors = [numpy_helper.from_array(draw(s, np.float32) / 9, n) for n, s in weights.items()]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
    graph = helper.make_graph(nodes, "random", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    save(model, folder / "model.onnx")


def _segmenter(folder):
    nodes = [
        helper.make_node("Conv", ["x", "wide"], ["features"], pads=[1] * 4),
        helper.make_node("Relu", ["features"], ["positive"]),
        helper.make_node("Conv", ["positive", "narrow"], ["y"]),
    ]
    shapes = {"x": [1, 3, 320, 320], "y": [1, 1, 320, 320]}
    _random_model(folder, nodes, shapes, {"wide": (32, 3, 3, 3), "narrow": (1, 32, 1, 1)})


def _face_embedder(folder):
    nodes = [
        helper.make_node("Flatten", ["x"], ["pixels"]),
        helper.make_node("MatMul", ["pixels", "w"], ["y"]),
    ]
    shapes = {"x": [1, 3, 112, 112], "y": [1, 128]}
    _random_model(folder, nodes, shapes, {"w": (3 * 112 * 112, 128)})


def _kokoro(folder):
    model = downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    shutil.copy(model, folder / "model.onnx")
    np.savez(folder / "voices.npz", plain=np.zeros((510, 1, 256), np.float32))


def _whisper(folder):
    export = ("optimum.commands.optimum_cli", "export", "onnx", "--model", "openai/whisper-tiny")
    speak = Path(__file__).parents[1] / "programs/speak.py"
    for command in (
        ("-m", *export, "--task", "automatic-speech-recognition-with-past", folder),
        (speak, "cpu", files("piper")[0], SPOKEN, folder / "speech.npy"),
    ):
        result = run(sys.executable, *command)
        assert result.returncode == 0, result.stderr


def _minilm(folder):
    shutil.copy(minilm(), folder / "model.onnx")
    for name in TOKENIZER:
        shutil.copy(downloaded("Xenova/all-MiniLM-L6-v2", name), folder / name)


_FILLERS = {
    "rembg": _segmenter,
    "insightface": _face_embedder,
    "kokoro_onnx": _kokoro,
    "onnx_asr": _whisper,
    "optimum": _minilm,
    "sentence_transformers": _minilm,
}
