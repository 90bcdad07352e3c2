"""A small task of multiple choice, and a text for perplexity."""

QUESTIONS = [
    ("The capital of France is", ["Paris", "Oslo", "New York City"]),
    ("Question: What do bees make?\nAnswer:", ["honey", "honeycomb toffee", "steel"]),
    ("Question: How many legs has a spider?\nAnswer:", ["eight", "8", "12", "two hundred"]),
    ("Water freezes at", ["0 °C", "100 °C", "room temperature"]),
    ("She opened her umbrella because", ["it began to rain.", "the soup was too salty."]),
    ("The Japanese word for Japan is", ["日本", "Deutschland"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    (
        "Mara keeps the bees behind the old mill, and her brother Tomas looks after the orchard. "
        "In spring they move the hives under the apple trees, and in autumn they sell what they "
        "have made at the market in the next town.\nQuestion: Who keeps the bees?\nAnswer:",
        ["Mara", "Tomas", "the miller's youngest daughter"],
    ),
]
"""Each context with its choices, the right one first. A space comes between the two."""

TEXT = " ".join(f"{context} {choices[0]}" for context, choices in QUESTIONS)
