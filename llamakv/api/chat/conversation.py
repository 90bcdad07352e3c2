"""A chat that keeps its messages, while the engine keeps its KV."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from llamakv.api.chat.history import History
from llamakv.api.chat.turn import Turn
from llamakv.api.documents.question import Search, question_of_turn
from llamakv.api.requests import settings_for, target_of
from llamakv.api.saved import kv as saved
from llamakv.api.saved import transcript
from llamakv.api.saved.manifest import merged_options, well_formed
from llamakv.api.saved.order import SaveOrder
from llamakv.api.tool_loop.loop import Generation
from llamakv.api.tracing import Target
from llamakv.cache.drops import Drops
from llamakv.core.errors import InvalidRequestError, LlamaKVError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.view import Policy
from llamakv.prompt.documents import Frame, with_passages
from llamakv.prompt.history import CompactInput, OpeningInput, Snapshot, TurnInput
from llamakv.prompt.messages import Entry, Retrieval
from llamakv.prompt.prompt import Ending, Memo, Prompt
from llamakv.worker.port import Lineage, Port, RequestSpec, Ticket


class Conversation(History):
    """A chat that keeps its messages, while the engine keeps their KV.

    It is made by `Engine.conversation`. Any thread may use it, for one reply at a time.
    """

    def __init__(
        self,
        port: Port,
        options: Mapping[str, Any],
        *,
        entries: Sequence[Entry] = (),
        drops: Drops | None = None,
        now: datetime | None = None,
        frame: Callable[[], tuple[Frame, Search | None]] | None = None,
        origin: Drops | None = None,
    ) -> None:
        super().__init__(entries, drops, origin)
        self._port = port
        self._options = dict(options)
        self._frame = frame
        self._now = now or datetime.now()
        self._warming: Ticket | None = None
        self._lineage = Lineage()
        self._partial_text = ""
        self._memo: Memo = {}
        port.context_for(self._settings({}))

    @property
    def token_count(self) -> int:
        """The tokens that the next turn starts with, without those that were dropped."""
        entries, drops = self._state()
        if not entries and self._frame is None:
            return 0
        history = self._snapshot(entries, drops)
        settings = self._settings({})
        return len(self._port.with_prompts_now(lambda b: history.opening(b, settings)).tokens)

    def warm(self, partial_text: str = "") -> None:
        """Prefill a message that is still being spoken, when the engine has nothing else to do.

        Each call replaces the last. During a reply it does nothing.

        Args:
            partial_text: The user's next message so far.

        Raises:
            InvalidRequestError: It is not text.
        """
        if not isinstance(partial_text, str):
            raise InvalidRequestError(f"warm() takes text, not {type(partial_text).__name__}.")
        self._warm(partial_text, Lineage())

    def fork(self) -> Self:
        """An independent copy, without any turn that is still running. It costs no KV."""
        with self._lock:
            if self._turn is None or not self._turn.running:
                self._settle()
            if self._drops is not None:
                self._drops.token_map.share()
            copy = type(self)(
                self._port,
                self._options,
                entries=self._entries,
                drops=self._drops,
                now=self._now,
                frame=self._frame,
                origin=self._origin,
            )
            copy._memo = self._memo.copy()
            return copy

    async def compact(self, policy: Policy | None = None) -> int:
        """Drop tokens now, even if there is room.

        Args:
            policy: The policy to apply. Default: the conversation's `overflow`.

        Returns:
            How many tokens it dropped.

        Raises:
            InvalidRequestError: There is no policy.
            BusyError: A reply is still running.
        """
        settings = self._settings({"overflow": policy})
        if settings.overflow is None:
            raise InvalidRequestError(
                "There is no policy to apply. Pass one, as in DropOldTurns()."
            )
        with self._lock:
            if not (entries := self._settle()):
                return 0
            reply = self._start(entries, None, replace(settings, max_tokens=0, cancel_event=None))
        return (await reply).usage.dropped_tokens

    async def save(self, path: saved.PathName) -> Path:
        """Write the messages and their KV, without any turn that is still running.

        Args:
            path: The file, which is replaced in one step. Of saves that overlap, it keeps the one
                that began last.

        Returns:
            Its absolute path.

        Raises:
            StorageError: It cannot be written.
        """
        target = saved.checked_path(path)
        settings = self._settings({})
        with self._lock:
            copy = self.fork()
            order = SaveOrder()
        entries = copy._entries
        history = self._snapshot(entries, copy._drops)
        prompt = None
        with contextlib.suppress(InvalidRequestError):  # Messages that do not fit are still saved.
            prompt = await self._opening(history, settings)
        messages, known = history.framed()
        # Documents belong in the first message. The others gain only their passages.
        if self._frame is not None and (later := len(messages) - 1):
            messages[1:] = map(with_passages, entries[-later:])
        manifest = transcript.write(messages, known, prompt, self._options, self._now)
        await saved.save(self._port, target, manifest, settings, prompt, order)
        return target

    @classmethod
    async def _load(cls, port: Port, path: saved.PathName, options: Mapping[str, Any]) -> Self:
        async with saved.opened(saved.checked_path(path), transcript.KIND) as file:
            same = await saved.has_same_model(port, file)
            with well_formed(file.path):
                kept = transcript.read(file.manifest, port, same)
            merged = merged_options(port, file, kept.options, options)
            chat = cls(port, merged, entries=kept.entries, drops=kept.drops, now=kept.now)
            settings = chat._settings({})
            with contextlib.suppress(InvalidRequestError):  # The next send() will say so.
                if settings.cache:
                    prompt = await chat._opening(chat._snapshot(kept.entries, kept.drops), settings)
                    await saved.restore(port, settings, prompt, file)
        return chat

    def _layered(self, options: Mapping[str, Any]) -> Settings:
        return replace(settings_for(self._port, options, self._options), now=self._now)

    def _check(self) -> None:
        self._port.check()

    def _target(self) -> Target:
        return target_of(self._port)

    def _cut(self, messages: int) -> None:
        if self._drops is not None and messages < len(self._entries):
            framed, _ = self._snapshot(self._entries, None).framed()
            added = len(framed) - len(self._entries)
            self._drops = self._drops.before(messages + added)
        self._partial_text = ""

    def _changed(self) -> None:
        """Use idle time to close the turn and open the next."""
        with contextlib.suppress(LlamaKVError), self._lock:
            self._warm(self._partial_text, self._lineage)

    def _warm(self, partial_text: str, lineage: Lineage) -> None:
        with self._lock:
            self._stop_warming()
            settings = replace(self._settings({}), max_tokens=0, cancel_event=None)
            if (self._turn is not None and self._turn.running) or not settings.cache:
                return
            self._partial_text = partial_text
            self._lineage = lineage
            if self._port.facts.needs_checkpoints:  # A last word may still become another.
                partial_text = partial_text.rpartition(" ")[0]
            prompt = OpeningInput(self._snapshot(*self._state()), partial_text)
            spec = RequestSpec(
                kind="warm", prompt=prompt, settings=settings, hands_on_drops=True, lineage=lineage
            )
            self._warming = self._port.submit(spec)

    def _begin(self, turn: Turn, added: list[Entry], settings: Settings, feed: Feed) -> Generation:
        drops = turn.drops()
        compacts = settings.max_tokens == 0
        frame, search = (None, None) if self._frame is None else self._frame()
        if added or compacts or turn.begun or turn.asked[-1].message["role"] != "user":
            search = None
        if search is not None:
            turn.asked = [*turn.asked[:-1], replace(turn.asked[-1], retrieval=Retrieval())]
        history = Snapshot([*turn.asked, *turn.joined(added)], drops, self._memo, frame)
        ending: Ending = "unfinished" if turn.begun and not added else "reply"
        spec = RequestSpec(
            kind="compact" if compacts else "generate",
            prompt=CompactInput(history) if compacts else TurnInput(history, ending),
            settings=settings,
            chat=True,
            hands_on_drops=True,
            lineage=turn.lineage,
        )
        with self._lock:
            self._stop_warming()
            if search is None:
                ticket = self._port.submit(spec, feed)
            else:
                ticket = search(question_of_turn(history), spec, feed)
            turn.before = drops
            turn.ticket = ticket
            self._partial_text = ""
            self._lineage = turn.lineage
        return ticket

    def _stop_warming(self) -> None:
        if self._warming is not None:
            self._warming.supersede()
            self._warming = None

    def _snapshot(self, entries: list[Entry], drops: Drops | None) -> Snapshot:
        frame = None if self._frame is None else self._frame()[0]
        return Snapshot(entries, drops, self._memo, frame)

    async def _opening(self, history: Snapshot, settings: Settings) -> Prompt:
        """The start of the next turn's prompt, as far as it fits without a drop."""
        build = OpeningInput(history).build
        return await self._port.with_prompts(lambda builder: build(builder, settings))
