"""A random-weight Q4_K_M model with Llama 3.2 1B's layers, so that nothing is tuned to a toy."""

import ctypes
from pathlib import Path

import gguf
import numpy as np

from benchmarks.sdist import CACHE

_WIDTH, _HIDDEN, _LAYERS, _HEADS, _KV_HEADS = 2048, 8192, 16, 32, 8


def shaped_model(real: Path) -> Path:
    """Written on first use. It has the real model's vocabulary, so both take the same prompts."""
    path = CACHE / "llama-1b-shape-Q4_K_M.gguf"
    if not path.exists():
        from llamakv.native.library import lib

        CACHE.mkdir(parents=True, exist_ok=True)
        wide, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        _write(real, wide)
        params = lib.llama_model_quantize_default_params()
        params.ftype = lib.LLAMA_FTYPE_MOSTLY_Q4_K_M
        failed = lib.llama_model_quantize(bytes(wide), bytes(partial), ctypes.pointer(params))
        wide.unlink()
        if failed:
            raise RuntimeError("llama.cpp could not quantize the 1B-shaped model.")
        partial.rename(path)
    return path


def _write(real: Path, path: Path) -> None:
    writer, source = gguf.GGUFWriter(path, "llama"), gguf.GGUFReader(real)
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_context_length(8192)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    tokens, kv = len(source.fields["tokenizer.ggml.tokens"].data), _WIDTH // _HEADS * _KV_HEADS
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (tokens, _WIDTH), "output_norm": (_WIDTH,)}
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (_WIDTH,)),
        **dict.fromkeys(("attn_q", "attn_output"), (_WIDTH, _WIDTH)),
        **dict.fromkeys(("attn_k", "attn_v"), (kv, _WIDTH)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (_HIDDEN, _WIDTH)),
        "ffn_down": (_WIDTH, _HIDDEN),
    }
    shapes |= {f"blk.{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(tokens * _WIDTH + 1, np.float32)).astype(np.float16)
    for name, shape in shapes.items():
        size = int(np.prod(shape))
        start = int(random.integers(len(pool) - size))
        matrix = pool[start : start + size].reshape(shape)
        writer.add_tensor(
            f"{name}.weight", matrix if len(shape) > 1 else np.ones(shape, np.float32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
