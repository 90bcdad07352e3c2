"""List and download one commit of a Hugging Face repository, into the hub's own cache."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors

from llamakv.core.errors import ModelError, Stage
from llamakv.core.progress import LoadMonitor
from llamakv.models import store
from llamakv.models.names import HubName
from llamakv.models.sources import list_folder

_TIMEOUT_SECONDS = 10


class _Unreachable(ModelError):
    """The hub gave no answer about the repository."""


class Repository:
    """The files of one commit. With `allow_stale`, the cache stands in for an unreachable hub."""

    def __init__(self, name: HubName, *, allow_stale: bool) -> None:
        self._name = name
        self._outage: _Unreachable | None = None
        self.files: dict[str, int | None]
        try:
            with self._explaining("resolve"):
                info = hub.HfApi().model_info(
                    name.repo, revision=name.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
        except _Unreachable as outage:
            snapshot = _cached_snapshot(name) if allow_stale else None
            if snapshot is None:
                raise
            self._outage, self._commit = outage, snapshot.name
            self.files = dict.fromkeys(list_folder(snapshot))
        else:
            self._commit = info.sha or name.revision
            self.files = {file.rfilename: file.size for file in info.siblings or ()}
            if self._commit != name.revision:
                _point_ref(name, self._commit)

    @property
    def online(self) -> bool:
        """Whether `files` is the hub's listing, and not merely what the cache holds."""
        return self._outage is None

    @contextlib.contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Offline, a file that seems to be missing may only not have been fetched."""
        try:
            yield
        except ModelError as error:
            if self._outage is None:
                raise
            raise ModelError(f"{self._outage} In the cache, {error}", error.stage) from error

    def download(self, names: list[str], monitor: LoadMonitor | None = None) -> Path:
        """Fetch those of `names` that the cache lacks, and return the commit's folder."""
        folder = _storage(self._name) / "snapshots" / self._commit
        if missing := [name for name in names if name not in self.files]:
            with self.explaining_gaps():
                raise ModelError(
                    f"{self._name.repo} lacks {missing[0]}. Use another copy of it.", "download"
                )
        if not self.online:
            return folder
        with self._explaining("download"):
            sizes = {name: self._size(name) for name in names}
            wanted = [name for name in names if not _has_size(folder / name, sizes[name])]
            if not wanted:
                return folder
            total = sum(sizes.values())
            done = total - sum(sizes[name] for name in wanted)
            store.require_space(folder, total - done, "download")
            reported = -1

            def report(current: int) -> None:
                nonlocal reported
                if monitor is not None and current > reported:  # A retry may start again.
                    reported = current
                    monitor.report("download", current, total)

            report(done)
            for name in wanted:
                hub.hf_hub_download(
                    self._name.repo,
                    name,
                    revision=self._commit,
                    force_download=(folder / name).exists(),
                    tqdm_class=_progress_bar(report, done, sizes[name]),
                )
                done += sizes[name]
                report(done)
        return folder

    def _size(self, name: str) -> int:
        size = self.files[name]
        if size is None:  # Some mirrors list no sizes.
            url = hub.hf_hub_url(self._name.repo, name, revision=self._commit)
            size = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).size
        return size or 0

    @contextlib.contextmanager
    def _explaining(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError) as error:
            raise _explain(error, self._name, stage) from error


def _explain(error: BaseException, name: HubName, stage: Stage) -> ModelError:
    repo = name.repo
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None

    if isinstance(error, errors.GatedRepoError):
        text = f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}."
    elif isinstance(error, errors.RevisionNotFoundError):
        text = f"{repo} has no revision {name.revision!r}. Name a branch, a tag or a commit."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        text = f"The hub lists a file of {repo} that it does not serve. Try again later."
    elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        # A mirror may not say whether it is the repository or the revision that it lacks.
        label = repo if name.revision == "main" else f"{repo}@{name.revision}"
        text = (
            f"{label} is neither a local path nor a repository that you can read on "
            f"{constants.ENDPOINT}. Check the spelling; if it is private, {log_in}."
        )
    elif isinstance(error, errors.OfflineModeIsEnabled):
        return _Unreachable(f"HF_HUB_OFFLINE is set. Unset it to fetch {repo}.", stage)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        text = f"The disk filled up while fetching {repo}. Free space or {store.relocation(stage)}."
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        text = f"Cannot store {repo}: {error}. Fix that, or {store.relocation(stage)}."
    else:
        cause = f"HTTP {status}" if status else str(error) or type(error).__name__
        return _Unreachable(
            f"Cannot get {repo} from {constants.ENDPOINT} ({cause}). "
            "Check the network, the proxy settings and HF_ENDPOINT, then try again.",
            stage,
        )
    return ModelError(text, stage)


def _storage(name: HubName) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    return cache / f"models--{name.repo.replace('/', '--')}"


def _cached_snapshot(name: HubName) -> Path | None:
    ref = _storage(name) / "refs" / name.revision
    commit = ref.read_text().strip() if ref.is_file() else name.revision
    snapshot = _storage(name) / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def _point_ref(name: HubName, commit: str) -> None:
    """Record the branch's commit, as the hub's client does only when it is given the branch."""
    ref = _storage(name) / "refs" / name.revision
    if ".." not in name.revision and not name.revision.startswith("/"):
        with contextlib.suppress(OSError):
            if not ref.is_file() or ref.read_text() != commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and size in (0, path.stat().st_size)


def _progress_bar(report: Callable[[int], None], start: int, size: int) -> Any:
    """A class that the hub's client takes for tqdm, and that reports one file's bytes."""

    class Bar:
        total = None

        def __init__(self, **_: object) -> None:
            self.n = self._received = 0

        def __enter__(self) -> "Bar":
            return self

        def update(self, count: int) -> None:
            self.n += count
            self.update_transfer(0)

        def update_transfer(self, count: int) -> None:
            # hf-xet writes in large bursts, so the bytes received move more evenly.
            self._received += count
            report(start + min(max(self.n, self._received), size))

        def _ignore(self, *_: object, **__: object) -> None:
            pass

        __exit__ = close = refresh = set_postfix_str = set_transfer_postfix_str = _ignore

    return Bar
