"""From parts to items: read each, and find out which tokens stand for it. Nothing is encoded."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace

from llamakv.cache.spans import FEWEST_CELLS, cell_ids
from llamakv.core.config import EngineConfig
from llamakv.core.errors import LlamaKVError
from llamakv.core.options import Settings
from llamakv.core.recent import Recent
from llamakv.host.notes import home
from llamakv.native.media import Shape
from llamakv.prompt.media.items import Item, MediaLayout, check
from llamakv.prompt.media.parts import Kind, Part
from llamakv.prompt.media.sources import Sources
from llamakv.worker.media.projector import LoadedProjector, overflow

MOST_ITEMS = 256
MOST_TOTAL_BYTES = 512 << 20
_REMEMBERED_TOKENS = 1 << 18
# Raise it whenever the same bytes would give other pixels or samples.
_VERSION = b"1"
_NOUNS = {"image": "images", "audio": "audio", "video": "video"}


class MediaReader:
    """The reader of a prompt's media.

    Implements `llamakv.prompt.media.items.Reader`.

    `projector` is the loaded projector, or a text that says why the model has none.
    """

    def __init__(
        self, projector: LoadedProjector | str, config: EngineConfig, n_batch: int
    ) -> None:
        self.layouts = Recent[MediaLayout](
            _REMEMBERED_TOKENS, lambda layout: len(layout.tokens) + 64
        )
        self._projector = projector
        self._n_batch = n_batch
        self._batch_option = "n_ubatch" if config.n_ubatch == n_batch else "n_batch"
        self._sources = Sources(config.media_dirs, config.media_hosts)
        self._kinds: list[Kind] = []
        self.projector_digest: Callable[[], bytes] = bytes
        if isinstance(projector, LoadedProjector):
            self.projector_digest = functools.cache(
                lambda: projector.fingerprint.digest([home()], check)
            )
            self._kinds += ["image"] if projector.native.sees else []
            self._kinds += ["audio"] if projector.native.sample_rate else []
            self._kinds += (
                ["video"] if projector.native.sees and not projector.numbers_images else []
            )
        self.kinds = tuple(k for k in self._kinds if k != "video" or shutil.which("ffmpeg"))

    def read(self, parts: Mapping[str, Part], settings: Settings, most: int) -> dict[str, Item]:
        for count, part in enumerate(parts.values(), 1):
            projector = self._accept(part, part.kind)
            if count > MOST_ITEMS:
                raise part.error(f"is beyond the {MOST_ITEMS} that a prompt may have. Send fewer")
        items: dict[str, Item] = {}
        size = tokens = 0
        for placeholder, part in parts.items():
            check()
            data = self._sources.read(part, check)
            if (size := size + len(data)) > MOST_TOTAL_BYTES:
                raise part.error(f"brings the media to over {MOST_TOTAL_BYTES:,} bytes. Send fewer")
            if part.kind is None and part.kind_of(data) == "video" and self._kinds == ["audio"]:
                part = replace(part, kind="audio")  # Browsers record sound as WebM or MP4.
            self._accept(part, kind := part.kind_of(data))
            if projector.numbers_images and kind == "image" in (i.kind for i in items.values()):
                raise part.error("is a second image, which this projector cannot take. Send one")
            content = hashlib.sha256(data).digest()
            how = f"{kind}{projector.most_cells or ''}".encode()
            digest = hashlib.sha256(_VERSION + self.projector_digest() + how + content).digest()
            lay_out = functools.partial(self._lay_out, projector, part, data, digest, most)
            layout = self.layouts.get(settings.cache_salt, digest, lay_out, lambda: settings.cache)
            if (tokens := tokens + len(layout.tokens)) > most:
                raise overflow(tokens, most)
            part.settle(data)
            items[placeholder] = Item(part.name, kind, data, digest, layout)
        return items

    def _accept(self, part: Part, kind: Kind | None) -> LoadedProjector:
        if isinstance(self._projector, str):
            raise part.error(f"cannot be used: this model takes only text, {self._projector}")
        if kind is not None and kind not in self._kinds:
            takes = " and ".join(_NOUNS[own] for own in self._kinds) or "no media"
            raise part.error(
                f"cannot be used: this model takes {takes}, and no {_NOUNS[kind]}. "
                "Remove it, or choose another model"
            )
        return self._projector

    def _lay_out(
        self, projector: LoadedProjector, part: Part, data: bytes, digest: bytes, most: int
    ) -> MediaLayout:
        try:
            chunks = projector.prepare(part.kind_of(data), data, most)
        except LlamaKVError:
            raise
        except ValueError as error:
            raise part.error(str(error)) from error
        layout = MediaLayout([], [])
        for piece in chunks.layout:
            start = len(layout.tokens)
            if not isinstance(piece, Shape):
                layout.tokens.extend(piece)
                continue
            if not piece.causal and piece.cells > self._n_batch:
                raise part.error(
                    f"has {piece.cells:,} cells that attend to each other, so one step must hold "
                    f"them all, but {self._batch_option} is {self._n_batch:,}. Raise it"
                )
            layout.tokens.extend(cell_ids(digest + f"{start} {piece.cells}".encode(), piece.cells))
            layout.spans.append((start, len(layout.tokens), piece.positions, piece.causal))
        if not layout.spans or layout.spans[0][1] - layout.spans[0][0] < FEWEST_CELLS:
            raise part.error(f"gives under {FEWEST_CELLS} cells. Send a larger or a longer one")
        return layout
