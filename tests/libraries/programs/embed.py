"""fastembed: python embed.py cuda|cpu MODEL_FOLDER OUTPUT"""

import sys

import numpy as np
from fastembed import TextEmbedding

if __name__ == "__main__":
    where, folder, output = sys.argv[1:]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=folder, cuda=where == "cuda", lazy_load=True)
    texts = [f"The kettle has boiled {count} times today." for count in range(8)]
    in_workers = list(model.embed(texts, batch_size=2, parallel=2))
    np.save(output, [*in_workers, *model.embed(texts)])
