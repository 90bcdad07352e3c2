"""One conversion, from the checks that need no weights to the finished file in the store."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import gguf
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.host import usable_cores
from llamakv.models import store
from llamakv.models.check import check_gguf
from llamakv.models.convert.bert import bert_layout, bert_metadata
from llamakv.models.convert.checkpoint import (
    Damaged,
    StoredTensor,
    Unsupported,
    read_json,
    read_tensors,
    weight_files,
)
from llamakv.models.convert.generation import generation_metadata
from llamakv.models.convert.gpt2 import gpt2_layout
from llamakv.models.convert.granite import granite_moe_layout
from llamakv.models.convert.layout import Layout, Metadata
from llamakv.models.convert.llama import llama_layout
from llamakv.models.convert.prompts import prompt_metadata
from llamakv.models.convert.tokenizer import vocabulary
from llamakv.models.convert.writer import match_tensors, write_gguf
from llamakv.models.sources import default_quant, source_files

_LAYOUTS = {
    "LlamaForCausalLM": llama_layout,
    "GraniteMoeForCausalLM": granite_moe_layout,
    "GPT2LMHeadModel": gpt2_layout,
    "BertModel": bert_layout,
    "BertForSequenceClassification": bert_layout,
}
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "bert": "BertModel",
}

_WRITTEN_DIRECTLY = ("Q8_0", "F16", "BF16", "F32")
# These are made by llama.cpp from an F16 file. The number, roughly the bits per weight, only
# paces the progress reports. Types that need an importance matrix are left out.
_QUANTIZED = {
    "Q2_K": 3.2, "Q3_K_S": 3.6, "Q3_K_M": 4.0, "Q3_K_L": 4.3, "IQ4_XS": 4.5, "IQ4_NL": 4.7,
    "Q4_0": 4.6, "Q4_1": 5.1, "Q4_K_S": 4.7, "Q4_K_M": 4.9, "Q5_0": 5.6, "Q5_1": 6.0,
    "Q5_K_S": 5.6, "Q5_K_M": 5.7, "Q6_K": 6.6,
}  # fmt: skip
_REPORTS = 500


def check_architecture(name: str, folder: Path) -> Layout:
    """Lay the model out from its config.json alone, or refuse it."""
    with _explaining(name):
        config = read_json(folder / "config.json", required=True)
        kind = config.get("model_type", "unnamed")
        architecture = (config.get("architectures") or [_CLASSES.get(kind, kind)])[0]
        if architecture not in _LAYOUTS:
            raise Unsupported(
                f"its architecture is {architecture}, and only {', '.join(_LAYOUTS)} convert"
            )
        if quantization := config.get("quantization_config"):
            raise Unsupported(f"it is already quantized ({quantization.get('quant_method')})")
        return _LAYOUTS[architecture](config)


class Conversion:
    """Making one checks all that can be checked before the `weight_files` are in the folder."""

    def __init__(self, name: str, folder: Path, quant: str | None) -> None:
        self._name, self._folder = name, folder
        self._layout = check_architecture(name, folder)
        self._quant = (quant or default_quant(folder)).upper()
        if self._quant not in (choices := (*_WRITTEN_DIRECTLY, *_QUANTIZED)):
            raise ModelError(
                f"Cannot convert {name} to {quant}. The choices are {', '.join(choices)}.",
                "convert",
            )
        with _explaining(name):
            if not (folder / "tokenizer.json").is_file():
                raise Unsupported("it has no tokenizer.json")
            tokenizer = read_json(folder / "tokenizer.json")
            config = read_json(folder / "config.json")
            if self._layout.architecture == "bert":
                self._metadata = bert_metadata(folder, config, tokenizer)
            else:
                tokens, self._metadata = vocabulary(tokenizer, self._layout.vocab_size)
                self._metadata |= generation_metadata(folder, config, tokenizer, tokens)
            self._metadata |= prompt_metadata(folder)
            self.weight_files = weight_files(folder)

    def run(self, origin: str, title: str, monitor: LoadMonitor) -> Path:
        """Convert unless that has been done, and drop the older conversions of `origin`."""
        with _explaining(self._name):
            target = store.conversion_path(origin, title, source_files(self._folder), self._quant)
            target.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(target.parent / "lock"):
                with contextlib.suppress(ModelError):
                    return check_gguf(target)
                # Under the lock, whatever is here was left by a process that was killed.
                work = target.parent / "partial"
                shutil.rmtree(work, ignore_errors=True)
                try:
                    work.mkdir()
                    made = check_gguf(self._write(work, title, monitor))
                    with made.open("rb+") as file:
                        os.fsync(file.fileno())
                    made.replace(target)
                finally:
                    shutil.rmtree(work, ignore_errors=True)
                for older in set(target.parent.glob("*.gguf")) - {target}:
                    with contextlib.suppress(OSError):  # Windows keeps a file that is in use.
                        older.unlink()
        return target

    def _write(self, work: Path, title: str, monitor: LoadMonitor) -> Path:
        stored: dict[str, StoredTensor] = {}
        for name in self.weight_files:
            stored |= read_tensors(self._folder / name)
        kind = self._quant if self._quant in _WRITTEN_DIRECTLY else "F16"
        tensors = match_tensors(self._layout, stored, gguf.GGMLQuantizationType[kind])
        size = sum(tensor.size for tensor in tensors)
        total = size + int(size * _QUANTIZED.get(self._quant, 0) / 16)
        store.require_space(work, total, "convert")
        due = 0

        def report(current: int) -> None:
            nonlocal due
            if due <= current < total:
                due = current + total // _REPORTS + 1
                monitor.report("convert", current, total)

        file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
        metadata: Metadata = {
            **self._metadata,
            "general.type": "model",
            "general.name": title,
            "general.file_type": int(file_type),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        report(0)
        path = work / "plain.gguf"
        write_gguf(path, self._layout, metadata, tensors, report)
        if self._quant in _QUANTIZED:
            path = _quantize(path, self._quant, lambda written: report(size + written))
        monitor.report("convert", total, total)
        return path


def _quantize(source: Path, quant: str, progress: Callable[[int], None]) -> Path:
    from llamakv.native.quantize import quantize

    # llama.cpp reports nothing and cannot be stopped. With it on another thread, this one can
    # watch the file grow, and can be interrupted to end the process.
    target = source.with_name("quantized.gguf")
    target.touch()
    pool = ThreadPoolExecutor(1)
    job = pool.submit(quantize, source, target, quant, usable_cores())
    pool.shutdown(wait=False)
    while wait([job], timeout=0.1).not_done:
        progress(target.stat().st_size)
    job.result()
    return target


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    repair = "Download or export the model again"
    try:
        yield
    except Unsupported as error:
        raise ModelError(
            f"Cannot convert {name}: {error}. Use a GGUF build of it (such repositories usually "
            "end in -GGUF), or make one with llama.cpp's convert_hf_to_gguf.py.",
            "convert",
        ) from error
    except Damaged as error:
        raise ModelError(f"Cannot convert {name}: {error}. {repair}.", "convert") from error
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(
            f"Cannot convert {name}: one of its files is malformed ({error!r}). {repair}.",
            "convert",
        ) from error
    except OSError as error:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
        raise ModelError(
            f"Cannot convert {name}: {error}. {fix}, or {store.relocation('convert')}.", "convert"
        ) from error
