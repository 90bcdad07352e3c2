"""A saved set of named texts, to ask questions about."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from llamakv.api.chat.conversation import Conversation
from llamakv.api.chat.history import check_not_continued, check_one_system
from llamakv.api.documents.models import SearchModels
from llamakv.api.documents.passages import passage_tokens
from llamakv.api.documents.question import Question, Search, place_of_question, text_of
from llamakv.api.documents.reading.folder import LONGEST_NAME, Stamp, SyncReport, read_folder
from llamakv.api.reply import Reply
from llamakv.api.requests import settings_for, start_reply
from llamakv.api.saved import kv as saved
from llamakv.api.saved.manifest import (
    common_fields,
    merged_options,
    read_common_fields,
    well_formed,
)
from llamakv.cache.drops import Drops, TokenMap
from llamakv.cache.pool import Pin
from llamakv.cache.tiers.container import Container
from llamakv.core.errors import InvalidRequestError, StorageError
from llamakv.core.options import RequestOptions, Settings, check_options, merge
from llamakv.core.waiting import in_thread, result_of
from llamakv.prompt.documents import (
    INSTRUCTION,
    DocumentLayout,
    Frame,
    QuestionInput,
    lay_out,
    room_for_documents,
    with_drops,
)
from llamakv.prompt.messages import Message, Retrieval, snapshot
from llamakv.prompt.prompt import Memo, Prompt
from llamakv.worker.port import Port

if TYPE_CHECKING:
    # These bring in numpy and SQLite, and are imported by the first set that must be searched.
    from llamakv.api.documents.index import Index
    from llamakv.api.documents.search import Searcher

_logger = logging.getLogger("llamakv")

_KIND = "documents"
_MOST_PASSAGES = 100
Texts = dict[str, str]


@dataclass(frozen=True, slots=True)
class _Contents:
    """A set at one moment. A change replaces it whole, so a question never sees half of one."""

    texts: Texts = field(default_factory=dict)
    layout: DocumentLayout = field(default_factory=DocumentLayout)
    prompt: Prompt | None = None
    index: "Index | None" = None
    """Set if the texts do not fit, and there is then no prompt."""
    search: Search | None = None
    stamps: Mapping[str, Stamp] = field(default_factory=dict)
    """The files that `sync_folder` has read, by their documents' names."""
    memo: Memo = field(default_factory=dict)

    @property
    def token_map(self) -> TokenMap | None:
        return None if self.prompt is None else self.prompt.token_map


class Documents:
    """A set of named texts, to ask questions about.

    Texts that fit the context stay in the KV pool for as long as this object lives. More are cut
    into passages, and searched for each question.

    It is made by `Engine.documents`. Changes run one at a time, and one that fails or is cancelled
    leaves the set as it was.
    """

    def __init__(
        self,
        port: Port,
        path: Path | None,
        options: Mapping[str, Any],
        now: datetime,
        models: SearchModels,
        passages: int,
    ) -> None:
        self.path = path
        """Where `save` writes by default."""
        self.rebuilt: str | None = None
        """Why the saved KV or index could not be used, if it was made again from the texts."""
        self._port = port
        self._now = now
        self._models = models
        self._passages = passages
        self._searcher: Searcher | None = None
        self._options = {"system": INSTRUCTION, "temperature": 0, **options}
        self._contents = _Contents()
        self._pin = Pin(self._settings({}).cache_salt)
        self._last_change: Future[None] | None = None
        self._lock = threading.Lock()

    @classmethod
    async def _open(
        cls,
        port: Port,
        name: saved.PathName | None,
        create: bool,
        options: Mapping[str, Any],
        models: SearchModels,
        passages: int,
    ) -> Self:
        path = None if name is None else saved.checked_path(name)
        port.check()
        if type(passages) is not int or not 1 <= passages <= _MOST_PASSAGES:
            raise InvalidRequestError(
                f"passages is {passages!r:.40}. Pass a count from 1 to {_MOST_PASSAGES}."
            )
        if (file := await _open_file(path, create)) is None:
            documents = cls(port, path, options, datetime.now(), models, passages)
            await documents._become({}, {}, None)
        else:
            with contextlib.closing(file):
                same = await saved.has_same_model(port, file)
                with well_formed(file.path):
                    texts = _checked(dict(file.manifest["documents"]))
                    kept, now, token_map = read_common_fields(file.manifest, port, same)
                    files = file.manifest.get("files", {})
                    stamps = {name: Stamp(*fields) for name, fields in files.items()}
                if "index" in file.manifest:  # No KV depends on the date.
                    now = datetime.now()
                merged = merged_options(port, file, kept, options)
                documents = cls(port, path, merged, now, models, passages)
                await documents._become(texts, stamps, token_map, file)
        await port.pin(documents._pin)
        return documents

    @property
    def names(self) -> list[str]:
        """The texts' names, in the order in which the model reads them."""
        return list(self._contents.texts)

    @property
    def texts(self) -> dict[str, str]:
        """A copy of the set."""
        return dict(self._contents.texts)

    @property
    def token_count(self) -> int:
        """How many tokens of every question's prompt the set takes. 0 if it is searched."""
        return len(self._pin.place[1])

    @property
    def searched(self) -> bool:
        """Whether the texts do not fit the context, so that each question gets passages."""
        return self._contents.index is not None

    async def add(self, name: str, text: str) -> None:
        """Add a text, or replace the one of this name.

        Args:
            name: What the model knows it by.
            text: Its content.

        Raises:
            InvalidRequestError: Either is not a string, or the name is empty or too long.
            LlamaKVError: The set must be searched, and the `documents` extra is not installed.
        """
        new = _checked({name: text} if isinstance(name, str) else {repr(name): None})
        await self._change(lambda texts: _ordered(texts, texts | new))

    async def remove(self, name: str) -> None:
        """Take a text out.

        Args:
            name: Its name.

        Raises:
            InvalidRequestError: The set has no such text.
        """

        def without(texts: Texts) -> Texts:
            if not isinstance(name, str) or name not in texts:
                raise InvalidRequestError(f"No document is named {name!r:.80}. See docs.names.")
            return {other: text for other, text in texts.items() if other != name}

        await self._change(without)

    async def sync(self, texts: Mapping[str, str]) -> None:
        """Make the set hold exactly these texts. Those that have not changed keep their order.

        Args:
            texts: Each text by its name.

        Raises:
            InvalidRequestError: A name or a text is not valid.
            LlamaKVError: The set must be searched, and the `documents` extra is not installed.
        """
        wanted = _checked(texts)
        await self._change(lambda present: _ordered(present, wanted))

    async def sync_folder(self, path: saved.PathName, *more: saved.PathName) -> SyncReport:
        """Make the set hold exactly the text, Markdown, HTML, PDF and .docx files of a folder.

        Only new and changed files are read. One that cannot be read is logged and skipped.

        Args:
            path: A folder, whose files are named by their paths inside it, or one file.
            *more: More folders and files.

        Returns:
            Which documents were read and removed, and which files were skipped and why.

        Raises:
            StorageError: A path does not exist, or its folder cannot be listed.
            LlamaKVError: The set must be searched, and the `documents` extra is not installed.
        """
        paths = [saved.checked_path(each) for each in (path, *more)]
        ended = threading.Event()

        def check() -> None:
            self._port.check()
            if ended.is_set():
                raise CancelledError

        async with self._exclusively():
            before = self._contents
            try:
                folder = await in_thread(
                    lambda: read_folder(paths, before.texts, before.stamps, check)
                )
            finally:
                ended.set()
            await self._change_to(_ordered(before.texts, folder.texts), folder.stamps)
        return folder.report

    def ask(self, question: str | Sequence[Message], **options: Unpack[RequestOptions]) -> Reply:
        """Start an answer, which no other question sees. Its result lists its `sources`.

        Args:
            question: Text, or OpenAI-shaped messages.
            **options: Request options. `system` is the instruction that follows the texts.

        Raises:
            InvalidRequestError: The set or the question is empty, or an option is not valid.
            BusyError: The queue is full.
        """
        settings = self._settings(options)
        contents = self._filled()
        messages = snapshot(question)
        if not messages:
            raise InvalidRequestError("The question is empty. Pass some text.")
        check_one_system(messages, options)
        prompt = functools.partial(
            QuestionInput, contents.layout, contents.token_map, contents.memo, messages
        )
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if contents.search is None or (place := place_of_question(given)) is None:
            return start_reply(self._port, settings, prompt, chat=True)
        asked = Question(
            text_of(given[place].get("content")),
            Retrieval(),
            lambda trial, own, builder: prompt([], {place: trial}).unchecked(builder, own),
        )
        found = functools.partial(prompt, found={place: asked.retrieval})
        first = functools.partial(contents.search, asked)
        return start_reply(self._port, settings, found, chat=True, submit_first=first)

    def conversation(self, **options: Unpack[RequestOptions]) -> Conversation:
        """A chat on top of the set, as it is at each turn. A searched set sends no passage twice.

        Args:
            **options: Request options. `system` is the instruction that follows the texts.

        Raises:
            InvalidRequestError: The set is empty, or an option is not valid.
        """
        check_not_continued(options)
        token_map = self._filled().token_map
        instruction = self._settings(options).system or ""

        def frame() -> tuple[Frame, Search | None]:
            contents = self._contents
            return Frame(contents.layout, instruction), contents.search

        merged = merge(self._options, check_options(options))
        drops = None if token_map is None else Drops([], [], token_map)
        return Conversation(
            self._port, merged, drops=drops, now=self._now, frame=frame, origin=drops
        )

    async def save(self, path: saved.PathName | None = None) -> Path:
        """Write the texts, and their KV or their index.

        Args:
            path: The file, which is replaced in one step. Default: the one that the set was opened
                with.

        Returns:
            Its absolute path.

        Raises:
            InvalidRequestError: The set has no path, and none was given.
            StorageError: It cannot be written.
        """
        if (target := self.path if path is None else saved.checked_path(path)) is None:
            raise InvalidRequestError("This set was made without a path. Pass one to save().")
        async with self._exclusively():
            contents = self._contents
            manifest = {
                "kind": _KIND,
                "documents": list(contents.texts.items()),
                "files": {name: [s.state, s.fault] for name, s in contents.stamps.items()},
                **common_fields(self._options, self._now, contents.prompt),
            }
            if contents.index is None:
                await saved.save(self._port, target, manifest, self._settings({}), contents.prompt)
            else:
                from llamakv.api.documents import stored

                await stored.save(self._port, target, manifest, contents.index)
        return target

    def __contains__(self, name: object) -> bool:
        return name in self._contents.texts

    def __repr__(self) -> str:
        size = "searched" if self.searched else f"{self.token_count} tokens"
        return f"<Documents: {len(self.names)} texts, {size}>"

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        return replace(settings_for(self._port, options, self._options), now=self._now)

    def _filled(self) -> _Contents:
        if not (contents := self._contents).texts:
            raise InvalidRequestError("The document set is empty. Add a text to it first.")
        return contents

    async def _change(self, edit: Callable[[Texts], Texts]) -> None:
        async with self._exclusively():
            before = self._contents
            texts = edit(before.texts)
            stamps = {n: s for n, s in before.stamps.items() if texts.get(n) == before.texts.get(n)}
            await self._change_to(texts, stamps)

    async def _change_to(self, texts: Texts, stamps: Mapping[str, Stamp]) -> None:
        if texts == self._contents.texts:
            self._contents = replace(self._contents, stamps=stamps)
        else:
            await self._become(texts, stamps, self._contents.token_map)

    async def _become(
        self,
        texts: Texts,
        stamps: Mapping[str, Stamp],
        token_map: TokenMap | None,
        file: Container | None = None,
    ) -> None:
        """Pin these texts in the pool, or else index them. `file` may have done the work."""
        port = self._port
        settings = self._settings({})
        layout, prompt = await port.with_prompts(lambda builder: lay_out(builder, texts, settings))
        if prompt is not None and settings.cache:
            prompt = with_drops(prompt, token_map)
            room = room_for_documents(port.context_for(settings))
            settings = replace(settings, max_context=room)
            if file is None or "index" in file.manifest:
                outcome = await saved.prefill(port, settings, prompt)
            else:
                outcome, self.rebuilt = await saved.restore(port, settings, prompt, file)
            if outcome.drops is not None:
                outcome.drops.token_map.share()
                prompt = replace(prompt, checkpoints=prompt.checkpoints and ())
                prompt = prompt.through(outcome.drops.token_map)
        index = search = None
        if texts and prompt is None:
            index = await self._indexed(texts, passage_tokens(port.context_for(settings)), file)
            search = self._search_in(index)
        self._contents = _Contents(texts, layout, prompt, index, search, stamps)
        self._pin.place = (b"", []) if prompt is None else (prompt.private, prompt.tokens)

    async def _indexed(self, texts: Texts, longest: int, file: Container | None) -> "Index":
        from llamakv.api.documents import stored
        from llamakv.api.documents.index import Index, updated

        index = self._contents.index or Index(longest)
        if file is not None:
            embedder = await self._models.embedder_digest()
            index, self.rebuilt = await in_thread(
                lambda: stored.read(file, texts, longest, embedder)
            )
            if self.rebuilt is not None:
                _logger.warning("Indexing %s again, because %s.", file.path, self.rebuilt)
        return await updated(index, texts, self._port, self._models)

    def _search_in(self, index: "Index") -> Search:
        from llamakv.api.documents.search import Searcher

        self._searcher = self._searcher or Searcher(self._port, self._models, self._passages)
        return functools.partial(self._searcher.submit, index)

    @contextlib.asynccontextmanager
    async def _exclusively(self) -> AsyncIterator[None]:
        """A lock that works across threads and event loops."""
        own: Future[None] = Future()
        with self._lock:
            before = self._last_change
            self._last_change = own
        try:
            if before is not None:
                await result_of(before)
            yield
        finally:
            if before is None:
                own.set_result(None)
            else:
                before.add_done_callback(lambda _: own.set_result(None))


async def _open_file(path: Path | None, create: bool) -> Container | None:
    if path is None and not create:
        raise InvalidRequestError("create=False needs the path of a saved set. Pass one.")
    if path is None or (create and not await in_thread(lambda: os.path.lexists(path))):
        return None
    if await in_thread(lambda: os.path.isdir(path)):  # noqa: PTH112 (Path.is_dir may raise)
        raise StorageError(
            f"{path} is not a file, but a folder. Name the set's own file or none, and then pass "
            "the folder to its sync_folder()."
        )
    return await in_thread(lambda: Container.open(path, _KIND), Container.close)


def _ordered(present: Texts, wanted: Texts) -> Texts:
    """Unchanged texts, then new ones, then changed ones, which are likely to change again."""
    same = {name: text for name, text in present.items() if wanted.get(name) == text}
    return same | {name: text for name, text in wanted.items() if name not in present} | wanted


def _checked(texts: Mapping[str, Any]) -> Texts:
    if not isinstance(texts, Mapping):
        raise InvalidRequestError(f"Got a {type(texts).__name__}. Pass a dict of names to texts.")
    for name, text in texts.items():
        if not (isinstance(name, str) and isinstance(text, str) and 0 < len(name) <= LONGEST_NAME):
            raise InvalidRequestError(
                f"Document {name!r:.80} needs a name of 1 to {LONGEST_NAME:,} characters and a "
                "text, both as str. For a file, pass path.name and path.read_text()."
            )
    return dict(texts)
