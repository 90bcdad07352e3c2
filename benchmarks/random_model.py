"""Write a GGUF file of random weights.

That takes seconds: one pool of noise is quantized, and its blocks are drawn at random. The
embeddings dominate the residual stream, so a router's choice of experts varies with the token.
"""

import functools
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

_FILE_TYPES = {
    Type.Q4_K: gguf.LlamaFileType.MOSTLY_Q4_K_M,
    Type.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
    Type.IQ4_XS: gguf.LlamaFileType.MOSTLY_IQ4_XS,
    Type.IQ3_XXS: gguf.LlamaFileType.MOSTLY_IQ3_XXS,
    Type.Q2_K: gguf.LlamaFileType.MOSTLY_Q2_K,
    Type.MXFP4: gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
}


def quantize(matrix: NDArray[np.float32], kind: Type) -> NDArray[np.uint8]:
    """With ggml, since the gguf package writes no K-quants.

    For a type that must be told how important each column is, all are alike.
    """
    from llamakv.native.library import ggml_function

    blocks = np.empty(gguf.quant_shape_to_byte_shape(matrix.shape, kind), np.uint8)
    arguments = (c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    fill = ggml_function("ggml_quantize_chunk", c_size_t, *arguments)
    ones = np.ones(matrix.shape[-1], np.float32)
    must_know = ggml_function("ggml_quantize_requires_imatrix", c_bool, c_int)(kind)
    importance = ones.ctypes.data if must_know else None
    rows = matrix.reshape(-1, matrix.shape[-1])
    fill(kind, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, importance)
    return blocks


@functools.cache
def _noise_blocks(kind: Type, scale: float) -> NDArray[np.uint8]:
    """Quantized blocks of noise, one a row."""
    noise = np.random.default_rng(0).standard_normal((1021, 1024), np.float32) * np.float32(scale)
    return quantize(noise, kind).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])


class RandomModel:
    """A model file in the making, with a real model's vocabulary."""

    def __init__(self, path: Path, real: Path, kind: Type) -> None:
        self._path, self._kind, self._other_kind = path, kind, kind
        self._real = gguf.GGUFReader(real)
        self.random = np.random.default_rng(0)
        self.tokens = len(self._real.fields["tokenizer.ggml.tokens"].data)

    def quantize_only_experts(self) -> None:
        """Published mixtures often keep their other matrices in Q8_0. Call it before `begin`."""
        self._other_kind = Type.Q8_0

    def begin(
        self,
        architecture: str,
        width: int,
        layers: int,
        keys: dict[str, Any],
        last_norm: str = "output_norm",
    ) -> None:
        self._file = gguf.GGUFWriter(self._path, architecture)
        self._width = width
        for name, field in self._real.fields.items():
            if name.startswith("tokenizer."):
                self._file.add_key_value(name, field.contents(), *field.types)
        self._file.add_file_type(_FILE_TYPES[self._kind])
        self._file.add_context_length(32768)
        self._file.add_embedding_length(width)
        self._file.add_block_count(layers)
        self._file.add_layer_norm_rms_eps(1e-5)
        for key, value in keys.items():
            whole = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if whole else gguf.GGUFValueType.get_type(value)
            self._file.add_key_value(f"{architecture}.{key}", value, kind)
        self.matrix("token_embd", self.tokens, width, scale=1)
        fine = self._other_kind in (Type.BF16, Type.Q8_0)
        self.matrix("output", self.tokens, width, kind=None if fine else Type.Q6_K)
        self.norm(last_norm)

    def matrix(
        self,
        name: str,
        *shape: int,
        kind: Type | None = None,
        scale: float = 0.008,
        finer: bool = False,
    ) -> None:
        """Q4_K_M keeps half of its value and down projections `finer`, at six bits."""
        kind = kind or (self._kind if name.endswith("_exps") else self._other_kind)
        if finer and kind == Type.Q4_K:
            kind = Type.Q6_K
        blocks = _noise_blocks(kind, scale)
        count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[kind][0]
        drawn = blocks[self.random.integers(len(blocks), size=count)]
        self._file.add_tensor(f"{name}.weight", drawn.reshape(*shape[:-1], -1), raw_dtype=kind)

    def floats(self, name: str, values: NDArray[Any]) -> None:
        self._file.add_tensor(name, values.astype(np.float32))

    def norm(self, name: str, size: int | None = None) -> None:
        self.floats(f"{name}.weight", np.ones(size or self._width))

    def attention(self, layer: int, queries: int, keys: int, *, gated: bool = False) -> None:
        self.matrix(f"blk.{layer}.attn_q", queries * (2 if gated else 1), self._width)
        self.matrix(f"blk.{layer}.attn_k", keys, self._width)
        self.matrix(f"blk.{layer}.attn_v", keys, self._width, finer=layer % 2 == 1)
        self.matrix(f"blk.{layer}.attn_output", self._width, queries)

    def head_norms(self, layer: int, head_size: int) -> None:
        self.norm(f"blk.{layer}.attn_q_norm", head_size)
        self.norm(f"blk.{layer}.attn_k_norm", head_size)

    def feed_forward(self, layer: int, hidden: int, *experts: int) -> None:
        tail, odd = "_exps" if experts else "", layer % 2 == 1
        self.matrix(f"blk.{layer}.ffn_gate{tail}", *experts, hidden, self._width)
        self.matrix(f"blk.{layer}.ffn_up{tail}", *experts, hidden, self._width)
        self.matrix(f"blk.{layer}.ffn_down{tail}", *experts, self._width, hidden, finer=odd)

    def shared_expert(self, layer: int, hidden: int) -> None:
        self.matrix(f"blk.{layer}.ffn_gate_shexp", hidden, self._width)
        self.matrix(f"blk.{layer}.ffn_up_shexp", hidden, self._width)
        self.matrix(f"blk.{layer}.ffn_down_shexp", self._width, hidden)

    def router(self, name: str, *experts: int) -> None:
        self.floats(f"{name}.weight", self.random.normal(0, 0.02, (*experts, self._width)))

    def bias(self, name: str, *shape: int) -> None:
        self.floats(f"{name}.bias", self.random.normal(0, 0.02, shape))

    def close(self) -> None:
        self._file.write_header_to_file()
        self._file.write_kv_data_to_file()
        self._file.write_tensors_to_file()
        self._file.close()
