"""Choose one model among the files of a repository or a folder."""

import re
from collections.abc import Collection

from llamakv.core.errors import ModelError
from llamakv.core.shards import model_stem, shard_names

DEFAULT_QUANT = "Q4_K_M"
_PROJECTOR_TAGS = ("F16", "Q8_0", "BF16", "F32")

_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)


def choose_gguf(
    origin: str, files: Collection[str], quant: str | None, *, complete: bool = True
) -> list[str] | None:
    """The shards of the GGUF that `quant` names, or None if safetensors should be converted.

    `quant` is a whole tag in any case, or a file's name. Without it the choice is Q4_K_M, or the
    only model there is, provided that `files` is a `complete` listing.
    """
    models = {model_stem(name): name for name in sorted(files) if _is_model(name)}
    wanted = model_stem(quant or DEFAULT_QUANT).upper()
    matches = (
        [stem for stem in models if wanted in (stem.upper(), stem.upper().rpartition("/")[2])]
        or [stem for stem in models if _tag(stem) == wanted]
        or [stem for stem in models if _tag(stem) == f"UD-{wanted}"]
    )
    if not matches and quant is None and complete and len(models) == 1:
        matches = list(models)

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
    found = [name for name in sorted(files) if _is_gguf(name) and "mmproj" in name.lower()]
    found = [name for name in found if model.startswith(name[: name.rfind("/") + 1])]
    models = {_family(name) for name in files if _is_model(name)}
    fitting = [name for name in found if _family(name) == _family(model)]
    if not fitting and len(models) == 1 and len({*map(_family, found)}) == 1:
        own = _family(model)
        fitting = [name for name in found if _family(name) in own or own in _family(name)]
    ranks = {tag: rank for rank, tag in enumerate(_PROJECTOR_TAGS)}
    return min(fitting, key=lambda name: ranks.get(_tag(name) or "", len(ranks)), default=None)


def is_quant(name: str) -> bool:
    return _tag(name) == name.upper()


def _family(path: str) -> str:
    """A file's name without what differs among the quants and projectors of one model."""
    name = _TAG.sub("", model_stem(path.rpartition("/")[2]).upper())
    return re.sub(r"MMPROJ|MODEL|[\W_]", "", name)


def _is_gguf(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return name.endswith(".gguf") and not name.startswith(".")


def _is_model(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    if not _is_gguf(name) or "mmproj" in name:
        return False
    return "imatrix" not in name or _tag(name) is not None


def _tag(stem: str) -> str | None:
    tags = _TAG.findall(stem.upper())
    return tags[-1] if tags else None
