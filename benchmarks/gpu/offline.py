"""A pytest plugin that leaves out the tests whose parts would have to be downloaded."""

import pytest

_DOWNLOADED = {"real_model", "valkey_server", "ffmpeg", "minilm"}
_IN_NAMES = ("valkey", "warns_of_no_pooling")
"""These tests fetch such a part by themselves."""


def _downloads(item: pytest.Function) -> bool:
    named = any(word in item.name for word in _IN_NAMES)
    return named or not _DOWNLOADED.isdisjoint(item.fixturenames)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    left_out = [item for item in items if _downloads(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
