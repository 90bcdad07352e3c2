"""A chat that keeps its messages, while the engine keeps its KV."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from llamakv.api.chat.history import History
from llamakv.api.chat.turn import Turn
from llamakv.api.handle import Handle
from llamakv.api.saved import kv as saved
from llamakv.api.saved import transcript
from llamakv.api.saved.manifest import merged_options, well_formed
from llamakv.api.tool_loop.loop import Entry, Generation
from llamakv.cache.tree import common_length
from llamakv.core.errors import InvalidRequestError, LlamaKVError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.view import Policy
from llamakv.prompt.builder import Prompt
from llamakv.prompt.chat import Ending, Memo
from llamakv.prompt.drops import Drops, next_prompt
from llamakv.worker.request import Lineage, Request

Frame = Callable[[list[dict[str, Any]]], list[dict[str, Any]]]


class Conversation(History):
    """Made by `Engine.conversation`. Any thread may use it, for one reply at a time."""

    def __init__(
        self,
        handle: Handle,
        options: Mapping[str, Any],
        *,
        entries: Sequence[Entry] = (),
        drops: Drops | None = None,
        now: datetime | None = None,
        frame: Frame | None = None,
        origin: Drops | None = None,
    ) -> None:
        super().__init__(entries, drops, origin)
        self._handle, self._options, self._frame = handle, dict(options), frame
        self._now = now or datetime.now()
        self._warming: Request | None = None
        self._lineage = Lineage()
        self._partial_text = ""
        self._memo: Memo = {}
        handle.session.prompts.context(self._settings({}))

    @property
    def token_count(self) -> int:
        """The tokens that the next turn starts with, without those that were dropped."""
        entries, drops = self._state()
        if not entries and self._frame is None:
            return 0
        build = functools.partial(self._opening, entries, drops, "", self._settings({}))
        return len(self._handle.aside_now(build).tokens)

    def warm(self, partial_text: str = "") -> None:
        """Prefill a message that is still being spoken, when the engine has nothing else to do.

        Each call replaces the last. During a reply it does nothing.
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
                self._drops.token_map.holders.shared = True
            copy = type(self)(
                self._handle,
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
        entries, drops = copy._entries, copy._drops
        prompt = None
        with contextlib.suppress(InvalidRequestError):  # Messages that do not fit are still saved.
            prompt = await self._handle.aside(lambda: self._fitted(entries, drops, "", settings))
        messages, known = self._framed(entries)
        # Documents belong in the first message. The others stay as the user has them.
        if self._frame is not None and (later := len(messages) - 1):
            messages[1:] = [entry.message for entry in entries[-later:]]
        manifest = transcript.write(messages, known, prompt, self._options, self._now)
        await saved.save(self._handle, target, manifest, settings, prompt)
        return target

    @classmethod
    async def _load(cls, handle: Handle, path: saved.PathName, options: Mapping[str, Any]) -> Self:
        async with saved.opened(saved.checked_path(path), transcript.KIND) as file:
            same = await saved.has_same_model(handle, file)
            with well_formed(file.path):
                kept = transcript.read(file.manifest, handle.session.prompts.tokenizer, same)
            merged = merged_options(handle, file, kept.options, options)
            chat = cls(handle, merged, entries=kept.entries, drops=kept.drops, now=kept.now)
            settings = chat._settings({})
            with contextlib.suppress(InvalidRequestError):  # The next send() will say so.
                build = functools.partial(chat._fitted, kept.entries, kept.drops, "", settings)
                if settings.cache:
                    await saved.restore(handle, settings, await handle.aside(build), file)
        return chat

    def _layered(self, options: Mapping[str, Any]) -> Settings:
        return replace(self._handle.settings(options, self._options), now=self._now)

    def _check(self) -> None:
        self._handle.check()

    def _cut(self, messages: int) -> None:
        if self._drops is not None and messages < len(self._entries):
            added = len(self._framed(self._entries)[0]) - len(self._entries)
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
            (entries, drops), self._partial_text = self._state(), partial_text
            if (
                self._handle.session.prompts.needs_checkpoints
            ):  # A last word may still become another.
                partial_text = partial_text.rpartition(" ")[0]
            self._warming, self._lineage = Request.in_background(settings, lineage), lineage
            self._handle.worker.intake.submit(
                self._warming, lambda: self._fitted(entries, drops, partial_text, settings)
            )

    def _begin(self, turn: Turn, added: list[Entry], settings: Settings, feed: Feed) -> Generation:
        request = Request(settings, chat=True, feed=feed, lineage=turn.lineage)
        prompts = self._handle.session.prompts
        request.drops.handed_on, request.drops.compacts = True, not request.samples
        drops, entries = turn.drops(), [*turn.asked, *turn.joined(added)]

        def build() -> Prompt:
            turn.rendered, known = self._framed(entries)
            if request.drops.compacts:
                opening = self._opening(entries, drops, "", settings)
                closed = next_prompt(
                    prompts, turn.rendered, known, drops, settings, "closed", self._memo
                )
                header = len(opening.tokens) - common_length(opening.tokens, closed.tokens)
                return replace(opening.cut(header), marks=opening.marks[:-1])
            ending: Ending = "unfinished" if turn.begun and not added else "reply"
            prompt = next_prompt(prompts, turn.rendered, known, drops, settings, ending, self._memo)
            return prompts.checked(prompt, settings)

        with self._lock:
            self._stop_warming()
            step = self._handle.submit(request, build)
            turn.before, turn.request, self._partial_text = drops, request, ""
            self._lineage = turn.lineage
        return step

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
        self, entries: list[Entry], drops: Drops | None, text: str, settings: Settings
    ) -> Prompt:
        """The history, and a user's message up to the end of `text`."""
        messages, known = self._framed([*entries, Entry({"role": "user", "content": text})])
        prompts = self._handle.worker.session.prompts
        return next_prompt(prompts, messages, known, drops, settings, "unfinished", self._memo)

    def _fitted(
        self, entries: list[Entry], drops: Drops | None, text: str, settings: Settings
    ) -> Prompt:
        """As much of the opening as fits without a drop."""
        prompts = self._handle.worker.session.prompts
        prompt = self._opening(entries, drops, text, settings)
        fitted = replace(prompt, tokens=prompt.tokens[: prompts.context(settings)])
        return prompts.checked(fitted, replace(settings, max_tokens=0))
