"""Perplexity on our kernels against llama.cpp's, for real models in each type of weights.

Usage: python -m benchmarks.perplexity [--isa NAME]... [--type NAME]... [--model NAME]...
[--library FILE] [--long]. It exits with 1 if any differs by over 0.3%.

Over 8,192 tokens, rounding alone moves a perplexity by about 0.15%, and a damaged model's by twice
that. So a type that differs by more than 0.3% is measured again on 65,536, and that figure counts.

llama.cpp rounds a quantized matrix's inputs to bytes. In bfloat16, tiles do not, so they can do
better than that. They are then held to llama.cpp's result on the same weights as F16.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.bare import BareContext, find_model
from benchmarks.random_model import quantize
from benchmarks.texts import prose_text
from llamakv.host import usable_cores
from llamakv.native.kernels import binding
from llamakv.native.kernels.packing import is_packable
from llamakv.native.sampling import Logits

_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct:F16" for size in ("135M", "360M")]
_STEPS = [512, 256, 128, *[1, 2, 5, 24] * 4] * 2
"""Of the sizes that reach every kernel."""
_WINDOWS, _MORE_WINDOWS = 4, 32
"""Each has those steps, on new text."""
_TOLERANCE = 0.003


def logprobs(
    path: Path, isa: str | None, long: bool = False, **options: Any
) -> Iterator[tuple[Logits, list[int]]]:
    """Each step's over English prose, with the tokens that follow. `options` go to the context."""
    with contextlib.closing(BareContext(path, isa, usable_cores(), **options)) as context:
        tokens, at = context.tokenize(prose_text() if long else topics["specialnames"]), 0
        for size in _STEPS * (_MORE_WINDOWS if long else _WINDOWS):
            if at % min(sum(_STEPS), context.trained_context) == 0:
                context.restart()
            logits = context.logits(tokens[at : at + size])
            logits -= logits.max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            yield logits, tokens[at + 1 : at + size + 1]
            at += size


def perplexity(path: Path, isa: str | None, long: bool = False, **options: Any) -> float:
    steps = logprobs(path, isa, long, **options)
    chosen = [rows[np.arange(len(rows)), following] for rows, following in steps]
    return float(np.exp(-np.concatenate(chosen).mean(dtype=np.float64)))


def requantize(source: Path, target: Path, kind: Type) -> Path:
    """Every matrix whose rows hold whole blocks of `kind`. The rest get Q8_0.

    Routers stay as they are, as in published files.
    """
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.data.ndim == 1 or "ffn_gate_inp" in tensor.name:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        own = Type.Q8_0 if tensor.shape[0] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        blocks = quantize(gguf.dequantize(tensor.data, tensor.tensor_type), own)
        writer.add_tensor(tensor.name, blocks, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


class _Check:
    """Of one model file."""

    def __init__(self, path: Path, library: Path | None) -> None:
        self._path, self._library = path, library
        self.theirs = functools.cache(functools.partial(perplexity, isa=None))

    def changes(self, isa: str, *, long: bool) -> list[tuple[float, str]]:
        """From llama.cpp's perplexity, each with how it was measured. The last one counts."""
        path, how = self._path, " on more text" * long
        ours = perplexity(path, isa, long, library=self._library)
        found = [(ours / self.theirs(path, long=long) - 1, how)]
        if isa == "amx" and found[0][0] < -_TOLERANCE:
            unrounded = requantize(path, path.with_name("floats.gguf"), Type.F16)
            found.append((ours / self.theirs(unrounded, long=long) - 1, f"{how} as F16"))
        return found


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", action="append", choices=binding.ISAS, help="default: the best")
    parser.add_argument("--type", action="append", help="such as Q4_K; default: all")
    parser.add_argument("--model", action="append", help="default: SmolLM2-135M and 360M")
    parser.add_argument("--library", type=Path, help="another build of the kernels")
    parser.add_argument("--long", action="store_true", help="65,536 tokens for every type")
    arguments = parser.parse_args()
    ours_too = [Type.IQ1_S, Type.IQ1_M]  # They get no packed copy.
    kinds = [Type[name] for name in arguments.type or ()] or [*filter(is_packable, Type), *ours_too]
    isas = arguments.isa or [BareContext.best()]
    print(f"| Model | Type | llama.cpp | {' | '.join(isas)} |\n{'|---' * (3 + len(isas))}|")
    all_met = True
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.model or _MODELS:
            for kind in kinds:
                path = requantize(find_model(model), Path(folder, "model.gguf"), kind)
                check = _Check(path, arguments.library)
                cells = []
                for isa in isas:
                    changes = [] if arguments.long else check.changes(isa, long=False)
                    if not changes or abs(changes[-1][0]) > _TOLERANCE:
                        changes += check.changes(isa, long=True)
                    cells.append(", ".join(f"{change:+.2%}{how}" for change, how in changes))
                    all_met &= abs(changes[-1][0]) <= _TOLERANCE
                row = [model, kind.name, f"{check.theirs(path, long=arguments.long):.3f}", *cells]
                print(f"| {' | '.join(row)} |", flush=True)
    return all_met


if __name__ == "__main__":
    sys.exit(not main())
