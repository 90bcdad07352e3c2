"""Short-lived contexts beside the engine's own, for measurements that must not disturb it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llamakv.core.config import EngineConfig, KvType
from llamakv.core.errors import EngineClosedError
from llamakv.native.context import Context
from llamakv.native.library import lib
from llamakv.native.model import Model
from llamakv.native.sizes import Sizes


class ScratchContexts:
    """Any thread may use it beside the worker, and even after the model is freed."""

    def __init__(self, model: Model, config: EngineConfig, sizes: Sizes) -> None:
        self.recurrent, self.n_vocabulary = model.recurrent, model.vocabulary.size
        self.rope_type: int = lib.llama_model_rope_type(model.pointer)
        self.rope_sizes = model.numbers("rope.dimension_count")
        self.head_sizes = {kind: model.head_sizes(kind) for kind in ("key", "value")}
        self._model: Model | None = model
        self._config, self._sizes = config, sizes
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def context(
        self,
        cells: int,
        batch: int,
        sequences: int,
        kv_type: KvType | None = None,
        observer: Callable[[Any], None] = lambda params: None,
    ) -> Iterator[Context]:
        """One at a time. It runs llama.cpp's own kernels, as ours belong to the worker's."""
        with self._lock:
            if (model := self._model) is None:
                raise EngineClosedError("The engine is closed. Open a new one.")
            cells = model.with_same_rope(cells, self._sizes.cells)
            config = self._config.model_copy(update={"kv_type": kv_type or self._config.kv_type})
            sizes = Sizes(cells, batch, 1, sequences, self._sizes.n_threads)
            with contextlib.closing(Context(model, config, sizes, observer)) as context:
                yield context
            model.release_file_pages()

    def close(self) -> None:
        with self._lock:
            self._model = None
