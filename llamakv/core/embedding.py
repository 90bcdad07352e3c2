"""What an embedding model or a reranker wants around a text, and what a call asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

InputType = Literal["query", "document"]
"""What a text is embedded as. Some models put a prompt of their own before each."""

PROMPT_KEY = "llamakv.embedding.prompt.{}"
"""Where a converted file has the prompt for a `query`, a `document`, and the `default` one."""
POOLS_PROMPT_KEY = "llamakv.embedding.pools_prompt"


@dataclass(frozen=True, slots=True, kw_only=True)
class Framing:
    """The tokens and prompts that the model was trained to find around a text."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    """A query and the text that is scored with it."""
    after: tuple[int, ...] = ()
    pair_template: str | None = None
    """A generating reranker's prompt, with `{query}` and `{document}`. It takes their place."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    pools_prompt: bool = True
    """Whether a prompt's tokens count towards the mean."""

    def prompt(self, input_type: InputType | None) -> str:
        return self.prompts.get(input_type or "default", self.prompts.get("default", ""))


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """How one call's texts become tokens."""

    truncate: bool | int = False
    """True cuts a text to what the model takes, and a number to that many tokens."""
    input_type: InputType | None = None
    query: str | None = None
    """Set if each text is to be scored with it."""


@dataclass(frozen=True, slots=True)
class ReadText:
    """One text, or a query and a text, as the model gets it."""

    tokens: list[int]
    truncated: bool = False
