"""Models that want what their grammar forbids. `prefer` gives the logits after the bytes so far."""

import numpy as np
import pytest

from llamakv import ToolCall
from tests.output.templates import model

TOOL = {"name": "f", "parameters": {"properties": {}}}


def wanting(speaker, *wishes):
    """Each wish gives the next byte, or None. The earlier ones are the likelier."""

    def prefer(said):
        logits = np.zeros(speaker.vocabulary.size, np.float32)
        for rank, wish in enumerate(reversed(wishes), 1):
            if byte := wish(said):
                logits[byte[0]] = rank
        return logits

    return prefer


def writing(text):
    return lambda said: text.encode()[len(said) :] if text.encode().startswith(said) else None


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("count", [1, 2])
def test_calls_end_where_the_model_would_go_on_with_text(choice, count):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
    prefer = wanting(speaker, writing(call * count + "The result is"), writing(call * 9))
    feed, outcome = speaker.generate(prefer, tools=[TOOL], tool_choice=choice, room=400)
    assert (outcome, sum(isinstance(event, ToolCall) for event in feed.events)) == ("stop", count)


@pytest.mark.parametrize(("wanted", "written"), [("[\n  7\n]", "[7]"), ("[]", "[]")])
def test_a_line_break_after_a_bracket_does_not_empty_it(wanted, written):
    speaker = model("Qwen-Qwen2.5-7B-Instruct", False)
    prefer = wanting(speaker, writing(wanted), lambda said: b"]", writing("[7"))
    assert speaker.generate(prefer, schema=list[int], room=9)[0].text() == written
