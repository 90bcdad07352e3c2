"""Play one scripted answer into a feed, as the worker would write it."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from llamakv.core.errors import InvalidRequestError
from llamakv.core.events import Reasoning, Text, ToolCall, ToolCallDelta
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.results import CacheReport, FinishReason, Logprob, Result, Timings, Usage
from llamakv.output.text import OuterWhitespace, StopStrings
from llamakv.testing.script import Call, Delay, Part
from llamakv.testing.words import Words

_POLL_SECONDS = 0.02


class Playback:
    """One round. Implements `llamakv.api.tool_loop.loop.Generation`.

    All up to the first delay is written at once, on the caller's thread, so no test depends on how
    threads are scheduled. `check` raises if the engine has closed. `parsed` is for scores.
    """

    def __init__(
        self,
        settings: Settings,
        feed: Feed,
        words: Words,
        check: Callable[[], None],
        *,
        prompt_tokens: int,
        chat: bool,
        parsed: Any = None,
    ) -> None:
        self.feed = feed
        self.continued: list[int] = []
        self._settings = settings
        self._words = words
        self._check = check
        self._prompt_tokens = prompt_tokens
        self._chat = chat
        self._parsed = parsed
        self._cancelled = threading.Event()
        self._stops = StopStrings(settings.stop)
        exact = not chat or (settings.constrained and settings.schema is None)
        self._shown = str if exact else OuterWhitespace(settings.continue_final_message).push
        self._sampled: list[int] = []
        self._emitted = 0
        self._reasoning_tokens = 0
        self._is_cut = False
        self._called_at = time.perf_counter()
        self._first_token_at: float | None = None

    @property
    def sampled(self) -> list[int]:
        return self._sampled[:]

    def cancel(self) -> None:
        self._cancelled.set()

    def resume(self) -> None:
        """It never pauses."""

    def play(self, parts: Sequence[Part]) -> None:
        if not (parts and isinstance(parts[0], InvalidRequestError)):
            self.feed.accept()
        delays = self._delays(parts)
        if (first := next(delays, None)) is not None:
            arguments = first, delays
            threading.Thread(
                target=self._wait_out, args=arguments, name="llamakv-fake", daemon=True
            ).start()

    @property
    def _unwanted(self) -> bool:
        return self._cancelled.is_set() or self._settings.cancel_is_set

    def _wait_out(self, first: Delay, rest: Iterator[Delay]) -> None:
        delay: Delay | None = first
        while delay is not None:
            end = time.monotonic() + delay.seconds
            while not self._unwanted and (left := end - time.monotonic()) > 0:
                self._cancelled.wait(min(left, _POLL_SECONDS))
            delay = next(rest, None)

    def _delays(self, parts: Sequence[Part]) -> Iterator[Delay]:
        """Write the parts, yield at each delay, and end the feed."""
        try:
            for part in parts:
                if self._unwanted or self._is_cut or self._stops.found is not None:
                    break
                if isinstance(part, Delay):
                    self.feed.notify()
                    yield part
                    self._check()
                else:
                    self._write(part)
            self._emit(Text, self._shown(self._stops.push("", last=True)), last=True)
        except Exception as error:
            self.feed.fail(error)
        else:
            self.feed.finish(self._result())

    def _write(self, part: str | Reasoning | Call | Exception) -> None:
        match part:
            case Exception():
                raise part
            case Call():
                self._call(part)
            case Reasoning():
                for piece in self._sample(part.text):
                    self._reasoning_tokens += 1
                    self._emit(Reasoning, piece)
            case str():
                for piece in self._sample(part):
                    self._emit(Text, self._shown(self._stops.push(piece, last=False)))
                    if self._stops.found is not None:
                        break

    def _call(self, call: Call) -> None:
        index = len(self.feed.calls())
        call_id = f"call{len(self.feed.events):05}"
        text = json.dumps(to_jsonable_python(dict(call.arguments)), ensure_ascii=False)
        self.feed.add(ToolCallDelta(call_id, call.name, "", index))
        for piece in self._sample(text):
            self.feed.add(ToolCallDelta(call_id, call.name, piece, index))
        if not self._is_cut:
            self.feed.add(
                ToolCall(call_id, call.name, json.loads(text), index, *self._new_tokens())
            )

    def _sample(self, text: str) -> Iterator[str]:
        for token in self._words.encode(text):
            if len(self._sampled) == self._settings.max_tokens:
                self._is_cut = True
                return
            self._first_token_at = self._first_token_at or time.perf_counter()
            self._sampled.append(token)
            yield self._words.decode([token])

    def _emit(self, kind: type[Text | Reasoning], text: str, *, last: bool = False) -> None:
        if text or (last and self._emitted < len(self._sampled)):
            self.feed.add(kind(text, *self._new_tokens()))

    def _new_tokens(self) -> tuple[tuple[int, ...], tuple[Logprob, ...] | None]:
        ids = self._sampled[self._emitted :]
        self._emitted = len(self._sampled)
        logprobs = self._logprobs(ids)
        return tuple(ids), None if logprobs is None else tuple(logprobs)

    def _logprobs(self, ids: list[int]) -> list[Logprob] | None:
        """A script is certain of each token."""
        if not (self._settings.logprobs or self._settings.top_logprobs):
            return None
        pieces = ((token, self._words.decode([token])) for token in ids)
        return [Logprob(token, piece, 0.0, (), piece.encode()) for token, piece in pieces]

    def _result(self) -> Result:
        feed, ids = self.feed, self.sampled
        reason: FinishReason = "tool_calls" if feed.calls() else "stop"
        if self._unwanted or self._is_cut:
            reason = "cancelled" if self._unwanted else "length"
        first, now = self._first_token_at, time.perf_counter()
        return Result(
            text=feed.text(),
            reasoning=feed.text(Reasoning),
            tool_calls=feed.calls(),
            parsed=self._parsed,
            stop_string=self._stops.found,
            finish_reason=reason,
            token_ids=ids,
            messages=[feed.message()] if self._chat and (ids or not self._unwanted) else [],
            logprobs=self._logprobs(ids),
            usage=Usage(
                prompt_tokens=self._prompt_tokens,
                cached_tokens=0,
                completion_tokens=len(ids),
                reasoning_tokens=self._reasoning_tokens,
            ),
            timings=Timings(
                queued=0.0,
                first_token=first and first - self._called_at,
                total=now - self._called_at,
                tokens_per_second=(
                    (len(ids) - 1) / max(now - first, 1e-9) if first and len(ids) > 1 else None
                ),
            ),
            cache=CacheReport(tier=None, matched_tokens=0),
        )
