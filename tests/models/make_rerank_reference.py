"""Write rerank_reference.json: a cross-encoder's scores, and BERT's token ids in many scripts.

Run this file in an environment with sentence-transformers.
"""

# ruff: noqa: RUF001
import json
from pathlib import Path

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "New York City is famous for the Metropolitan Museum of Art.",
    "In Berlin leben rund 3,7 Millionen Menschen.",
    "",
    "About four million live there. " + "The city lies on the Spree, in the north-east. " * 12,
]
LONG = [(QUERY, TEXTS[-1] * 5), (TEXTS[-1] * 5, TEXTS[1]), (TEXTS[-1] * 3, TEXTS[-1] * 4)]
SCRIPTS = [
    "भारत की राजधानी नई दिल्ली है।",
    "আমি বাংলায় গান গাই",
    "தமிழ் ஒரு பழமையான மொழி",
    "ನಮಸ್ಕಾರ; നമസ്കാരം; ਪੰਜਾਬੀ; සිංහල",
    "ภาษาไทย ง่าย ພາສາລາວ မြန်မာ ខ្មែរ བོད་སྐད",
    "اللُّغَةُ العَرَبِيَّة؟ می\u200cخواهم",
    "שָׁלוֹם עוֹלָם",
    "ΟΔΥΣΣΕΥΣ και Ἀθῆναι",
    "Йошкар-Ола, ёлка, Україна",
    "İstanbul ılık Straße ẞ Tiếng Việt ǅ",
    "がぎぐ パン ｶﾞ 漢字 﨑 𠀀 한국어 ＡＢＣ",
    "ქართული Հայերեն አማርኛ",
    "a\u00adb c\u200bd e\x0bf g\x85h i\u2028j k\u00a0l m\ufeffn o\x00p q\ue000r \ufffd",
    "1\ufe0f\u20e3 ❤\ufe0f 👩\u200d🚀 ≠ ½ ™ ▁a a▁b ##s $5+x^2",
    "д" * 100 + " " + "д" * 101 + " " + "é" * 101,
]

if __name__ == "__main__":
    import sentence_transformers

    model = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")

    def scores(pairs):
        return [round(score, 4) for score in model.predict(pairs).tolist()]

    reference = {
        "made_with": f"sentence-transformers {sentence_transformers.__version__}",
        "scores": scores([(QUERY, text) for text in TEXTS]),
        "truncated": scores(LONG),
        "ids": [model.tokenizer.encode(text, add_special_tokens=False) for text in SCRIPTS],
    }
    lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in reference.items())
    Path(__file__).with_name("rerank_reference.json").write_text(f"{{\n{lines}\n}}\n")
