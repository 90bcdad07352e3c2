"""Texts that overfill a tiny model's context, and a few facts to find among them."""

import random
import time

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FACTS = {
    "bees.md": "Marta keeps the bees behind the greenhouse.",
    "wifi.md": "The wifi password is tulip42.",
    "lunch.md": "Lunch is served at noon, in the greenhouse.",
}


def filler(documents=4, sentences=80):
    """No word of it is English."""
    dice = random.Random(0)

    def sentence():
        words = ("".join(dice.choices("qxzjv", k=5)) for _ in range(8))
        return " ".join(words).capitalize() + "."

    return {
        f"filler{n}.txt": " ".join(sentence() for _ in range(sentences)) for n in range(documents)
    }


def searched(engine, *arguments, texts=FACTS, **options):
    docs = engine.documents(*arguments, **{"max_tokens": 1, **options})
    docs.sync(filler() | texts)
    assert docs.searched
    return docs


def found(target, question, method="ask", **options):
    return [s.document for s in getattr(target, method)(question, **options).result().sources]


def settle():
    """A file that was written within a tick of the clock is always read again."""
    time.sleep(0.03)
