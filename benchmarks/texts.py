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


@dataclass(frozen=True)
class Texts:
    """Token ids, so that every side gets exactly the same prompts."""

    prose: list[int]
    edits: list[list[int]]
    """Prompts whose continuation is mostly a copy of the code in them."""

    def take(self, count: int, *where: int) -> list[int]:
        """A passage. Each `where` gives another."""
        start = random.Random(repr((count, where))).randrange(len(self.prose) - count)
        return self.prose[start : start + count]


def read(model: Path) -> Texts:
    prose = re.sub(r"([-=*+~ ])\1{3,}", r"\1", "\n\n".join(topics[name] for name in sorted(topics)))
    with BlockingEngine(model, n_ctx=256, kernels="llama.cpp") as engine:
        return Texts(engine.tokenize(prose), [engine.tokenize(edit) for edit in _edits()])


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
