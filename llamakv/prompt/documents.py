"""Lay named texts out at the start of a prompt, so that every question shares them."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from llamakv.cache.drops import TokenMap
from llamakv.cache.tree import common_length
from llamakv.core.errors import ContextOverflowError, InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.results import Source
from llamakv.prompt.media.parts import PARTS
from llamakv.prompt.messages import Entry, Message, Retrieval, has_system, normalize
from llamakv.prompt.prompt import Memo, Prompt, ending_of

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder

INSTRUCTION = (
    "Answer from the documents above, concisely and factually. "
    "If they do not hold the answer, say so."
)

_SEARCH_INSTRUCTION = INSTRUCTION.replace("documents above", "documents that you are given")
_ROOM_TO_ANSWER = 256

Render = Callable[[Retrieval, Settings, "PromptBuilder"], Prompt]
"""Gives a question's prompt with these passages in it. It may be too long."""


@dataclass(frozen=True, slots=True)
class DocumentLayout:
    """A set's texts as the start of a prompt.

    The documents come first and the instruction after them, so either can change alone. A searched
    set has no body: its passages go before the text of the message that they were found for.
    """

    body: str = ""
    has_system: bool = True
    """False if the template refuses or ignores a system message."""
    sources: Sequence[Source] = ()
    """The documents in the body."""

    def frame(
        self,
        prompt: str | Sequence[Message],
        instruction: str,
        found: Mapping[int, Retrieval] | None = None,
    ) -> list[dict[str, Any]]:
        """The messages behind the documents. A system message of theirs is the instruction.

        `found` has the passages for some of the messages, by their index.
        """
        if instruction == INSTRUCTION and not self.body:
            instruction = _SEARCH_INSTRUCTION
        messages = normalize(prompt or [{"role": "system", "content": instruction}], None)
        for n, retrieval in (found or {}).items():
            messages[n]["content"] = passage_blocks(retrieval.sent) + messages[n]["content"]
        if not has_system(messages):
            messages.insert(0, {"role": "system", "content": instruction})
        system, *rest = messages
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

    def around(self, entries: Sequence[Entry]) -> list[dict[str, Any]]:
        found = {n: entry.retrieval for n, entry in enumerate(entries) if entry.retrieval}
        return self.layout.frame([entry.message for entry in entries], self.instruction, found)

    def sources(self, entries: Sequence[Entry]) -> list[Source]:
        last = next((entry.retrieval for entry in reversed(entries) if entry.retrieval), None)
        return [*(() if last is None else last.sources), *self.layout.sources]


@dataclass(frozen=True, slots=True)
class QuestionInput:
    """A question about a set, and the messages that earlier rounds of the tool loop have added."""

    layout: DocumentLayout
    token_map: TokenMap | None
    """What is left of the documents, if a policy has dropped some of their tokens."""
    memo: Memo
    question: str | Sequence[Message]
    added: Sequence[Entry]
    found: Mapping[int, Retrieval] = field(default_factory=dict)
    """In a searched set, the passages for one of the question's messages, by its index."""

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        return builder.checked(self.unchecked(builder, settings), settings)

    def unchecked(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        framed = self.layout.frame(self.question, settings.system or "", self.found)
        known = {n: entry.ids for n, entry in enumerate(self.added, len(framed)) if entry.ids}
        messages = normalize([*framed, *(entry.message for entry in self.added)], None)
        ending = ending_of(messages, settings)
        prompt = builder.unchecked(messages, settings, ending, known, self.memo)
        passages = [source for retrieval in self.found.values() for source in retrieval.sources]
        return replace(with_drops(prompt, self.token_map), sources=passages or self.layout.sources)


def with_drops(prompt: Prompt, token_map: TokenMap | None) -> Prompt:
    """The prompt without the tokens that were dropped from the same start before."""
    return prompt if token_map is None else prompt.through(token_map.follow(prompt.tokens))


def lay_out(
    builder: "PromptBuilder", texts: Mapping[str, str], settings: Settings
) -> tuple[DocumentLayout, Prompt | None]:
    """The layout, and the tokens that every question will start with.

    Texts that do not fit get no body and no tokens, and must be searched.
    """
    instruction = settings.system or ""
    most = room_for_documents(builder.context(settings))
    settings = replace(settings, system=None, cache=False, max_tokens=0, max_context=None)
    bare = DocumentLayout("", _takes_system(builder, settings))
    if not texts:
        return bare, None

    def tokens(body: str, then: str) -> list[int]:
        return builder.chat(replace(bare, body=body).frame("?", then), settings).tokens

    def start(body: str, whole: list[int]) -> int:
        return common_length(whole, tokens(body, "%" if instruction[:1] == "#" else "#"))

    try:
        builder.check_characters(sum(map(len, texts.values())), settings)
        blocks = [_block(name, text) for name, text in texts.items()]
        whole = tokens("".join(blocks), instruction)
    except ContextOverflowError:
        return bare, None
    if len(whole) > most and settings.overflow is None:
        return bare, None
    sources = [Source(document=n, text=text, start=0, end=len(text)) for n, text in texts.items()]
    layout = replace(bare, body="".join(blocks), sources=sources)
    # The last document is the likeliest to change, as a changed one moves there.
    checkpoints = (start("".join(blocks[:-1]), whole),) if builder.needs_checkpoints else None
    return layout, Prompt(
        whole[: start(layout.body, whole)], checkpoints=checkpoints, marks=[("system", 0)]
    )


def room_for_documents(context: int) -> int:
    """How many of a request's tokens the documents may take, leaving room to answer."""
    return context - min(_ROOM_TO_ANSWER, context // 8)


def token_counter(builder: "PromptBuilder") -> Callable[[str], int]:
    """For text within a message. It may be used only for as long as the builder may."""
    return lambda text: len(builder.tokenizer.encode_plain(text, leading_space=False))


def passage_blocks(passages: Sequence[Source]) -> str:
    return "".join(_block(passage.document, passage.text, passage.page) for passage in passages)


def with_passages(entry: Entry) -> dict[str, Any]:
    """An entry's message as the user gave it, but with its passages in it."""
    if entry.retrieval is None or not (blocks := passage_blocks(entry.retrieval.sent)):
        return entry.message
    if isinstance(content := entry.message["content"], list):  # Joining adds a line break.
        return {**entry.message, "content": [blocks[:-1], *content]}
    return {**entry.message, "content": blocks + (content or "")}


def _block(name: str, text: str, page: int | None = None) -> str:
    inside = text.replace("</document", "<\\/document").strip("\n")
    place = "" if page is None else f' page="{page}"'
    return f'<document name="{html.escape(name)}"{place}>\n{inside}\n</document>\n\n'


def _takes_system(builder: "PromptBuilder", settings: Settings) -> bool:
    try:
        one, other = (builder.chat("?", replace(settings, system=text)).tokens for text in "ab")
    except InvalidRequestError:
        builder.chat("?", settings)  # Raises if nothing can be rendered.
        return False
    return one != other
