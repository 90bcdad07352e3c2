"""Where llamakv keeps converted models, and what each name last resolved to."""

import contextlib
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamakv.core.errors import ModelError, Stage
from llamakv.core.shards import model_stem
from llamakv.host.notes import home
from llamakv.models.choice import quant_of
from llamakv.models.names import FolderName, HubName

CONVERTER_VERSION = 2
"""Raise this whenever the same sources would convert to a different file."""
_NAMED_BY_DIGEST = re.compile(r"(.+)-[0-9a-f]{16}", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Record:
    """What a name resolved to. `name` is None if an earlier release's cannot be worked out."""

    file: Path
    name: HubName | FolderName | None
    repo: str | None
    path: Path


def conversion_path(origin: str, title: str, sources: list[Path], quant: str) -> Path:
    """Where the conversion of `sources`, as they are now, belongs.

    Its folder holds nothing but conversions of the same `origin` to the same type.
    """
    name = f"{title}-{quant.upper()}"
    # In the hub's cache a file links to a blob that is named by its content, so a commit that
    # changes only the model card converts nothing.
    state = [
        (path.name, str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(sources)
    ]
    folder = home() / "converted" / f"{name}-{_digest(origin)}"
    return folder / f"{name}-{_digest(CONVERTER_VERSION, state)}.gguf"


def conversions() -> list[Path]:
    """Those that llamakv wrote: each is named after its folder, and is no link."""
    return sorted(path for path in home().glob("converted/*/*.gguf") if is_conversion(path))


def is_conversion(path: Path) -> bool:
    names = [_NAMED_BY_DIGEST.fullmatch(name) for name in (path.parent.name, path.stem)]
    titles = {name and name[1] for name in names}
    in_store = path.parent.parent == home() / "converted" and not path.is_symlink()
    return in_store and len(titles) == 1 and None not in titles


def records() -> Iterator[Record]:
    for file in sorted(home().glob("names/*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            facts = json.loads(file.read_bytes())
            path = Path(facts["path"])
            name = next((n for n in _names(facts, path) if _record(n) == file), None)
            yield Record(file, name, facts.get("repo"), path)


def recall(name: HubName, *, projector: bool = False) -> Path | None:
    """The file that `name` last resolved to, with any projector if asked. It may be gone since."""
    try:
        record = json.loads(_record(name).read_bytes())
        path = Path(record["path"])
        return None if projector and record.get("without_projector") else path
    except (OSError, ValueError, LookupError, TypeError):
        return None


def remember(name: HubName | FolderName, path: Path, *, projector: bool = True) -> None:
    """For `recall` and `records`. A read-only store costs only a question to the hub next time."""
    facts = {"path": str(path), "quant": name.quant, "without_projector": not projector}
    if isinstance(name, HubName):
        facts |= {"repo": name.repo, "revision": name.revision}
    else:
        facts["folder"] = str(name.path)
    record = _record(name)
    draft = record.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps(facts))
            draft.replace(record)
        finally:
            draft.unlink(missing_ok=True)


def require_space(folder: Path, size: int, stage: Stage) -> None:
    """Fail now, not after gigabytes, if `size` more bytes will not fit in `folder`."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(
            f"The disk is too full: {folder} needs {size / 1e6:,.0f} MB and has "
            f"{free / 1e6:,.0f} MB. Free some space, or {relocation(stage)}.",
            stage,
        )


def relocation(stage: Stage) -> str:
    """How to make a stage write elsewhere, as the end of an error message."""
    return f"set {'LLAMAKV_HOME' if stage == 'convert' else 'HF_HOME'} to another folder"


def _names(facts: dict[str, Any], path: Path) -> Iterator[HubName | FolderName]:
    """What a record may be for. Earlier releases kept only the repository of a name."""
    if "folder" in facts:
        yield FolderName(Path(facts["folder"]), facts["quant"])
    elif "revision" in facts:
        yield HubName(facts["repo"], facts["quant"], facts["revision"])
    else:
        tag = quant_of(path.name) or ""
        for quant in (None, tag, tag.removeprefix("UD-"), model_stem(path.name), path.name):
            for revision in ("main", *(folder.name for folder in path.parents[:2])):
                yield HubName(facts["repo"], quant, revision)


def _record(name: HubName | FolderName) -> Path:
    source, revision = (name.repo, name.revision) if isinstance(name, HubName) else (name.path, "")
    key = _digest(CONVERTER_VERSION, str(source), (name.quant or "").upper(), revision)
    return home() / "names" / f"{key}.json"


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
