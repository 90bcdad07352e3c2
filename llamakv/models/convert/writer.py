"""Stream a checkpoint's tensors into a GGUF file, a few megabytes at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from llamakv.models.convert.checkpoint import Damaged, Floats, StoredTensor, Unsupported
from llamakv.models.convert.layout import Layout, Metadata, Weight

_CHUNK_ELEMENTS = 1 << 18  # Quantizing makes several passes, so a chunk should stay in cache.
_VALUES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32, str: Value.STRING}


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor to write."""

    weight: Weight
    stored: StoredTensor
    kind: Type

    @property
    def shape(self) -> tuple[int, ...]:
        if self.weight.half is not None:
            experts, rows, columns = self.weight.shape
            return experts, rows // 2, columns
        return self.weight.shape[::-1] if self.weight.transposed else self.weight.shape

    @property
    def size(self) -> int:
        block, block_size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block * block_size

    def chunks(self) -> Iterator[Floats]:
        rows, head = self.shape[0], self.weight.rotary_head
        unit = head or 1
        step = max(_CHUNK_ELEMENTS // math.prod(self.shape[1:]) // unit, 1) * unit
        whole = self.stored.rows(0, self.shape[1]).T if self.weight.transposed else None
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            chunk = self.stored.rows(start, stop) if whole is None else whole[start:stop]
            if self.weight.half is not None:
                chunk = np.split(chunk, 2, axis=1)[self.weight.half]
            if head:
                pairs = np.arange(head).reshape(2, -1).T.ravel()
                chunk = chunk.reshape(-1, head, *self.shape[1:])[:, pairs].reshape(chunk.shape)
            yield np.ascontiguousarray(chunk)


def match_tensors(layout: Layout, stored: dict[str, StoredTensor], kind: Type) -> list[Tensor]:
    """Pair every weight with its source, and let none of the checkpoint's be left out."""
    named = {name.removeprefix(layout.prefix): tensor for name, tensor in stored.items()}
    tensors = []
    for weight in layout.weights:
        source = named.get(weight.source)
        if source is None:
            raise Damaged(f"its weights lack {weight.source}")
        source.check(weight.shape)
        if weight.exact or len(weight.shape) == 1:
            chosen = Type.F32
        else:
            row = weight.shape[0 if weight.transposed else -1]
            block = gguf.GGML_QUANT_SIZES[kind][0]
            chosen = Type.F16 if block > 1 and (row % block or weight.sensitive) else kind
        tensors.append(Tensor(weight, source, chosen))
    used = {weight.source for weight in layout.weights}
    for name in named:
        if name not in used and not name.endswith(layout.ignored):
            raise Unsupported(f"it has a tensor that its architecture does not, {name}")
    return tensors


def write_gguf(
    path: Path,
    layout: Layout,
    metadata: Metadata,
    tensors: list[Tensor],
    progress: Callable[[int], None],
) -> None:
    """Write the file. `progress` gets the number of bytes of `tensors` written so far."""
    writer = gguf.GGUFWriter(path, layout.architecture)
    settings = {f"{layout.architecture}.{key}": value for key, value in layout.settings.items()}
    for key, value in (settings | metadata).items():
        if isinstance(value, list | bytes):
            writer.add_array(key, value)
        elif key == "general.sampling.top_k":
            writer.add_key_value(key, value, Value.INT32)
        else:
            writer.add_key_value(key, value, _VALUES[type(value)])
    for name, array in layout.computed.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.weight.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.kind
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # GGUFWriter takes only whole tensors, and an embedding table can be gigabytes.
    with path.open("ab") as file:

        def align() -> None:
            file.write(bytes(-file.tell() % writer.data_alignment))

        align()
        for array in layout.computed.values():
            file.write(array.tobytes())
            align()
        written = 0
        for tensor in tensors:
            for chunk in tensor.chunks():
                written += file.write(_encode(chunk, tensor))
                progress(written)
            align()


def _encode(chunk: Floats, tensor: Tensor) -> bytes:
    peak = np.abs(chunk).max()
    if not np.isfinite(peak):
        raise Damaged(f"{tensor.stored.name} holds values that are not finite")
    if tensor.kind == Type.F16 and peak > np.finfo(np.float16).max:
        raise Unsupported(f"{tensor.stored.name} holds values too large for F16 (try :BF16)")
    return gguf.quantize(chunk, tensor.kind).tobytes()
