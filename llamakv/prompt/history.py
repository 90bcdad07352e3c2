"""A conversation's next prompt, with its earlier drops kept.

After a drop only the last turns are rendered, and the rest comes from the token map. So a turn
costs the same however long the conversation has become.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llamakv.cache.drops import Drops
from llamakv.cache.tree import common_length
from llamakv.core.options import Settings
from llamakv.prompt.documents import Frame
from llamakv.prompt.messages import Entry, Message, has_system, normalize
from llamakv.prompt.prompt import Ending, Memo, Prompt

if TYPE_CHECKING:
    from llamakv.prompt.builder import PromptBuilder

# Templates rewrite the last turn once another follows, and some of them its opening too.
_RENDERED_TURNS = 3


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A conversation at one moment: all that its prompts are made from."""

    entries: Sequence[Entry]
    drops: Drops | None
    memo: Memo
    frame: Frame | None
    """The documents that lie under it, if any."""

    def framed(self) -> tuple[list[dict[str, Any]], dict[int, list[int]]]:
        """The messages as the template gets them, and the ids of replies by their index there."""
        messages = [entry.message for entry in self.entries]
        if self.frame is not None:
            messages = self.frame.around(self.entries)
        first = len(messages) - len(self.entries)
        return messages, {n: entry.ids for n, entry in enumerate(self.entries, first) if entry.ids}

    def prompt(self, builder: "PromptBuilder", settings: Settings, ending: Ending) -> Prompt:
        """Its prompt, which may be too long."""
        messages, known = self.framed()
        prompt = _next_prompt(builder, messages, known, self.drops, settings, ending, self.memo)
        sources = () if self.frame is None else self.frame.sources(self.entries)
        return replace(prompt, messages=messages, sources=sources)

    def opening(self, builder: "PromptBuilder", settings: Settings, text: str = "") -> Prompt:
        """The history, and a user's next message up to the end of `text`."""
        entries = [*self.entries, Entry({"role": "user", "content": text})]
        return replace(self, entries=entries).prompt(builder, settings, "unfinished")


@dataclass(frozen=True, slots=True)
class TurnInput:
    """The prompt for a conversation's reply."""

    history: Snapshot
    ending: Ending

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        return builder.checked(self.history.prompt(builder, settings, self.ending), settings)


@dataclass(frozen=True, slots=True)
class OpeningInput:
    """The start of the next turn's prompt, as far as it fits without a drop. For a prefill."""

    history: Snapshot
    text: str = ""

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        prompt = self.history.opening(builder, settings, self.text)
        fitted = replace(prompt, tokens=prompt.tokens[: builder.context(settings)])
        return builder.checked(fitted, replace(settings, max_tokens=0))


@dataclass(frozen=True, slots=True)
class CompactInput:
    """The history as the next turn will render it, without the header of that turn's message."""

    history: Snapshot

    def build(self, builder: "PromptBuilder", settings: Settings) -> Prompt:
        opening = self.history.opening(builder, settings)
        closed = self.history.prompt(builder, settings, "closed")
        header = len(opening.tokens) - common_length(opening.tokens, closed.tokens)
        return replace(opening.cut(header), marks=opening.marks[:-1], messages=closed.messages)


def _next_prompt(
    builder: "PromptBuilder",
    messages: Sequence[Message],
    known: Mapping[int, list[int]],
    drops: Drops | None,
    settings: Settings,
    ending: Ending,
    memo: Memo,
) -> Prompt:
    """`known` holds the ids that replies were sampled in, by the index of their message."""
    if drops is not None and (first := _anchor(drops, messages)):
        lead = int(has_system(messages[:1]))
        recent = normalize([*messages[:lead], *messages[first:]], None)
        ids = {n - first + lead: known[n] for n in range(first, len(messages)) if n in known}
        short = builder.unchecked(recent, settings, ending, ids, memo)
        if (head := short.marks[lead][1]) >= 0 and short.head == drops.head:
            base = drops.marks[first][1]
            token_map = drops.token_map.rebased(base).follow(short.tokens[head:])
            marks = [(role, at - head + base if at >= 0 else at) for role, at in short.marks[lead:]]
            checkpoints = short.checkpoints and tuple(
                stop - head + base for stop in short.checkpoints if stop > head
            )
            marks = drops.marks[:first] + marks
            # No other request has the short history, so its reply's ids would never be found.
            prompt = replace(short, marks=marks, checkpoints=checkpoints, remember=None)
            return prompt.through(token_map)
    # After a change further back the drops are forgotten, and the policy chooses anew.
    prompt = builder.unchecked(normalize(list(messages), None), settings, ending, known, memo)
    if drops is None or drops.token_map.base:
        return prompt
    return prompt.through(drops.token_map.follow(prompt.tokens))


def _anchor(drops: Drops, messages: Sequence[Message]) -> int:
    """A late user message before which nothing has changed, and which is not the first. Or 0."""
    turns = 0
    for n in range(min(len(drops.messages), len(drops.marks)) - 1, 1, -1):
        role, start = drops.marks[n]
        turns += role == "user"
        if (
            (turns >= _RENDERED_TURNS or start == drops.token_map.base)
            and role == "user"
            and start >= drops.token_map.base
            and n < len(messages)
            and messages[n]["role"] == "user"
            and messages[:n] == drops.messages[:n]
        ):
            return n
    return 0
