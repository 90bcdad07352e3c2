"""Ask llama.cpp what it would allocate for a model, by loading it with `no_alloc`.

The function that returns the answer is C++, so it is read from the log.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.native.code_path import CodePath
from llamakv.native.context_params import context_params
from llamakv.native.library import collect_errors, collect_lines, lib
from llamakv.native.model import Model
from llamakv.native.sizes import Sizes

_UNUSED = re.compile(r"model has unused tensor (\S+) \(size = (\d+) bytes")
_OVERRIDDEN = re.compile(r"Using metadata override \(.*?\) '(.*?)' = ")
_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE = re.compile(r": size = +([\d.]+) MiB")
# DeepSeek V4's compressor logs a size of 0 in a dry run. It has two tensors of floats this shape.
_COMPRESSOR = re.compile(r"state = (\d+) x (\d+), streams = (\d+)")
_GRAPH = re.compile(r"compute buffer size = +([\d.]+) MiB")
_MIB = 1 << 20
_SAFEST = CodePath(rotates=False)


@dataclass(frozen=True, slots=True)
class Allocation:
    layers: Counter[int]
    """The bytes of cells and recurrent state, by layer."""
    graph: int


class DryRun:
    """A model with no weights, on the CPU. It may abort wherever the real one would."""

    def __init__(
        self, path: Path, config: EngineConfig, monitor: LoadMonitor, *, generates: bool
    ) -> None:
        self._config = config
        silent = LoadMonitor(monitor.model, cancelled=monitor.cancelled)
        with collect_errors(quietly=True), collect_lines() as lines:
            self.model = Model(path, config, 0, silent, _SAFEST, generates=generates, dry=True)
        log = "\n".join(lines)
        self.unused = {name: int(size) for name, size in _UNUSED.findall(log)}
        """The bytes of each tensor that is not loaded, such as those of MTP layers."""
        self.overridden: list[str] = _OVERRIDDEN.findall(log)
        """The keys of `kv_overrides` that llama.cpp took."""

    def allocation(self, sizes: Sizes) -> Allocation:
        params = context_params(self._config, sizes, self.model.window)
        if not self.model.generates:
            params.embeddings, params.pooling_type = True, lib.LLAMA_POOLING_TYPE_NONE
        with collect_errors(quietly=True) as errors, collect_lines() as lines:
            if pointer := lib.llama_init_from_model(self.model.pointer, params):
                lib.llama_free(pointer)
        if not pointer:
            fix = "Leave kv_type out" if self._config.kv_type != "f16" else "Choose another model"
            cause = errors[0] if errors else "it gave no cause"
            raise ModelError(f"llama.cpp could not make a context: {cause}. {fix}.")
        return _read_allocation(lines)

    def close(self) -> None:
        self.model.close()


def _read_allocation(lines: list[str]) -> Allocation:
    """Each cache names its layers, and then gives their size together."""
    sizes: Counter[int] = Counter()
    layers: list[int] = []
    graph = 0.0
    for line in lines:
        if found := _LAYER.search(line):
            layers.append(int(found[1]))
        elif found := _GRAPH.search(line):
            graph += float(found[1])
        elif found := _COMPRESSOR.search(line):
            sizes.update(dict.fromkeys(layers, 2 * 4 * math.prod(map(int, found.groups()))))
            layers = []
        elif found := _CACHE.search(line):
            for layer in layers:
                sizes[layer] += round(float(found[1]) * _MIB / len(layers))
            layers = []
    return Allocation(sizes, round(graph * _MIB))
