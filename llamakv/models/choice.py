"""Choose one model among the files of a repository or a folder."""

import re
from collections.abc import Collection

from llamakv.errors import ModelError
from llamakv.models.shards import model_stem, shard_names

DEFAULT_QUANT = "Q4_K_M"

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
            f"{origin} is an adapter, not a model. Merge it into its base model first.", "resolve"
        )
    raise ModelError(
        f"{origin} holds no GGUF model, and no safetensors weights with a config.json. "
        "Name a GGUF build of the model; such repositories usually end in -GGUF.",
        "resolve",
    )


def _is_model(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    if not name.endswith(".gguf") or name.startswith(".") or "mmproj" in name:
        return False
    return "imatrix" not in name or _tag(name) is not None


def _tag(stem: str) -> str | None:
    tags = _TAG.findall(stem.upper())
    return tags[-1] if tags else None
