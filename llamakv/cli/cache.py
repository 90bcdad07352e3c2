"""`llamakv cache`: look after a cache folder."""

import contextlib
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter
from pydantic import ByteSize

from llamakv.cli import streams
from llamakv.cli.documents import remove_indexes
from llamakv.cli.log import show_log
from llamakv.cli.usage import UsageError
from llamakv.core.config import make_config
from llamakv.core.errors import InvalidRequestError, StorageError

if TYPE_CHECKING:
    from llamakv.cache.tiers.disk import DiskStore

app = App(name="cache", help="List, verify, prune or clear the disk cache.")

Folder = Annotated[
    Path | None, Parameter(help="Default: the one that chat and ask use.", show_default=False)
]


def default_folder() -> Path:
    from llamakv.host.notes import home

    return Path(os.environ.get("LLAMAKV_CACHE_DIR") or home() / "kv")


@app.default
@app.command(name="list")
def show(*, cache_dir: Folder = None) -> int:
    """Show how much each model and tenant holds."""
    from llamakv.cache.tiers import keys

    groups: dict[tuple[bytes, bytes], list[int]] = defaultdict(lambda: [0, 0, 0])
    with _store(cache_dir) as store:
        for chunk, size in store.everything():
            sums = groups[chunk.key[keys.MODEL], chunk.key[keys.TENANT]]
            tokens = keys.end_of(chunk) - chunk.start if keys.holds_cells(chunk) else 0
            sums[:] = sums[0] + 1, sums[1] + tokens, sums[2] + size
        streams.write(f"{'CHUNKS':>8} {'TOKENS':>12} {'SIZE':>9}  {'SALT':8}  MODEL\n")
        for (model, tenant), (chunks, tokens, size) in sorted(groups.items()):
            salt = "none" if tenant == keys.tenant_of(None) else tenant.hex()[:8]
            name = f"{store.folder.model_name(model)} ({model.hex()[:8]})"
            streams.write(f"{chunks:8,} {tokens:12,} {_size(size):>9}  {salt:8}  {name}\n")
        streams.write(f"{_size(store.folder.size())} in {store.folder.root}\n")
    return 0


@app.command
def verify(*, cache_dir: Folder = None) -> int:
    """Check every chunk, and remove the damaged ones. Exits with 1 if there were any."""
    with _store(cache_dir) as store:
        chunks, damaged = store.verify()
    streams.write(f"Checked {chunks:,} chunks. Removed {damaged:,} damaged ones.\n")
    return int(damaged > 0)


@app.command
def prune(
    size: Annotated[str, Parameter(help="What may stay, such as 500MB.")],
    /,
    *,
    cache_dir: Folder = None,
) -> int:
    """Remove the least valuable chunks, down to a size."""
    try:
        if size != "0" and not size[-1:].isalpha():  # A forgotten unit would remove everything.
            raise InvalidRequestError
        budget = make_config(None, {"cache_dir_size": size}).cache_dir_size
    except InvalidRequestError:
        raise UsageError(f"{size!r:.40} is not a size. Write one like 500MB or 2GiB.") from None
    with _store(cache_dir) as store, _reporting(store):
        store.prune(budget)
    return 0


@app.command
def clear(
    *,
    cache_dir: Folder = None,
    cache_salt: Annotated[str | None, Parameter(help="Clear only this tenant.")] = None,
) -> int:
    """Remove everything, or one tenant's chunks and indexes."""
    from llamakv.cache.tiers.keys import tenant_of

    with _store(cache_dir) as store, _reporting(store):
        if count := remove_indexes(cache_dir or default_folder(), cache_salt):
            streams.write(
                f"Removed {count:,} saved {'index' if count == 1 else 'indexes'} of --docs.\n"
            )
        before = store.folder.size()
        store.delete(b"" if cache_salt is None else tenant_of(cache_salt))
        if cache_salt is not None and store.folder.size() == before:
            streams.report(f"Nothing is stored under the salt {cache_salt!r}.")
    return 0


@contextlib.contextmanager
def _store(cache_dir: Path | None) -> Iterator["DiskStore"]:
    from llamakv.cache.tiers.disk import DiskStore

    show_log(verbose=False)
    with contextlib.closing(DiskStore(cache_dir or default_folder(), 0)) as store:
        if cache_dir is not None and not store.folder.root.is_dir():
            raise StorageError(f"{cache_dir} holds no cache. Pass the folder given as cache_dir.")
        try:
            yield store
        except sqlite3.Error as error:
            raise StorageError(f"{store.folder.root} cannot be used: {error}.") from error


@contextlib.contextmanager
def _reporting(store: "DiskStore") -> Iterator[None]:
    before = store.folder.size()
    yield
    left = store.folder.size()
    streams.write(f"Removed {_size(max(0, before - left))}. {_size(left)} left.\n")


def _size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True)
