"""A model's weights and what its file says about it."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError, UnreadableModelError
from llamakv.core.progress import LoadMonitor
from llamakv.core.shards import shard_paths
from llamakv.native.code_path import CodePath
from llamakv.native.file_guard import FileGuard
from llamakv.native.kernels import Kernels, packing
from llamakv.native.library import collect_errors, extension, lib
from llamakv.native.model_params import is_evictable, model_params
from llamakv.native.tensors import tensors
from llamakv.native.vocabulary import NativeVocabulary

_POOLINGS = {"1": "mean", "2": "cls", "3": "last", "4": "rank"}
_SET_ROTATION = (
    "_Z24llama_model_set_attn_rotP11llama_modelb",
    "?llama_model_set_attn_rot@@YAXPEAUllama_model@@_N@Z",
    "llama_model_set_attn_rot",
)


class Model:
    """Loaded weights. `close` frees them, after every context on them has been closed."""

    def __init__(
        self,
        path: Path,
        config: EngineConfig,
        n_gpu_layers: int,
        monitor: LoadMonitor,
        code_path: CodePath,
        *,
        generates: bool = True,
        cpu_experts: Sequence[int] = (),
        budgets: packing.Budgets | None = None,
        dry: bool = False,
        mtp: bool = False,
    ) -> None:
        """`generates` says that it is not just an encoder.

        The experts of the blocks in `cpu_experts` stay in RAM, wherever the rest of them goes.
        Without `budgets`, a code path that packs goes by the memory that is free.
        A `dry` model has no weights, and its contexts no buffers. `mtp` loads its MTP layers too.
        """
        self._params = model_params(config, n_gpu_layers, cpu_experts)
        self._params.load_mtp = mtp
        if dry:
            self._params.no_alloc, self._params.load_mode = True, lib.LLAMA_LOAD_MODE_NONE
        self._overrides = config.kv_overrides
        self.packs_nearly_all = False
        self.generates, self.code_path = generates, code_path
        self.pointer: Any = None
        self.files = shard_paths(path)
        self.guard = FileGuard(self.files)
        self.kernels = None if code_path.isa is None else Kernels.create(code_path.isa)
        try:
            with self.guard.remapping_held():
                self.guard.check_loading()
                # Asked now, because the file may be another by the time that it matters.
                listed = tensors(path)
                if self.kernels is not None and code_path.packs:
                    budgets = budgets or packing.choose(
                        listed, evictable=is_evictable(config), gpu_layers=n_gpu_layers
                    )
                    self.kernels.allow_packing(budgets)
                    self.packs_nearly_all = budgets.nearly_all and not code_path.repacks
                self.pointer = self._load(path, monitor)
                names = [tensor.name for tensor in listed]
                self._has_long_rope = any("rope_factors_long" in name for name in names)
                self.has_head = "cls.weight" in names or "cls.output.weight" in names
                self.guard.check_loading()
            if sys.platform == "linux" or not config.use_mmap:
                self.guard.close_unless_mapped()
            if self.packs_nearly_all:
                # Every step reads them, and an idle engine's would be evicted with the rest.
                self.guard.make_private(packing.never_packed(listed))
            self._check_runs(path)
            if set_rotation := extension(_SET_ROTATION, None, ctypes.c_void_p, ctypes.c_bool):
                set_rotation(self.pointer, code_path.rotates)
            self.vocabulary = NativeVocabulary(
                lib.llama_model_get_vocab(self.pointer), self.metadata
            )
        except BaseException:
            self.close()
            raise
        self.n_layers: int = lib.llama_model_n_layer(self.pointer)
        self.n_gpu_layers = self.n_layers if n_gpu_layers < 0 else min(n_gpu_layers, self.n_layers)
        self.uploads = bool(cpu_experts) or 0 < n_gpu_layers <= self.n_layers
        """Whether a wide step copies weights from RAM to a GPU."""
        self.width: int = lib.llama_model_n_embd_out(self.pointer)
        self.pooling = self._declared_pooling() or "mean"
        self.reranks = self.pooling == "rank"
        self.n_ctx_train: int = lib.llama_model_n_ctx_train(self.pointer)
        self.window: int = lib.llama_model_n_swa(self.pointer)
        self.recurrent: bool = lib.llama_model_is_recurrent(
            self.pointer
        ) or lib.llama_model_is_hybrid(self.pointer)
        self.has_rope: bool = lib.llama_model_rope_type(self.pointer) != lib.LLAMA_ROPE_TYPE_NONE

    def metadata(self, key: str) -> str | None:
        """A scalar from the file's header, as text."""
        if (value := self._overrides.get(key)) is not None:
            return str(value).lower() if isinstance(value, bool) else str(value)
        length = lib.llama_model_meta_val_str(self.pointer, key.encode(), b"", 0)
        if length < 0:
            return None
        buffer: Any = ctypes.create_string_buffer(length + 1)
        lib.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return bytes(buffer.value).decode(errors="replace")

    def numbers(self, key: str) -> list[int]:
        """One of the architecture's numbers, and then its sliding-window layers' if they differ."""
        name = f"{self.metadata('general.architecture')}.{key}"
        return [int(n) for n in map(self.metadata, (name, f"{name}_swa")) if n and n.isdigit()]

    def head_sizes(self, kind: str) -> list[int]:
        """Of a `key` or a `value`."""
        width, heads = lib.llama_model_n_embd(self.pointer), lib.llama_model_n_head(self.pointer)
        return self.numbers(f"attention.{kind}_length") or [width // max(heads, 1)]

    @property
    def n_ctx_original(self) -> int:
        return [*self.numbers("rope.scaling.original_context_length"), self.n_ctx_train][0]

    def uses_long_rope(self, cells: int) -> bool:
        """LongRoPE has two sets of factors, and the size of the context picks one."""
        return self._has_long_rope and cells > self.n_ctx_original

    def with_same_rope(self, cells: int, main: int) -> int:
        """The cells that a second context needs, to rotate keys as one of `main` cells does."""
        return max(cells, self.n_ctx_original + 1) if self.uses_long_rope(main) else cells

    def release_file_pages(self) -> None:
        """After the warm-up, so that weights which the kernels have packed are not held twice."""
        running = self.kernels.running() if self.kernels is not None else ()
        if not self.uploads and any("matmul" in name for name in running):
            self.guard.release_pages()

    def close(self) -> None:
        if self.pointer:
            with self.guard.remapping_held():
                lib.llama_model_free(self.pointer)
            self.pointer = None
        self.guard.close()
        if self.kernels is not None:
            self.kernels.close()

    def _load(self, path: Path, monitor: LoadMonitor) -> Any:
        params = self._params
        params.use_extra_bufts = self.code_path.repacks
        total = sum(file.stat().st_size for file in self.files)
        stopped: list[BaseException] = []

        def on_progress(fraction: float, _: object) -> bool:
            try:
                monitor.report("load", round(fraction * total), total)
                self.guard.check_loading()
            except BaseException as error:  # ctypes would print it and carry on.
                stopped.append(error)
            return not stopped

        monitor.report("load", 0, total)
        params.progress_callback = lib.llama_progress_callback(on_progress)
        with collect_errors() as errors:
            pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
        if stopped:
            if pointer:
                lib.llama_model_free(pointer)
            raise stopped[0]
        if not pointer:
            self.guard.check_loading()
            raise UnreadableModelError(path, errors[0] if errors else "it gave no cause")
        return pointer

    def _declared_pooling(self) -> str | None:
        key = f"{self.metadata('general.architecture')}.pooling_type"
        # Most rerankers' files leave it to llama-server's --reranking.
        implied = "rank" if self.has_head and not self.generates else None
        return _POOLINGS.get(self.metadata(key) or "", implied)

    def _check_runs(self, path: Path) -> None:
        """Decoding with any of these would abort the process, or give nothing of use."""
        architecture = self.metadata("general.architecture")
        vocabulary = lib.llama_model_get_vocab(self.pointer)
        if (
            lib.llama_model_has_encoder(self.pointer)
            or lib.llama_model_is_diffusion(self.pointer)
            or not (self.generates or self._declared_pooling())
            or not vocabulary
            or lib.llama_vocab_type(vocabulary) == lib.LLAMA_VOCAB_TYPE_NONE
        ):
            raise ModelError(
                f"{path} ({architecture}) is not a decoder-only text model with a tokenizer, nor "
                "an encoder that names its pooling. Choose a chat, completion or embedding model."
            )
