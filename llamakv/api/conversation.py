"""A chat that keeps its messages, while the engine keeps its KV."""

import contextlib
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self, Unpack

from llamakv.api import saved, transcript
from llamakv.api.handle import Handle
from llamakv.api.reply import Reply
from llamakv.api.turn import Entry, Turn, shared
from llamakv.api.waiting import block
from llamakv.cache.tree import common_length
from llamakv.errors import BusyError, InvalidRequestError, LlamaKVError
from llamakv.options import RequestOptions, Settings
from llamakv.prompt.builder import Prompt
from llamakv.prompt.chat import Ending, Memo
from llamakv.prompt.messages import Message, has_system, normalize, snapshot
from llamakv.prompt.thread import Thread, next_prompt
from llamakv.view import Policy
from llamakv.worker.request import Request

Frame = Callable[[list[dict[str, Any]]], list[dict[str, Any]]]


class Conversation:
    """Made by `Engine.conversation`. Any thread may use it, for one reply at a time."""

    def __init__(
        self,
        handle: Handle,
        options: Mapping[str, Any],
        *,
        entries: Sequence[Entry] = (),
        thread: Thread | None = None,
        now: datetime | None = None,
        frame: Frame | None = None,
    ) -> None:
        self._handle, self._options, self._frame = handle, dict(options), frame
        self._now = now or datetime.now()
        self._entries, self._thread = list(entries), thread
        self._turn: Turn | None = None
        self._warming: Request | None = None
        self._partial_text = ""
        self._memo: Memo = {}
        self._lock = threading.RLock()
        handle.session.prompts.context(self._settings({}))

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, OpenAI-shaped. Assign a list to edit it."""
        with self._lock:
            turn = self._turn
            entries = self._state()[0]
            if turn is not None and turn.running:
                entries = [*turn.asked, turn.begun] if turn.begun else turn.asked
        return [snapshot(entry.message) for entry in entries]

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        given = checked_entries(messages)
        with self._lock:
            old = self._settle()
            for n, (before, after) in enumerate(zip(old, given, strict=False)):
                given[n] = (
                    before if before.message == after.message else replace(after, ids=before.ids)
                )
            self._edit(given)

    @property
    def token_count(self) -> int:
        """The tokens that the next turn starts with, without those that were dropped."""
        entries, thread = self._state()
        if not entries and self._frame is None:
            return 0
        build = functools.partial(self._opening, entries, thread, "", self._settings({}))
        return len(block(self._handle.aside(build)).tokens)

    def send(
        self, message: str | Message | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> Reply:
        """Add a user's text, or messages such as tool results, and answer."""
        given = [{"role": "user", "content": message}] if isinstance(message, str) else message
        new = checked_entries([given] if isinstance(given, Mapping) else given)
        if not new or message == "":
            raise InvalidRequestError("The message is empty. Pass some text.")
        with self._lock:
            return self._start([*self._settle(), *new], None, self._settings(options))

    def resume(self, **options: Unpack[RequestOptions]) -> Reply:
        """Go on with the last reply. The new text is appended to the same message."""
        with self._lock:
            *asked, last = self._settle() or [Entry({})]
            if last.message.get("role") != "assistant" or not asked:
                raise InvalidRequestError("The history does not end in a reply. Use send().")
            text = normalize([last.message], None)[0]["content"]
            if text != last.message.get("content"):
                last = replace(last, message={**last.message, "content": text})
            return self._start(asked, last, self._settings(options))

    def warm(self, partial_text: str = "") -> None:
        """Prefill a message that is still being spoken, when the engine has nothing else to do.

        Each call replaces the last. During a reply it does nothing.
        """
        if not isinstance(partial_text, str):
            raise InvalidRequestError(f"warm() takes text, not {type(partial_text).__name__}.")
        with self._lock:
            self._stop_warming()
            settings = replace(self._settings({}), max_tokens=0, cancel_event=None)
            if (self._turn is not None and self._turn.running) or not settings.cache:
                return
            (entries, thread), self._partial_text = self._state(), partial_text
            if self._handle.session.prompts.checkpoints:  # A last word may still become another.
                partial_text = partial_text.rpartition(" ")[0]
            self._warming = Request.in_background(settings)
            self._handle.worker.intake.submit(
                self._warming, lambda: self._fitted(entries, thread, partial_text, settings)
            )

    def fork(self) -> Self:
        """An independent copy, without any turn that is still running. It costs no KV."""
        with self._lock:
            if self._turn is None or not self._turn.running:
                self._settle()
            elif self._thread is not None:
                self._turn.request.spared = self._thread.window.private
            self._thread = shared(self._thread)
            copy = type(self)(
                self._handle,
                self._options,
                entries=self._entries,
                thread=self._thread,
                now=self._now,
                frame=self._frame,
            )
            copy._memo = self._memo.copy()
            return copy

    def rewind(self, turns: int = 1) -> None:
        """Take back the last user messages, with all that followed them."""
        with self._lock:
            entries = self._settle()
            starts = [n for n, entry in enumerate(entries) if entry.message["role"] == "user"]
            if not isinstance(turns, int) or not 0 <= turns <= len(starts):
                raise InvalidRequestError(
                    f"Cannot rewind by {turns!r}: the history has {len(starts)} turns. Pass fewer."
                )
            self._edit(entries[: starts[-turns]] if turns else entries)

    def reset(self) -> None:
        """Cancel any reply, and keep only the system message."""
        with self._lock:
            if self._turn is not None:
                self._handle.worker.cancel(self._turn.request)
            entries = self._settle()
            self._entries = entries[: has_system([entry.message for entry in entries[:1]])]
            self._thread = None

    async def compact(self, policy: Policy | None = None) -> int:
        """Apply a policy now, or the conversation's own. Returns how many tokens it dropped."""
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
        """Write the messages and their KV, without any turn that is still running."""
        target, settings, copy = saved.checked_path(path), self._settings({}), self.fork()
        entries, thread = copy._entries, copy._thread
        prompt = None
        with contextlib.suppress(InvalidRequestError):  # Messages that do not fit are still saved.
            prompt = await self._handle.aside(lambda: self._fitted(entries, thread, "", settings))
        messages, known = self._framed(entries)
        manifest = transcript.write(messages, known, prompt, self._options, self._now)
        await saved.save(self._handle, target, manifest, settings, prompt)
        return target

    @classmethod
    async def _load(cls, handle: Handle, path: saved.PathName, options: Mapping[str, Any]) -> Self:
        async with saved.opened(saved.checked_path(path), transcript.KIND) as file:
            same = await saved.has_same_model(handle, file)
            with saved.well_formed(file.path):
                kept = transcript.read(file.manifest, handle.session.prompts.tokenizer, same)
            merged = saved.merged_options(handle, file, kept.options, options)
            chat = cls(handle, merged, entries=kept.entries, thread=kept.thread, now=kept.now)
            settings = chat._settings({})
            with contextlib.suppress(InvalidRequestError):  # The next send() will say so.
                build = functools.partial(chat._fitted, kept.entries, kept.thread, "", settings)
                if settings.cache:
                    await saved.restore(handle, settings, await handle.aside(build), file)
        return chat

    def __repr__(self) -> str:
        return f"<Conversation of {len(self._state()[0])} messages>"

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        if options.get("system") is not None:
            raise InvalidRequestError("A conversation keeps its system text. Edit chat.messages.")
        return replace(self._handle.settings(options, self._options), system=None, now=self._now)

    def _state(self) -> tuple[list[Entry], Thread | None]:
        """The history, with the last turn if that has ended well."""
        with self._lock:
            if (turn := self._turn) is None or turn.running or turn.failed:
                return self._entries, self._thread
            if turn.request.cancelled:  # So that it stays so, when a cancel_event is cleared.
                self._handle.worker.cancel(turn.request)
            return turn.entries(), turn.thread(self._thread)

    def _settle(self) -> list[Entry]:
        if (turn := self._turn) is not None:
            if turn.running:
                raise BusyError(
                    "This conversation is still replying. Await or cancel that reply, or fork()."
                )
            (self._entries, self._thread), self._turn = self._state(), None
        return self._entries

    def _edit(self, entries: list[Entry]) -> None:
        pairs = zip(self._entries, entries, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))
        if self._thread is not None and same < len(self._entries):
            added = len(self._framed(self._entries)[0]) - len(self._entries)
            self._thread = self._thread.before(same + added)
        self._entries, self._partial_text = entries, ""

    def _start(self, asked: list[Entry], begun: Entry | None, settings: Settings) -> Reply:
        turn, thread = Turn(Request(settings, chat=True), asked, begun), self._thread
        request, prompts = turn.request, self._handle.session.prompts
        request.keeps_window, request.compacts = True, not request.samples

        def build() -> Prompt:
            turn.rendered, known = self._framed([*asked, begun] if begun else asked)
            if request.compacts:
                opening = self._opening(asked, thread, "", settings)
                closed = next_prompt(
                    prompts, turn.rendered, known, thread, settings, "closed", self._memo
                )
                header = len(opening.tokens) - common_length(opening.tokens, closed.tokens)
                return replace(opening.cut(header), marks=opening.marks[:-1])
            ending: Ending = "reply" if begun is None else "unfinished"
            prompt = next_prompt(
                prompts, turn.rendered, known, thread, settings, ending, self._memo
            )
            return prompts.checked(prompt, settings)

        self._stop_warming()
        reply = self._handle.submit(request, build, functools.partial(self._truncate, turn))
        self._turn, self._partial_text = turn, ""
        request.feed.outcome.add_done_callback(functools.partial(_warm_up, weakref.ref(self)))
        return reply

    def _truncate(self, turn: Turn, characters: int) -> None:
        with self._lock:
            turn.heard = min(characters, len(turn.request.feed.text()))
            own, later = turn.request.id, self._turn
            if later is not None and later.begun is not None and own in later.begun.replies:
                self._handle.worker.cancel(later.request)  # What continues it was not heard either.
                self._settle()

            def cut(entries: list[Entry]) -> list[Entry]:
                return [turn.reply() if own in entry.replies else entry for entry in entries]

            self._entries = cut(self._entries)
            if later is not None:
                later.asked = cut(later.asked)
            _warm_up(weakref.ref(self))

    def _stop_warming(self) -> None:
        if self._warming is not None:
            self._warming.superseded, self._warming = True, None

    def _framed(self, entries: list[Entry]) -> tuple[list[dict[str, Any]], dict[int, list[int]]]:
        messages = list(map(operator.attrgetter("message"), entries))
        if self._frame is not None:
            messages = self._frame(messages)
        first = len(messages) - len(entries)
        return messages, {n: entry.ids for n, entry in enumerate(entries, first) if entry.ids}

    def _opening(
        self, entries: list[Entry], thread: Thread | None, text: str, settings: Settings
    ) -> Prompt:
        """The history, and a user's message up to the end of `text`."""
        messages, known = self._framed([*entries, Entry({"role": "user", "content": text})])
        prompts = self._handle.worker.session.prompts
        return next_prompt(prompts, messages, known, thread, settings, "unfinished", self._memo)

    def _fitted(
        self, entries: list[Entry], thread: Thread | None, text: str, settings: Settings
    ) -> Prompt:
        """As much of the opening as fits without a drop."""
        prompts = self._handle.worker.session.prompts
        prompt = self._opening(entries, thread, text, settings)
        fitted = replace(prompt, tokens=prompt.tokens[: prompts.context(settings)])
        return prompts.checked(fitted, replace(settings, max_tokens=0))


def checked_entries(messages: Sequence[Message]) -> list[Entry]:
    if not isinstance(copy := snapshot(messages), list):
        raise InvalidRequestError(f"Got a {type(messages).__name__}. Pass a list of messages.")
    if copy:
        normalize(copy, None)
    return [Entry(message) for message in copy]


def _warm_up(conversation: weakref.ref[Conversation], *_: object) -> None:
    """Use idle time to close the turn and open the next."""
    with contextlib.suppress(LlamaKVError):
        if (chat := conversation()) is not None:
            with chat._lock:
                chat.warm(chat._partial_text)
