"""Real text for the workloads, from Python's own documentation and standard library."""

import inspect
import random
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from llamakv import BlockingEngine

_CHATML = "<|im_start|>{role}\n{content}<|im_end|>\n"


@dataclass(frozen=True)
class Texts:
    """Token ids, so that every side gets exactly the same prompts."""

    prose: list[int]
    edits: list[list[int]]
    """Prompts whose continuation is mostly a copy of the code in them."""

    chat: list[dict[str, str]]
    """A history of about 2,000 tokens."""
    chat_ids: list[int]
    turns: list[tuple[str, list[int]]]
    """Next messages of 20 tokens, each with the tokens that it adds to the history."""

    def take(self, count: int, *where: int) -> list[int]:
        """A passage. Each `where` gives another."""
        start = random.Random(repr((count, where))).randrange(len(self.prose) - count)
        return self.prose[start : start + count]


def words() -> list[str]:
    return prose_text().split()


def read(model: Path) -> Texts:
    text, chat, written = words(), [{"role": "system", "content": "Be brief."}], ""
    with BlockingEngine(model, n_ctx=256, kernels="llama.cpp") as engine:
        while len(chat_ids := engine.tokenize(written)) < 2000:
            for role in ("user", "assistant"):
                chat.append({"role": role, "content": " ".join(text[:30])})
                text = text[30:]
            written = "".join(_CHATML.format(**message) for message in chat)
        prose = engine.tokenize(" ".join(words()[:20000]))
        asked = [engine.detokenize(prose[n : n + 20]).strip() for n in range(9000, 17000, 100)]
        endings = [
            _CHATML.format(role="user", content=a) + "<|im_start|>assistant\n" for a in asked
        ]
        turns = list(zip(asked, map(engine.tokenize, endings), strict=True))
        edits = [engine.tokenize(edit) for edit in _edits()]
        return Texts(engine.tokenize(prose_text()), edits, chat, chat_ids, turns)


def prose_text() -> str:
    return re.sub(r"([-=*+~ ])\1{3,}", r"\1", "\n\n".join(topics[name] for name in sorted(topics)))


def _edits() -> list[str]:
    prompts = []
    for function, old, new in (
        (textwrap.TextWrapper._wrap_chunks, "chunks", "words"),
        (shlex.shlex.__init__, "instream", "source"),
        (inspect.formatargvalues, "args", "names"),
        (textwrap.TextWrapper._handle_long_word, "cur_line", "line"),
        (inspect.getcomments, "object", "target"),
    ):
        code = textwrap.dedent(inspect.getsource(function))
        first_line = re.sub(rf"\b{old}\b", new, code.splitlines()[0])
        prompts.append(
            f"Here is a function:\n```python\n{code}```\n"
            f"Here is the same function, with `{old}` renamed to `{new}`:\n"
            f"```python\n{first_line}\n"
        )
    return prompts
