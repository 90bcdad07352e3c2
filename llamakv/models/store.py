"""Where llamakv keeps converted models, and what each repository name last resolved to."""

import contextlib
import hashlib
import json
import shutil
import uuid
from pathlib import Path

from llamakv.core.errors import ModelError, Stage
from llamakv.host.notes import home
from llamakv.models.names import HubName

CONVERTER_VERSION = 1
"""Raise this whenever the same sources would convert to a different file."""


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


def recall(name: HubName, *, projector: bool = False) -> Path | None:
    """The file that `name` last resolved to, with any projector if asked. It may be gone since."""
    try:
        record = json.loads(_record(name).read_bytes())
        path = Path(record["path"])
        return None if projector and record.get("without_projector") else path
    except (OSError, ValueError, LookupError, TypeError):
        return None


def remember(name: HubName, path: Path, *, projector: bool = True) -> None:
    """Let `recall` find `path`. A read-only store costs only a question to the hub next time."""
    record = _record(name)
    draft = record.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        try:
            facts = {"repo": name.repo, "path": str(path), "without_projector": not projector}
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


def _record(name: HubName) -> Path:
    key = _digest(CONVERTER_VERSION, name.repo, (name.quant or "").upper(), name.revision)
    return home() / "names" / f"{key}.json"


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
