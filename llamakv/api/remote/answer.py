"""A server's chunks, as events and a result. There is no I/O here."""

import json
import time
from dataclasses import replace

from pydantic import ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from llamakv.api.remote.calls import Calls
from llamakv.api.remote.chunks import (
    Choice,
    Chunk,
    Counts,
    Delta,
    Details,
    error_of,
    logprob_of,
)
from llamakv.core.errors import (
    InvalidRequestError,
    OutputError,
    RemoteError,
)
from llamakv.core.events import Reasoning, Text
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.results import (
    CacheReport,
    FinishReason,
    Logprob,
    Result,
    Timings,
    Usage,
)
from llamakv.core.scores import Score, Verdict
from llamakv.output.text import OuterWhitespace

MOST_REPLY_BYTES = 1 << 30
_REASONS: dict[str, FinishReason] = {"length": "length", "abort": "cancelled"}


class Answer:
    """One response, added to a feed as it comes."""

    def __init__(self, feed: Feed, settings: Settings, *, chat: bool) -> None:
        self.token_ids: list[int] = []
        self.first_output_at: float | None = None
        self.reason: str | None = None
        self._feed = feed
        self._settings = settings
        self._chat = chat
        self._called_at = time.perf_counter()
        self._usage = Counts()
        exact = not chat or (settings.constrained and settings.schema is None)
        self._shown = str if exact else OuterWhitespace(settings.continue_final_message).push
        self._thought = OuterWhitespace(started=False).push
        self._logprobs: list[Logprob] | None = (
            [] if settings.logprobs or settings.top_logprobs else None
        )
        self._emitted = (0, 0)
        self._received = 0
        self._calls = Calls(feed)

    def read(self, event: bytes) -> None:
        self._received += len(event)
        if self._received > MOST_REPLY_BYTES:
            raise RemoteError(
                f"The server has sent over {MOST_REPLY_BYTES:,} bytes. Set max_tokens."
            )
        if event == b"[DONE]":
            self.reason = self.reason or "stop"
            return
        try:
            chunk = Chunk.model_validate_json(event)
        except ValidationError:
            raise RemoteError(
                f"The server sent {event[:80]!r}, which is no whole chunk. Check base_url."
            ) from None
        if chunk.error:
            raise error_of(None, event)
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            self._take(choice)

    def result(self, *, cancelled: bool = False) -> Result:
        if self.reason is None and not cancelled:
            raise RemoteError("The server's stream ended before the reply did. Send it again.")
        if self.reason in ("content_filter", "error"):
            raise RemoteError(
                f"The server ended the reply with {self.reason!r}. Change the prompt."
            )
        reason = "cancelled" if cancelled else _REASONS.get(self.reason or "", "stop")
        for malformed in self._calls.finish(cut=reason != "stop"):
            self._emit(Text, self._shown(f"\n{malformed}"))  # As on a local engine.
        self._emit(Text, "", last=True)
        feed = self._feed
        usage = self._usage
        now = time.perf_counter()
        first = self.first_output_at
        count = usage.completion_tokens or len(self.token_ids)
        cached = (usage.prompt_tokens_details or Details()).cached_tokens or 0
        result: Result = Result(
            text=feed.text(),
            reasoning=feed.text(Reasoning),
            tool_calls=feed.calls(),
            finish_reason="tool_calls" if reason == "stop" and feed.calls() else reason,
            token_ids=self.token_ids,
            messages=[feed.message()] if self._chat and (first or not cancelled) else [],
            logprobs=self._logprobs,
            usage=Usage(
                prompt_tokens=usage.prompt_tokens or 0,
                cached_tokens=cached,
                completion_tokens=count,
                dropped_tokens=usage.dropped_tokens or 0,
                reasoning_tokens=(usage.completion_tokens_details or Details()).reasoning_tokens
                or 0,
            ),
            timings=Timings(
                queued=0.0,
                first_token=first and first - self._called_at,
                total=now - self._called_at,
                tokens_per_second=(count - 1) / (now - first) if first and count > 1 else None,
            ),
            cache=CacheReport(tier=None, matched_tokens=cached),
        )
        if result.finish_reason == "stop" and not self._obeys(feed.message()["content"]):
            raise OutputError("The server ignored the constraint. Use schema= with it.", result)
        return result

    def _obeys(self, text: str) -> bool:
        if (regex := self._settings.regex) is not None:
            try:
                whole = SchemaValidator(core_schema.str_schema(pattern=f"^(?:{regex})$"))
            except SchemaError:
                raise InvalidRequestError(
                    f"The regex {regex!r:.80} cannot be compiled. Correct it, or make it smaller."
                ) from None
            return whole.isinstance_python(text)
        return self._settings.choices is None or text in self._settings.choices

    def _take(self, choice: Choice) -> None:
        delta = choice.delta or choice.message or Delta()
        entries = choice.logprobs.entries() if choice.logprobs else []
        given = choice.token_ids or []
        logprobs = [
            logprob_of(
                e, given[n] if len(given) == len(entries) else -1, self._settings.top_logprobs
            )
            for n, e in enumerate(entries)
        ]
        self.token_ids += given or [entry.token_id for entry in logprobs if entry.token_id >= 0]
        if self._logprobs is not None:
            self._logprobs += logprobs
        text, thought = (
            choice.text or delta.content or delta.refusal,
            delta.reasoning_content or delta.reasoning,
        )
        if text or thought or delta.tool_calls or given:
            self.first_output_at = self.first_output_at or time.perf_counter()
        if text or thought:
            self._calls.interrupt()
        self._emit(Reasoning, self._thought(thought or ""))
        self._emit(Text, self._shown(text or ""))
        for piece in delta.tool_calls or ():
            self._calls.add(piece)
        self.reason = choice.finish_reason or self.reason

    def _emit(self, kind: type[Text | Reasoning], text: str, *, last: bool = False) -> None:
        ids, logprobs = self._emitted
        if text or (last and ids < len(self.token_ids)):
            self._emitted = len(self.token_ids), len(self._logprobs or ())
            own = None if self._logprobs is None else tuple(self._logprobs[logprobs:])
            self._feed.add(kind(text, tuple(self.token_ids[ids:]), own))


class ScoredAnswer(Answer):
    """What `/score` or `/classify` has answered, which comes whole. It is the result's `parsed`."""

    def __init__(self, feed: Feed, settings: Settings, *, classifies: bool) -> None:
        super().__init__(feed, settings, chat=False)
        self._classifies = classifies
        self._parsed: list[Score] | Verdict | None = None

    def read(self, event: bytes) -> None:
        from llamakv.protocol.scores import scores_of, verdict_of  # It imports numpy.

        super().read(event)
        try:
            self._parsed = (verdict_of if self._classifies else scores_of)(json.loads(event))
        except (LookupError, TypeError, ValueError):
            raise RemoteError(
                f"The server sent {event[:80]!r}, which holds no scores. Check base_url."
            ) from None
        if isinstance(self._parsed, Verdict):
            self._emit(Text, self._parsed.label)
        self.reason = "stop"

    def result(self, *, cancelled: bool = False) -> Result:
        return replace(super().result(cancelled=cancelled), parsed=self._parsed, logprobs=None)
