"""Short-lived contexts beside the engine's own, for measurements that must not disturb it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamakv.config import EngineConfig, KvType
from llamakv.native.context import Context, Sizes
from llamakv.native.model import Model


@dataclass(frozen=True, slots=True)
class Side:
    """Its contexts run llama.cpp's own kernels, so any thread may use one beside the worker."""

    model: Model
    config: EngineConfig
    sizes: Sizes

    def context(
        self,
        cells: int,
        batch: int,
        sequences: int,
        kv_type: KvType | None = None,
        observer: Callable[[Any], None] = lambda params: None,
    ) -> Context:
        if self.model.uses_long_rope(self.sizes.n_ctx):
            cells = max(cells, self.model.n_ctx_original + 1)
        config = self.config.model_copy(update={"kv_type": kv_type or self.config.kv_type})
        sizes = Sizes(cells, batch, 1, sequences, self.sizes.n_threads)
        return Context(self.model, config, sizes, observer)
