"""Check that a GGUF is a whole language model before llama.cpp, which may abort, sees it."""

from pathlib import Path
from typing import Any, TypeGuard

from llamakv.core.errors import ModelError
from llamakv.core.gguf_header import Header, read_header
from llamakv.core.shards import shard_names

_MAX_LAYERS = 512  # LLAMA_MAX_LAYERS
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the real file",
    b"<": "a web page. Download the file itself: its address has /resolve/, not /blob/",
    b"tjgg": "in the obsolete GGML format. Use a GGUF build of the model",
    b"lmgg": "in the obsolete GGML format. Use a GGUF build of the model",
}


def check_gguf(path: Path) -> Path:
    """Check the model that the file `path` belongs to, and return its first shard."""
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if len(shards) > 1 and not read_whole(path).values.get("split.count"):
        shards = [path]  # A merged model that kept a shard's name.
    for shard in shards:
        if not shard.exists():
            raise _refuse(shard, f"is missing. Put all {len(shards)} shards in one folder")
    headers = [read_whole(shard) for shard in shards]
    values = headers[0].values

    count = values.get("split.count") or 1
    if count != len(shards):
        raise _refuse(
            path,
            f"is one of {count} shards. Keep them in one folder under their original names, "
            "which end like -00001-of-00002.gguf",
        )
    tensor_count = sum(header.tensor_count for header in headers)
    if count > 1 and (
        [header.values.get("split.no") for header in headers] != list(range(count))
        or values.get("split.tensors.count") != tensor_count
    ):
        raise _refuse(path, "and its other shards do not belong together. Download them again")
    _check_model(shards[0], values, tensor_count)
    return shards[0]


def read_whole(path: Path) -> Header:
    if not path.is_file():
        raise _refuse(path, "is not a regular file. Name a .gguf file")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        if not start.startswith(b"GGUF"):
            raise _refuse(path, f"is not a GGUF file: it is {_describe(start)}")
        file.seek(4)
        try:
            header = read_header(file)
        except EOFError:
            raise _refuse(
                path, f"is truncated: its {size:,} bytes end within the header. Download it again"
            ) from None
        except ValueError as error:
            raise _refuse(path, f"is not a valid GGUF file: {error}. Download it again") from None
    if size < header.file_size:
        raise _refuse(
            path, f"is truncated: it has {size:,} of {header.file_size:,} bytes. Download it again"
        )
    return header


def _describe(start: bytes) -> str:
    if not start:
        return "empty. Download it again"
    if start[4:10] == b'\0\0\0\0{"':
        return "a safetensors file. Name its folder, which will be converted"
    for prefix, description in _LOOKALIKES.items():
        if start.lstrip().startswith(prefix):
            return description
    return f"something that starts with {start[:8]!r}. Name a .gguf file, a folder or a repository"


def _check_model(path: Path, values: dict[str, Any], tensor_count: int) -> None:
    architecture, kind = values.get("general.architecture"), values.get("general.type")
    if architecture == "clip" or kind in ("mmproj", "clip-vision"):
        raise _refuse(path, "is a multimodal projector, not a model. Name the model beside it")
    if kind == "adapter":
        raise _refuse(path, "is an adapter, not a model. Name its base model")
    tokens = values.get("tokenizer.ggml.tokens")
    if not isinstance(architecture, str) or not tensor_count or not _is_vocabulary(tokens):
        raise _refuse(
            path, "lacks an architecture, weights or a vocabulary. Name a language model's file"
        )

    # The commonest of the faults that `trial/` would find, with plainer words.
    def number(key: str) -> int:
        value = values.get(f"{architecture}.{key}")
        return value if isinstance(value, int) else 0

    named = [token for token in tokens if token]  # It gives empty tokens names of their own.
    experts, used = number("expert_count"), number("expert_used_count")
    if len(set(named)) != len(named):
        fault = "its vocabulary repeats a token"
    elif not 0 < number("block_count") <= _MAX_LAYERS:
        fault = f"it declares {number('block_count')} layers"
    elif number("context_length") >= 1 << 31:
        fault = f"it declares a context of {number('context_length'):,} tokens"
    elif used > experts or (experts and values.get(f"{architecture}.expert_used_count", 0) == 0):
        fault = f"it uses {used} of {experts} experts"
    else:
        return
    raise _refuse(path, f"cannot be loaded: {fault}. Use another build of the model")


def _is_vocabulary(tokens: object) -> TypeGuard[list[bytes]]:
    return isinstance(tokens, list) and all(isinstance(token, bytes) for token in tokens[:1])


def _refuse(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} {reason}.", "resolve")
