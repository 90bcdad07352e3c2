"""`--docs`: answer from files and folders, and say which of them the model saw."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import llamakv
from llamakv.cli import streams
from llamakv.cli.bars import reading_bar
from llamakv.cli.usage import UsageError
from llamakv.core.config import EngineConfig
from llamakv.core.errors import StorageError
from llamakv.core.results import Source

_NO_TEXT = "--docs found no text. Name text, HTML, PDF or .docx files, or folders that hold some."
_FOLDER = "llamakv-documents"
_KEPT_INDEXES = 16
_LISTED = 20
# These are about the machine. The other flags are about the model that answers.
_SHARED_OPTIONS = ("n_threads", "n_gpu_layers", "kernels")

Open = Callable[[str, EngineConfig], "llamakv.BlockingEngine"]


@dataclass(frozen=True, slots=True)
class DocumentFlags:
    """`--docs`, `--embedder` and `--reranker`."""

    paths: Sequence[Path]
    embedder: str | None
    reranker: str | None

    def check(self) -> None:
        """Find what mistakes can be found before a model is loaded."""
        from llamakv.api.documents.reading.folder import find_files

        for path in self.paths:
            if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on some names)
                raise UsageError(f"--docs names {path}, which does not exist. Check the path.")
        statuses = (file.status for file in find_files(self.paths, lambda *_: None))
        if not any(status.st_size or stat.S_ISFIFO(status.st_mode) for status in statuses):
            raise UsageError(_NO_TEXT)


@contextlib.contextmanager
def answer(
    engine: "llamakv.BlockingEngine", question: str, flags: DocumentFlags, open_model: Open
) -> Iterator["llamakv.BlockingReply"]:
    """The reply. Once it has been read, its sources are named on stderr."""
    shared = EngineConfig(**{name: getattr(engine.config, name) for name in _SHARED_OPTIONS})
    with contextlib.ExitStack() as stack:
        embedder, reranker = (
            None if name is None else stack.enter_context(open_model(name, shared))
            for name in (flags.embedder, flags.reranker)
        )
        with reading_bar(engine.stats):
            documents = _synced(engine, flags, embedder, reranker)
        with documents.ask(question) as reply:
            yield reply
            streams.note(describe(reply.result().sources))


def describe(sources: Sequence[Source]) -> str:
    """Each document once, best first, with its pages."""
    pages: dict[str, dict[int, None]] = {}
    for source in sources:
        pages.setdefault(source.document, {}).update({source.page: None} if source.page else {})
    if not pages:
        return "Sources: none. No passage has a word of the question: try others, or --embedder."
    names = [
        f"{name} (page{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))})"
        if numbers
        else name
        for name, numbers in pages.items()
    ]
    more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"Sources: {', '.join(names[:_LISTED])}{more}".replace("\n", " ")


def remove_indexes(cache_dir: Path, cache_salt: str | None) -> int:
    """Delete one salt's saved indexes, or with None all. Returns how many there were."""
    owner = "" if cache_salt is None else _owner(cache_salt)
    files = list((cache_dir / _FOLDER).glob(f"{owner}*.llamakv"))
    for file in files:
        file.unlink(missing_ok=True)
    return len(files)


def _synced(
    engine: "llamakv.BlockingEngine",
    flags: DocumentFlags,
    embedder: "llamakv.BlockingEngine | None",
    reranker: "llamakv.BlockingEngine | None",
) -> "llamakv.BlockingDocuments":
    from llamakv.prompt.documents import INSTRUCTION

    given = engine.config.defaults  # Flags override the set's defaults, and an earlier run's flags.
    saved = _index_file(engine.config, flags)

    def open_set(path: Path | None) -> "llamakv.BlockingDocuments":
        return engine.documents(
            path,
            embedder=embedder,
            reranker=reranker,
            system=given.get("system", INSTRUCTION),
            temperature=given.get("temperature", 0),
        )

    try:
        documents = open_set(saved)
    except StorageError:  # It is only a cache.
        documents = open_set(None)
        if saved is not None:
            with contextlib.suppress(OSError):
                saved.unlink()
    report = documents.sync_folder(*flags.paths)
    if saved is not None:
        _keep(documents, saved, changed=bool(report.read or report.removed or documents.rebuilt))
    if not documents.names:
        raise UsageError(_NO_TEXT)
    return documents


def _keep(documents: "llamakv.BlockingDocuments", path: Path, *, changed: bool) -> None:
    """A set that fits is quick to read again, and its KV is in the disk cache."""
    try:
        if not documents.searched:
            path.unlink(missing_ok=True)
            return
        if changed:
            documents.save(path)
        os.utime(path)
        newest = sorted(path.parent.glob("*.llamakv"), key=lambda file: -file.stat().st_mtime)
        for old in newest[_KEPT_INDEXES:]:
            old.unlink(missing_ok=True)
    except (StorageError, OSError) as error:
        streams.report(f"The index was not kept, so the next run reads every file again. {error}")


def _index_file(config: EngineConfig, flags: DocumentFlags) -> Path | None:
    if config.cache_dir is None or not (
        config.cache_dir_size and config.defaults.get("cache", True)
    ):
        return None
    named = ascii(([str(path.absolute()) for path in flags.paths], flags.embedder))
    digest = hashlib.sha256(named.encode()).hexdigest()[:32]
    owner = _owner(config.defaults.get("cache_salt"))
    return Path(config.cache_dir, _FOLDER, f"{owner}{digest}.llamakv")


def _owner(cache_salt: str | None) -> str:
    from llamakv.cache.tiers.keys import tenant_of

    return f"{tenant_of(cache_salt).hex()}-"
