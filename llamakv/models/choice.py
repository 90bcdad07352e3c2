"""Choose one model among the files of a repository or a folder."""

import re
from collections.abc import Collection

from llamakv.core.errors import ModelError
from llamakv.core.shards import model_stem, shard_names

DEFAULT_QUANT, _SECOND_QUANT = "Q4_K_M", "Q8_0"
_PROJECTOR_TAGS = ("F16", "Q8_0", "BF16", "F32")

# llama.cpp's common/download.cpp knows drafters by these, in this case: a whole model that has its
# own MTP layers is often named like m-MTP-Q4_K_M.gguf.
_DRAFTER = re.compile(r"(mtp|dflash|eagle3|dspark)-")
_DRAFTER_FOLDERS = ("mtp", "dflash", "eagle3", "dspark")

_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)


def choose_gguf(
    origin: str, files: Collection[str], quant: str | None, *, complete: bool = True
) -> list[str] | None:
    """The shards of the GGUF that `quant` names, or None if safetensors should be converted.

    `quant` is a whole tag in any case, or a file's name. Without it the choice is Q4_K_M. If
    `files` is a `complete` listing that lacks one, it is Q8_0, or the only model.
    """
    models = {model_stem(name): name for name in _models(files)}
    wanted = model_stem(quant or DEFAULT_QUANT).upper()
    matches = _matching(models, wanted)
    if not matches and quant is None and complete:
        matches = list(models) if len(models) == 1 else _matching(models, _SECOND_QUANT)
        wanted = _SECOND_QUANT if matches else wanted

    if len(matches) == 1:
        shards = shard_names(models[matches[0]])
        if missing := [name for name in shards if name not in files]:
            raise ModelError(
                f"{origin} lacks the shard {missing[0]}. A split model needs all "
                f"{len(shards)} of its files.",
                "resolve",
            )
        return shards
    if matches:
        raise ModelError(
            f"{origin} has several {wanted} models: {', '.join(matches)}. "
            f"Name one, as in {origin}:{matches[0]}.",
            "resolve",
        )
    if "config.json" in files and any(name.endswith(".safetensors") for name in files):
        return None
    if models:
        choices = sorted({_tag(stem) or stem for stem in models})
        raise ModelError(
            f"{origin} has no {wanted} model. The choices are {', '.join(choices)}. "
            f"Name one, as in {origin}:{choices[0]}.",
            "resolve",
        )
    if "adapter_config.json" in files:
        raise ModelError(
            f"{origin} is an adapter, not a model. Name its base model, and pass the adapter as a "
            "GGUF file in adapters=.",
            "resolve",
        )
    raise ModelError(
        f"{origin} holds no GGUF model, and no safetensors weights with a config.json. "
        "Name a GGUF build of the model; such repositories usually end in -GGUF.",
        "resolve",
    )


def choose_projector(files: Collection[str], model: str) -> str | None:
    """The projector among `files` that is named after `model`, or else the only model's."""
    found = [name for name in files if _is_gguf(name) and "mmproj" in _file_name(name).lower()]
    ranks = {tag: rank for rank, tag in enumerate(_PROJECTOR_TAGS)}
    return min(
        _belonging(found, files, model),
        key=lambda name: (-name.count("/"), ranks.get(_tag(name) or "", len(ranks))),
        default=None,
    )


def choose_drafter(files: Collection[str], model: str) -> str | None:
    """The file with `model`'s MTP layers: the nearest one, and then the nearest in precision."""
    models = _models(files)
    found = [name for name in files if _is_gguf(name) and "mtp-" in _file_name(name)]
    return min(
        _belonging([name for name in found if name not in models], files, model),
        key=lambda name: (-name.count("/"), abs(_bits(name) - _bits(model))),
        default=None,
    )


def quant_names(files: Collection[str]) -> dict[str, str]:
    """Each model's first file, by the `quant` that chooses it: its tag, or else its name."""
    models = {model_stem(name): shard_names(name)[0] for name in _models(files)}
    tags = {stem: _tag(stem) or stem for stem in models}
    return {
        tag if _matching(models, tag.upper()) == [stem] else stem: models[stem]
        for stem, tag in tags.items()
        if models[stem] in files
    }


def quant_of(name: str) -> str | None:
    """The tag in a file's name."""
    return _tag(model_stem(name))


def is_quant(name: str) -> bool:
    return _tag(name) == name.upper()


def _matching(stems: Collection[str], wanted: str) -> list[str]:
    return (
        [stem for stem in stems if wanted in (stem.upper(), _file_name(stem.upper()))]
        or [stem for stem in stems if _tag(stem) == wanted]
        or [stem for stem in stems if _tag(stem) == f"UD-{wanted}"]
    )


def _belonging(companions: list[str], files: Collection[str], model: str) -> list[str]:
    """Those that lie in or above `model`'s folder, and can be no other model's."""
    found = [name for name in sorted(companions) if model.startswith(name[: name.rfind("/") + 1])]
    own = _family(model)
    if named := [name for name in found if _family(name) == own]:
        return named
    if len({*map(_family, _models(files))}) == 1 and len({*map(_family, found)}) == 1:
        return [name for name in found if _family(name) in own or own in _family(name)]
    return []


def _family(path: str) -> str:
    """A file's name without what differs among the quants and companions of one model."""
    name = _TAG.sub("", model_stem(_file_name(path)).upper())
    return re.sub(r"MMPROJ|MODEL|MTP|[\W_]", "", name)


def _models(files: Collection[str]) -> list[str]:
    """With no other model beside it, one that only has a drafter's word in its name is whole."""
    found = [name for name in sorted(files) if _has_weights(name)]
    found = [name for name in found if not _DRAFTER.match(_file_name(name))]
    return [name for name in found if not _may_be_drafter(name)] or found


def _may_be_drafter(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return folder.lower() in _DRAFTER_FOLDERS or _DRAFTER.search(name) is not None


def _has_weights(path: str) -> bool:
    name = _file_name(path).lower()
    if not _is_gguf(name) or "mmproj" in name:
        return False
    return "imatrix" not in name or _tag(name) is not None


def _is_gguf(path: str) -> bool:
    name = _file_name(path).lower()
    return name.endswith(".gguf") and not name.startswith(".")


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _tag(stem: str) -> str | None:
    tags = _TAG.findall(stem.upper())
    return tags[-1] if tags else None


def _bits(path: str) -> int:
    digits = re.search(r"\d+", _tag(path) or "")
    return int(digits[0]) if digits else 0
