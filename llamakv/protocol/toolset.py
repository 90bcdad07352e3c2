"""The tools of one request, some of which a history may load as it goes."""

import json

from llamakv.protocol.job import Json


class Toolset:
    """OpenAI-shaped tools, by name.

    Templates list tools at the start of the prompt, so one that is added there later would cost
    the whole cache. A loaded tool is therefore described where it was loaded, and is marked
    `defer_loading`, which lets the model call it and keeps it out of that list.
    """

    def __init__(self) -> None:
        self._listed: list[Json] = []
        self._deferred: dict[str, Json] = {}
        self._loaded: dict[str, Json] = {}

    def add(self, tool: Json, *, deferred: bool = False) -> None:
        if deferred:
            self._deferred[name_of(tool)] = tool
        else:
            self._listed.append(tool)

    def load(self, name: str) -> str:
        """Let the model call a deferred tool. Returns what to tell it."""
        if (tool := self._deferred.pop(name, None)) is None:
            return f"The tool {name} is available."
        self._loaded[name] = tool
        return f"This tool is now available:\n{json.dumps(tool['function'], ensure_ascii=False)}"

    def remove(self, name: str) -> str:
        """Returns what to tell the model. A listed tool stays in the list, for the cache."""
        if tool := self._loaded.pop(name, None):
            self._deferred[name] = tool
        return f"The tool {name} is no longer available."

    def callable(self, *, searchable: bool) -> list[Json]:
        """Deferred tools are listed like any other unless the client can search for them."""
        listed = self._listed + ([] if searchable else list(self._deferred.values()))
        names = set(map(name_of, listed))
        loaded = [tool for name, tool in self._loaded.items() if name not in names]
        if not listed:  # A template says how to call tools only if it has some to list.
            return loaded
        return listed + [t | {"function": t["function"] | {"defer_loading": True}} for t in loaded]


def name_of(tool: Json) -> str:
    return str(tool["function"]["name"])
