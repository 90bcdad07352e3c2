"""The manifest of a saved conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from llamakv.api.saved.manifest import common_fields, read_common_fields
from llamakv.cache.drops import Drops, Mark
from llamakv.prompt.media.parts import to_json
from llamakv.prompt.messages import Entry, normalize
from llamakv.prompt.prompt import Prompt
from llamakv.worker.port import Port

KIND = "conversation"


@dataclass(frozen=True, slots=True)
class Transcript:
    """A conversation as it was read from a file."""

    entries: list[Entry]
    drops: Drops | None
    options: dict[str, Any]
    now: datetime


def write(
    messages: list[dict[str, Any]],
    known: Mapping[int, list[int]],
    prompt: Prompt | None,
    options: Mapping[str, Any],
    now: datetime,
) -> dict[str, Any]:
    return {
        "kind": KIND,
        "messages": [
            {**m, "content": [*map(to_json, parts)]}
            if isinstance(parts := m.get("content"), list)
            else m
            for m in messages
        ],
        "sampled": list(known.items()),
        "marks": _marks(prompt, len(messages)),
        "head": prompt.head if prompt and prompt.token_map else "",
        **common_fields(options, now, prompt),
    }


def read(manifest: Mapping[str, Any], port: Port, same_model: bool) -> Transcript:
    """Token ids mean nothing to another model, so it gets the messages alone."""
    messages = list(manifest["messages"])
    if messages:
        normalize(messages, None)
    options, now, token_map = read_common_fields(manifest, port, same_model)
    known = dict(manifest["sampled"]) if same_model else {}
    entries = [Entry(m, port.check_ids(known.get(n, ()))) for n, m in enumerate(messages)]
    marks = [(str(role), int(start)) for role, start in manifest["marks"]]
    marked = [*messages, {"role": "user", "content": ""}][: len(marks)]
    drops = None if token_map is None else Drops(marked, marks, token_map, str(manifest["head"]))
    return Transcript(entries, drops, options, now)


def _marks(prompt: Prompt | None, count: int) -> list[Mark]:
    """Those of `count` messages. After a rewind, the token map may hang on the next one's too."""
    if prompt is None or prompt.token_map is None:
        return []
    return prompt.marks[: count + (("user", prompt.token_map.base) in prompt.marks[count:])]
