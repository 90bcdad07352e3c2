"""A pytest plugin that leaves out the tests whose parts would have to be downloaded."""

import pytest

_DOWNLOADED = {"real_model", "valkey_server", "ffmpeg"}


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    left_out = [item for item in items if _DOWNLOADED.intersection(item.fixturenames)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
