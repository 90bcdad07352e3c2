"""Check that valid calls arrive, and that calls which arrive are valid.

python -m tests.output.arrival    every schema of every source, in one format of each kind
"""

import contextlib
import json
import random
import re
import sys
from collections import Counter

import numpy as np
from jsonschema import Draft202012Validator

from llamakv import ToolCall, ToolCallDelta
from llamakv.core.options import check_options, combine
from llamakv.output.layout import FREE_KEY
from llamakv.output.parser import Parser
from llamakv.output.writing import write_calls
from tests.output import schemas
from tests.output.templates import model

KINDS = [
    "Qwen-Qwen3-0.6B",  # JSON
    "Qwen3-Coder",  # Bare strings on lines of their own
    "GLM-4.7-Flash",  # Bare strings
    "deepseek-ai-DeepSeek-V4",  # Bare strings that are marked as such
    "Kimi-K3",  # A type beside each value
    "openbmb-MiniCPM5-1B",  # CDATA
    "MiniMax-M3",  # Tags at every depth
    "google-gemma-4-31B-it",
    "LFM2.5-8B-A1B",  # Python
]
CLOSING = np.ones(256)
CLOSING[list(b"\"'<>/]})|\n")] = 30
CLOSING[list(b",\\0123456789b")] = 5
CLOSING[128:] = 0.1


class Subject:
    """One tool in one format."""

    def __init__(self, name, parameters):
        self.model = model(name, True)
        self.form = self.model.form
        options = {"tools": [{"name": "f", "parameters": parameters}], "parallel_tool_calls": False}
        settings = combine(check_options(options))
        self.tool = settings.tools[0]
        self.matcher = self.model.compiler.grammars(self.form, settings).calls

    def read(self, text):
        """The arguments of the one call that the text is, which its deltas must spell too."""
        parser = Parser(self.form, [self.tool])
        parts = [part for at in range(0, len(text), 3) for part in parser.push(text[at : at + 3])]
        *deltas, call = parts + parser.finish(cut=False)
        assert isinstance(call, ToolCall), (text, call)
        assert all(isinstance(delta, ToolCallDelta) for delta in deltas), text
        assert json.loads("".join(delta.arguments for delta in deltas)) == call.arguments
        return call.arguments

    def check_arrival(self, arguments):
        """Says whether the call came back equal, or else why it cannot."""
        if not Draft202012Validator(self.tool.parameters).is_valid(arguments):
            return "keys or types that the schema does not offer"
        arguments = plain(arguments)
        if not can_write(self.form, arguments, self.tool.parameters):
            return "no spelling in this format"
        call = {"id": "abcdefghi", "function": {"name": "f", "arguments": arguments}}
        text = write_calls(self.form, [call]).lstrip()
        matcher, tokens = self.matcher.deep_copy(), self.model.compiler.tokens(text)
        taken = matcher.try_consume_tokens(tokens)
        assert taken == len(tokens), (text, self.text(tokens[:taken]), self.tool.parameters)
        assert matcher.is_accepting(), text
        read = self.read(text)
        if json.dumps(read) == json.dumps(arguments):
            return "equal"
        # Bare text does not say whether it is 5 or "5", where the schema allows both.
        assert self.form.string_argument == self.form.argument is not None, (text, read)
        assert alike(read, arguments), (text, read)
        assert Draft202012Validator(self.tool.parameters).is_valid(read), (text, read)
        return "another value with the same spelling"

    def check_validity(self, rng):
        """Lets chance write a call, and says what became of it."""
        matcher, tokens = self.matcher.deep_copy(), []
        vocabulary = self.model.vocabulary
        weights = np.concatenate([CLOSING, np.full(vocabulary.size - 256, 20.0)])
        ends = np.where(weights > 5, 1, 1e-6)
        spelled = [self.model.compiler.tokens(text) for text in self.closers()]
        while not matcher.is_stopped():
            if len(tokens) > 1500:
                return "too long"
            following = rng.choice(spelled)
            if rng.random() > 0.2 or matcher.validate_tokens(following) < len(following):
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                allowed = np.unpackbits(mask, None, vocabulary.size, "little")
                assert not matcher.is_error(), (self.text(tokens), matcher.get_error())
                # Most states have one way out among many ways on.
                sums = np.cumsum((weights if rng.random() < 0.7 else ends) * allowed)
                following = [int(np.searchsorted(sums, rng.random() * sums[-1], "right"))]
            assert matcher.consume_tokens(following), (self.text(tokens), matcher.get_error())
            tokens += following
        arguments = self.read(text := self.text(tokens))
        with contextlib.suppress(ValueError):
            self.tool.schema.check(arguments)
            return "valid"
        assert self.tool.schema.loosened, (text, self.tool.schema.json)
        return "refused afterwards, by a part that was logged"

    def closers(self):
        """What chance would take too long to spell, and what may confuse a parser."""
        form = self.form
        head, _, tail = (form.string_argument or "").partition("{value}")
        texts = [tail.partition("{key}")[0], "\n" + head.partition("{key}")[0], form.quote]
        texts += ["<![CDATA[", "]]>" + tail] * form.cdata
        return [*filter(None, texts * 3), "null", "True", "[]", form.call_closer or "}"]

    def text(self, tokens):
        ends = self.model.vocabulary.end_of_generation
        pieces = (self.model.vocabulary.piece(t) for t in tokens if t not in ends)
        return b"".join(pieces).decode(errors="replace")


def plain(value):
    """The same value in the spelling that grammars prefer: 1 for 1.0."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and value < 1e99 else value


def can_write(form, arguments, parameters):
    """A key that no schema names, and that has no quotes, must be free of the markup around it."""

    def keys(value):
        inner = value.values() if isinstance(value, dict) else value
        deeper = [k for v in inner if form.item_key and isinstance(v, dict | list) for k in keys(v)]
        return [*(value if isinstance(value, dict) else ()), *deeper]

    if form.argument is None or form.quote:
        return True
    named = parameters["properties"]
    free = [key for key in keys(arguments) if key not in named]
    return all(re.fullmatch(FREE_KEY, key) and key != form.item_key for key in free)


def alike(read, written):
    """Whether they differ only in strings that spell the other value."""
    if isinstance(written, dict) and isinstance(read, dict) and written:
        return list(read) == list(written) and all(alike(read[k], written[k]) for k in read)
    if isinstance(written, list) and isinstance(read, list) and written:
        return len(read) == len(written) and all(map(alike, read, written))
    if read == written or all(value in ("", [], {}) for value in (read, written)):
        return True
    return isinstance(written, str) and json.dumps(read) == json.dumps(json.loads(written))


def sources(count):
    rng = random.Random(0)
    made = [schemas.generated(rng) for _ in range(count)]
    return {"generated": made, "suite": schemas.suite(), "bfcl": schemas.bfcl()}


def check(name, tools, samples):
    outcomes, rng = Counter(), random.Random(name)
    for parameters, calls in tools:
        subject = Subject(name, parameters)
        outcomes.update(subject.check_arrival(arguments) for arguments in calls)
        outcomes.update(subject.check_validity(rng) for _ in range(samples))
    return outcomes


if __name__ == "__main__":
    for source, tools in sources(300).items():
        for name in sys.argv[1:] or KINDS:
            print(source, len(tools), name, dict(check(name, tools, 2).most_common()), flush=True)
