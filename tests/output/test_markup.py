import re

import pytest

from llamakv.events import Text
from llamakv.output.sentences import Sentences
from llamakv.output.spoken import SpokenSentences

HIDDEN = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "[TOOL_CALLS]"]


@pytest.mark.parametrize("size", [1, 4, 999])
@pytest.mark.parametrize(
    ("opener", "said", "spoken"),
    [
        ("", "<think>Hm. So.</think>\n\nYes. Go", ["Yes.", "Go"]),
        ("<think>", "Hm. So.</think>Yes.", ["Yes."]),
        ("", "<think>Never closed. No.", []),
        ("", 'Wait<tool_call>{"a": "B. C."}</tool_call> Done.', ["Wait", "Done."]),
        ("", "Sure.[TOOL_CALLS]find{}", ["Sure."]),
        ("", "Is 1 <<th 2 [T] so. A <thi", ["Is 1 <<th 2 [T] so.", "A <thi"]),
        (
            "",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Yes. Go.",
            ["Yes.", "Go."],
        ),
    ],
)
def test_reasoning_and_calls_are_not_spoken_and_offsets_still_index_the_text(
    opener, said, spoken, size
):
    reader, found = SpokenSentences(Sentences(), opener, dict(enumerate(HIDDEN))), []
    parts = re.split(f"({'|'.join(map(re.escape, HIDDEN))})", said)
    for n, part in enumerate(parts):
        pieces = [part[at : at + size] for at in range(0, len(part), size)]
        events = (
            [Text("", (HIDDEN.index(part),), None)]
            if n % 2
            else [Text(p, (), None) for p in pieces]
        )
        found += [sentence for event in events for sentence in reader.push(event)]
    found += reader.push(None)
    text = "".join(parts[::2])
    assert [s.text for s in found] == [text[s.start : s.end] for s in found] == spoken
