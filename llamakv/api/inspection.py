"""What the server and the command line may know of an engine, beyond its public methods."""

import os
from typing import TYPE_CHECKING

from llamakv.api.engine import Engine

if TYPE_CHECKING:
    from llamakv.cache.pool import Pool
    from llamakv.worker.loading.load import Loaded


def source_of(engine: Engine) -> str | os.PathLike[str]:
    """The model as it was named. The engine need not be open."""
    return engine._worker.source


def loaded_by(engine: Engine) -> "Loaded":
    return engine._handle.session.loaded


def pool_of(engine: Engine) -> "Pool":
    """To be read only within `engine.run`."""
    return engine._handle.session.scheduler.pool
