"""Run the projector on the span that a request has reached, while the worker serves the others."""

from collections.abc import Callable

from llamakv.core.errors import WorkerError
from llamakv.core.recent import Recent
from llamakv.core.threads import Executor, Task
from llamakv.native.media import Shape
from llamakv.native.rows import MediaRows
from llamakv.prompt.media.items import MediaSpan, checking
from llamakv.worker.jobs import Job
from llamakv.worker.media.projector import LoadedProjector
from llamakv.worker.request.state import Request

_REMEMBERED_BYTES = 128 << 20


class _Unwanted(Exception):
    pass


class Encoder:
    """The source of the jobs that run the projector.

    `recent` serves a picture that comes after other text than before, so that its KV differs.
    """

    def __init__(self, projector: LoadedProjector, wake: Callable[[], None]) -> None:
        self.count = 0
        self.recent = Recent[MediaRows](_REMEMBERED_BYTES, lambda rows: rows.values.nbytes)
        self._projector = projector
        self._wake = wake
        self._executor = Executor("llamakv-encoder")
        self._closed = False

    def job_for(self, request: Request) -> Job[None] | None:
        return self._encode(request) if request.media.lacks_rows(request.computed) else None

    def _encode(self, request: Request) -> Job[None]:
        """Leaves the rows with the request."""
        tree, span = request.tree, request.span
        assert span is not None
        assert tree is not None

        def check() -> None:
            if self._closed or request.unwanted:
                raise _Unwanted

        def rows() -> MediaRows:
            with checking(check):
                key = span.item.digest, span.index
                return self.recent.get(tree.salt, key, lambda: self._run(span), lambda: tree.keeps)

        job = Task(rows)
        job.done.add_done_callback(lambda _: self._wake())
        self._executor.put(job.run)
        try:
            while not job.done.done() or request.unwanted:
                yield False
        finally:
            job.done.cancel()
        try:
            request.media.encoded = span, job.done.result()
        except (ValueError, _Unwanted) as error:
            raise WorkerError(f"{span.item.name} could not be encoded: {error}.") from error

    def close(self) -> None:
        """Waits for the span that is being encoded: mtmd cannot be interrupted."""
        self._closed = True
        self._executor.close()

    def _run(self, span: MediaSpan) -> MediaRows:
        """Pixels are prepared again here, or every queued request would hold its own as floats."""
        item = span.item
        chunks = item.chunks or self._projector.prepare(item.kind, item.data)
        shapes = [(n, shape) for n, shape in enumerate(chunks.layout) if isinstance(shape, Shape)]
        if [shape.cells for _, shape in shapes] != [b - a for a, b, _, _ in item.layout.spans]:
            raise ValueError("it decoded differently the second time")
        item.chunks = chunks if span.index + 1 < len(shapes) else None
        self.count += 1
        return self._projector.native.encode(chunks, shapes[span.index][0])
