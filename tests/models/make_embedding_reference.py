"""Write embedding_reference.json: the token ids and vectors that sentence-transformers gives.

Run this file in an environment with sentence-transformers.
"""

import json
from pathlib import Path

import sentence_transformers

TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "How do I reset my password?",
    "a",
    "",
    "Crème brûlée, naïve façades and Ångström's café\u2014€3.50!",
    "東京は日本の首都です。 안녕하세요 Привет, мир 🙂",
    "def f(x):\n\treturn x ** 2  # square\r\n",
    "The key is " + "abc123" * 20 + " today.",
    "Tides rise and fall because the Moon and the Sun pull on the oceans. " * 14,
]

if __name__ == "__main__":
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    entries = [
        {"text": text, "ids": model.tokenizer.encode(text), "vector": [round(x, 4) for x in vector]}
        for text, vector in zip(TEXTS, model.encode(TEXTS).tolist(), strict=True)
    ]
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    made = json.dumps(f"sentence-transformers {sentence_transformers.__version__}")
    text = f'{{"made_with": {made}, "texts": [\n{lines}\n]}}\n'
    Path(__file__).with_name("embedding_reference.json").write_text(text)
