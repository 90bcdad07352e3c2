"""Small generated models with a real model's weight types, to try and time the machine on."""

import contextlib
import tempfile
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from pathlib import Path

import gguf
import numpy as np

_Type = gguf.GGMLQuantizationType
_NOT_WEIGHTS = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")
_WEIGHT_TYPES = {int(kind) for kind in gguf.GGML_QUANT_SIZES if kind.name not in _NOT_WEIGHTS}
_HEAD, _EXPERTS, _USED_EXPERTS = 64, 8, 2
_TIMED_WIDTH, _TIMED_LAYERS = 1024, 3
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


@dataclass(frozen=True, slots=True)
class StandIn:
    """A Llama. Its matrices hold zeros, which are valid in every type and cost as much as any."""

    width: int
    experts: bool
    types: tuple[int, ...]
    """Of each matrix, layer by layer."""

    @classmethod
    def with_each(cls, weights: Mapping[int, int], experts: bool) -> "StandIn":
        """A tiny one, with a layer of each type in `weights`."""
        kinds = sorted(weights.keys() & _WEIGHT_TYPES) or [int(_Type.F32)]
        return cls(256, experts, tuple(kind for kind in kinds for _ in _matrices(256, experts)))

    @classmethod
    def with_mix(cls, weights: Mapping[int, int], experts: bool) -> "StandIn | None":
        """One that is worth timing, or None if the model is smaller than it.

        `weights` has the bytes of each type, and the types get the same shares here.
        """
        kinds = sorted(weights.keys() & _WEIGHT_TYPES)
        ends = list(accumulate(_values_in(weights[kind], kind) for kind in kinds))
        sizes = [prod(shape) for shape in _matrices(_TIMED_WIDTH, experts).values()] * _TIMED_LAYERS
        if not ends or ends[-1] < sum(sizes):
            return None
        middles = (end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
        types = (kinds[bisect(ends, middle / sum(sizes) * ends[-1])] for middle in middles)
        return cls(_TIMED_WIDTH, experts, tuple(types))

    @contextlib.contextmanager
    def written(self) -> Iterator[Path]:
        """Raises OSError if there is no room for a temporary file."""
        with tempfile.TemporaryDirectory(prefix="llamakv-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "stand-in.gguf")
            with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
                self._describe(writer)
                self._add_tensors(writer)
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            yield path

    @property
    def _layers(self) -> int:
        return len(self.types) // len(_matrices(self.width, self.experts))

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(1024)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(_hidden(self.width, self.experts))
        writer.add_block_count(self._layers)
        writer.add_head_count(self.width // _HEAD)
        writer.add_head_count_kv(self.width // _HEAD // 4)
        writer.add_layer_norm_rms_eps(1e-5)
        if self.experts:
            writer.add_expert_count(_EXPERTS)
            writer.add_expert_used_count(_USED_EXPERTS)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(_TOKENS)
        special = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
        writer.add_token_types([int(kind) for kind in special + [gguf.TokenType.BYTE] * 256])

    def _add_tensors(self, writer: gguf.GGUFWriter) -> None:
        random, types = np.random.default_rng(0), iter(self.types)
        floats = {"token_embd": (len(_TOKENS), self.width), "output_norm": (self.width,)}
        for layer in range(self._layers):
            floats |= {f"blk.{layer}.{norm}": (self.width,) for norm in ("attn_norm", "ffn_norm")}
            if self.experts:
                floats[f"blk.{layer}.ffn_gate_inp"] = (_EXPERTS, self.width)
            for name, (*rows, columns) in _matrices(self.width, self.experts).items():
                kind = _Type(next(types))
                values, size = gguf.GGML_QUANT_SIZES[kind]
                blocks = np.zeros((*rows, columns // values * size), np.uint8)
                writer.add_tensor(f"blk.{layer}.{name}.weight", blocks, raw_dtype=kind)
        # Tokens must differ, or a router would send them all to the same experts.
        for name, shape in floats.items():
            writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 8)


def _hidden(width: int, experts: bool) -> int:
    return max(width // 2, 256) if experts else 2 * width


def _matrices(width: int, experts: bool) -> dict[str, tuple[int, ...]]:
    hidden = _hidden(width, experts)
    count, suffix = ((_EXPERTS,), "_exps") if experts else ((), "")
    return {
        "attn_q": (width, width),
        "attn_k": (width // 4, width),
        "attn_v": (width // 4, width),
        "attn_output": (width, width),
        f"ffn_gate{suffix}": (*count, hidden, width),
        f"ffn_up{suffix}": (*count, hidden, width),
        f"ffn_down{suffix}": (*count, width, hidden),
    }


def _values_in(size: int, kind: int) -> int:
    values, block = gguf.GGML_QUANT_SIZES[_Type(kind)]
    return size // block * values
