"""What a child process does to show that this build of llama.cpp loads on this CPU."""

from collections.abc import Iterator

from llamakv.native import devices


def load(_: object) -> Iterator[list[str]]:
    yield devices.cpu_features()
