"""Draw a model's download, conversion and load, and the reading of documents, as progress bars."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from llamakv.cli import streams
from llamakv.core.progress import Progress
from llamakv.core.stats import Stats

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_LABELS = {"download": "Downloading", "convert": "Converting", "load": "Loading"}


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[Progress], None] | None]:
    """A progress callback that draws on stderr, or None if that is no terminal."""
    if not streams.can_draw(sys.stderr):
        yield None
        return
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TransferSpeedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[tuple[str, str], rich.TaskID] = {}

    def draw(progress: Progress) -> None:
        if progress.stage not in _LABELS:
            return
        key = (progress.model, progress.stage)
        if key not in tasks:
            tasks[key] = bars.add_task(_LABELS[progress.stage], total=progress.total)
        bars.update(tasks[key], completed=progress.current, total=progress.total)

    with bars:
        yield draw


def counting_bar(label: str, unit: str) -> "Bar":
    from rich import progress as rich
    from rich.console import Console

    return rich.Progress(
        rich.TextColumn(label),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TextColumn(unit),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextlib.contextmanager
def reading_bar(stats: Callable[[], Stats]) -> Iterator[None]:
    """Show, on a terminal, how far the engine has read its one prompt."""
    if not streams.can_draw(sys.stderr):
        yield
        return
    bar = counting_bar("Reading", "tokens")
    task = bar.add_task("", total=None)
    done = threading.Event()

    def follow() -> None:
        while not done.wait(0.1):
            for request in stats().requests:
                bar.update(task, completed=request.prefilled_tokens, total=request.prompt_tokens)

    with bar:
        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            done.set()
