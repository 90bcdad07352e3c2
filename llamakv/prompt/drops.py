"""A conversation's next prompt, with its earlier drops kept.

After a drop only the last turns are rendered, and the rest comes from the token map. So a turn
costs the same however long the conversation has become.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llamakv.cache.token_map import TokenMap
from llamakv.core.options import Settings
from llamakv.prompt.builder import Prompt, PromptBuilder
from llamakv.prompt.chat import Ending, Mark, Memo
from llamakv.prompt.messages import Message, has_system, normalize

# Templates rewrite the last turn once another follows, and some of them its opening too.
_RENDERED_TURNS = 3


@dataclass(frozen=True, slots=True)
class Drops:
    """What a conversation's last prompt was made of, if it has lost tokens."""

    messages: Sequence[Message]
    marks: list[Mark]
    token_map: TokenMap
    head: str = ""

    def before(self, n: int) -> "Drops | None":
        """What still holds when message `n` is replaced, even by the same text."""
        starts = [start for _, start in self.marks[n:] if start >= 0]
        if not starts:
            return self
        if (kept := starts[0] - self.token_map.base) < 0:
            return None
        token_map = self.token_map.follow(self.token_map.logical[:kept])
        return replace(
            self, messages=self.messages[: n + 1], marks=self.marks[: n + 1], token_map=token_map
        )


def next_prompt(
    builder: PromptBuilder,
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
            prompt = replace(short, marks=drops.marks[:first] + marks, checkpoints=checkpoints)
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
