"""Lay named texts out at the start of a prompt, so that every question shares them."""

import html
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llamakv.cache.drops import TokenMap
from llamakv.cache.tree import common_length
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.media.parts import PARTS
from llamakv.prompt.messages import Entry, Message, normalize
from llamakv.prompt.prompt import Memo, Prompt, ending_of

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder

INSTRUCTION = (
    "Answer from the documents above, concisely and factually. "
    "If they do not hold the answer, say so."
)

_LISTED = 20
_ROOM_TO_ANSWER = 256


@dataclass(frozen=True, slots=True)
class DocumentLayout:
    """A set's texts as the start of a prompt.

    The documents come first and the instruction after them, so either can change alone.
    """

    body: str = ""
    has_system: bool = True
    """False if the template refuses or ignores a system message."""

    def frame(self, prompt: str | Sequence[Message], instruction: str) -> list[dict[str, Any]]:
        """The messages behind the documents. A system message of theirs is the instruction."""
        system, *rest = normalize(
            prompt or [{"role": "system", "content": instruction}], instruction
        )
        if parts := system.get(PARTS):
            raise next(iter(parts.values())).error("is in the instruction. Put it in the question")
        lead = self.body + system["content"]
        if self.has_system:
            return [{"role": "system", "content": lead}, *rest]
        if rest and rest[0]["role"] == "user":
            return [{**rest[0], "content": f"{lead}\n\n{rest[0]['content']}"}, *rest[1:]]
        return [{"role": "user", "content": lead}, *rest]


@dataclass(frozen=True, slots=True)
class Frame:
    """Documents and an instruction, to put in front of messages."""

    layout: DocumentLayout
    instruction: str

    def around(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return self.layout.frame(messages, self.instruction)


@dataclass(frozen=True, slots=True)
class QuestionInput:
    """A question about a set, and the messages that earlier rounds of the tool loop have added."""

    layout: DocumentLayout
    token_map: TokenMap | None
    """What is left of the documents, if a policy has dropped some of their tokens."""
    memo: Memo
    question: str | Sequence[Message]
    added: Sequence[Entry]

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        framed = self.layout.frame(self.question, settings.system or "")
        known = {n: entry.ids for n, entry in enumerate(self.added, len(framed)) if entry.ids}
        messages = normalize([*framed, *(entry.message for entry in self.added)], None)
        ending = ending_of(messages, settings)
        prompt = builder.unchecked(messages, settings, ending, known, self.memo)
        return builder.checked(with_drops(prompt, self.token_map), settings)


def with_drops(prompt: Prompt, token_map: TokenMap | None) -> Prompt:
    """The prompt without the tokens that were dropped from the same start before."""
    return prompt if token_map is None else prompt.through(token_map.follow(prompt.tokens))


def lay_out(
    builder: "PromptBuilder", texts: Mapping[str, str], settings: Settings
) -> tuple[DocumentLayout, Prompt | None]:
    """The layout, and the tokens that every question will start with."""
    instruction = settings.system or ""
    most = (
        room_for_documents(builder.context(settings)) if settings.overflow is None else sys.maxsize
    )
    option = "n_ctx" if settings.max_context is None else "max_context"
    settings = replace(settings, system=None, cache=False, max_tokens=0, max_context=None)
    blocks = [_block(name, text) for name, text in texts.items()]
    layout = DocumentLayout("".join(blocks), _takes_system(builder, settings))
    if not texts:
        return layout, None

    def tokens(body: str, then: str) -> list[int]:
        return builder.chat(replace(layout, body=body).frame("?", then), settings).tokens

    def start(body: str, whole: list[int]) -> int:
        return common_length(whole, tokens(body, "%" if instruction[:1] == "#" else "#"))

    try:
        whole = tokens(layout.body, instruction)
    except ContextOverflowError:
        whole = None
    if whole is None or len(whole) > most:
        raise _too_much(builder, texts, len(whole or ()), min(most, builder.limit), option)
    # The last document is the likeliest to change, as a changed one moves there.
    checkpoints = (start("".join(blocks[:-1]), whole),) if builder.needs_checkpoints else None
    return layout, Prompt(
        whole[: start(layout.body, whole)], checkpoints=checkpoints, marks=[("system", 0)]
    )


def room_for_documents(context: int) -> int:
    """How many of a request's tokens the documents may take, leaving room to answer."""
    return context - min(_ROOM_TO_ANSWER, context // 8)


def _block(name: str, text: str) -> str:
    inside = text.replace("</document", "<\\/document").strip("\n")
    return f'<document name="{html.escape(name)}">\n{inside}\n</document>\n\n'


def _takes_system(builder: "PromptBuilder", settings: Settings) -> bool:
    try:
        one, other = (builder.chat("?", replace(settings, system=text)).tokens for text in "ab")
    except InvalidRequestError:
        builder.chat("?", settings)  # Raises if nothing can be rendered.
        return False
    return one != other


def _too_much(
    builder: "PromptBuilder", texts: Mapping[str, str], total: int, most: int, option: str
) -> ContextOverflowError:
    sample = 8 * builder.limit  # A longer text is estimated from its start.
    sizes = {}
    for name, text in texts.items():
        counted = builder.tokenizer.encode_plain(text[:sample], leading_space=False)
        sizes[name] = round(len(counted) * max(1, len(text) / sample))
        if sum(sizes.values()) > 4 * builder.limit:
            sample = min(sample, 512)
    largest = sorted(sizes, key=lambda name: -sizes[name])
    listed = ", ".join(f"{name!r} {sizes[name]:,}" for name in largest[:_LISTED])
    more = f", and {len(largest) - _LISTED:,} smaller" if len(largest) > _LISTED else ""
    needed = f"{total:,}" if total else f"over {builder.limit:,}"
    return ContextOverflowError(
        f"With their names and the instruction, the documents take {needed} tokens, and {most:,} "
        f"leave room to answer. Their texts take about: {listed}{more}. Use fewer, raise {option} "
        "if the model allows it, or in Python pass overflow=KeyDiff()."
    )
