"""The error for a package of the `documents` extra that is not installed."""

import contextlib
from collections.abc import Iterator

from llamakv.core.errors import LlamaKVError


class MissingExtraError(LlamaKVError, ImportError):
    """The packages of the `documents` extra are not installed."""


@contextlib.contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    """For a block that imports one of the extra's packages."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the documents extra. In llamakv's folder, run: "
            "pip install '.[documents]'"
        ) from error
