"""Real sentences: those of the language reference that ships with Python, for pydoc."""

import functools
import re
from pydoc_data.topics import topics

import numpy as np

from tests.models import downloaded

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@functools.cache
def sentences():
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    prose = (each for each in paragraphs if each[:1].isupper() and each.endswith("."))
    return sorted({one for each in prose for one in re.split(r"(?<=[.!?]) (?=[A-Z])", each)})


def requests(count, seed=0):
    """Lists of 1 to 32 sentences."""
    draw = np.random.default_rng(seed)
    picks = (draw.integers(len(sentences()), size=size) for size in draw.integers(1, 33, count))
    return [[sentences()[index] for index in pick] for pick in picks]


def minilm_feeds(count, seed=0):
    """Each batch is as long as its longest sentence, as embedding libraries make it."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(downloaded("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    for encodings in map(tokenizer.encode_batch, requests(count, seed)):
        yield {
            name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
            for name, field in FIELDS.items()
        }
