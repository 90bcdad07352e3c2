"""The rounds of one reply: generate, run the tools that were called, generate again, validate."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, fields, replace
from time import perf_counter
from typing import Protocol

from pydantic_core import from_json

from llamakv.api.tool_loop import calls as tool_calls
from llamakv.api.tool_loop import servers
from llamakv.api.tool_loop.caller import Caller
from llamakv.api.tracing import AGENT, Span, Target
from llamakv.core.errors import ContextOverflowError, OutputError, RequestTimeoutError
from llamakv.core.events import ToolResult
from llamakv.core.feed import Feed
from llamakv.core.options import Settings
from llamakv.core.results import Result, Usage
from llamakv.core.threads import call_unless_done
from llamakv.prompt.messages import Entry

_TOO_LONG = "The tool has run, but there was no room in the context for its result."


class Generation(Protocol):
    """One round's request, here or on a server. It ends by finishing or failing its feed."""

    @property
    def feed(self) -> Feed: ...
    @property
    def sampled(self) -> list[int]: ...
    @property
    def continued(self) -> list[int]:
        """The tokens of the unfinished message that it goes on from."""

    def cancel(self) -> None: ...
    def resume(self) -> None:
        """Go on, after the feed has paused it."""


Begin = Callable[[list[Entry], Settings, Feed], Generation]
"""Starts a round, after the messages that earlier rounds have added."""


@dataclass(frozen=True, slots=True)
class _Engine:
    begin: Begin
    check: Callable[[], object]


class ToolLoop:
    """The tool loop behind one reply. A reply with no tools is a loop of one round.

    It moves on when a round's feed ends, and has a thread only while the user's code runs.
    `check` raises if the engine is closed. `target` and `operation` name its spans.
    """

    def __init__(
        self,
        settings: Settings,
        begin: Begin,
        check: Callable[[], object],
        target: Target,
        operation: str = "chat",
    ) -> None:
        self.settings = settings
        self.feed = Feed()
        self.generations: list[Generation] = []
        self.cancel_requested = False
        self._engine: _Engine | None = _Engine(begin, check)
        """It keeps the engine open, so it is let go when the loop ends."""
        runs_tools = settings.mcp_servers or any(tool.call for tool in settings.tools)
        self._caller = Caller() if runs_tools else None
        if self._caller is not None and settings.mcp_servers:
            servers.check_loop(self._caller)
        self._results: list[dict[str, ToolResult]] = []
        """For each round, by the id of the call."""
        self._called_at = perf_counter()
        self._timed_out = False
        self._ending = threading.Lock()
        """Taken for good by whichever ends the feed: the last round, or the timeout."""
        self._operation = "prefill" if settings.max_tokens == 0 else operation
        self._is_agent = bool(runs_tools) and self._operation == "chat"
        """Whether each round has a span of its own, under the reply's."""
        self._span = Span.start(AGENT if self._is_agent else self._operation, target, settings)
        if settings.mcp_servers:
            threading.Thread(target=self._list_and_start, name="llamakv-run", daemon=True).start()
        else:
            try:
                self._start(settings)
            except BaseException as error:
                self._span.end(error)
                raise
        if settings.timeout is not None:
            call_unless_done(self.feed.outcome, settings.timeout, self._time_out)

    @property
    def cancelled(self) -> bool:
        return self.cancel_requested or self.settings.cancel_is_set

    def cancel(self) -> None:
        self.cancel_requested = True
        self._cancel_round()

    def entries(self, characters: int | None = None) -> list[Entry]:
        """The new messages so far, with only the first `characters` of the text."""
        entries = list[Entry]()
        own = self.feed.id
        for generation, results in zip(self.generations[:], self._results, strict=False):
            feed = generation.feed
            if feed.outcome.done() and (error := feed.outcome.exception()):
                # What the tools did stays on record, in a form that leaves room to go on.
                return (
                    list(map(_shortened, entries))
                    if isinstance(error, ContextOverflowError)
                    else entries
                )
            message = feed.message(characters)
            ids = [*generation.continued, *generation.sampled]
            if characters is not None:
                characters = max(0, characters - len(feed.text()))
            calls = feed.calls()
            # A call with no result would leave a history that templates refuse.
            unanswered = (
                {c.id: "Error: cancelled" for c in calls}
                if self._unwanted and not self._ended_well()
                else {}
            )
            told = unanswered | {key: result.content for key, result in results.copy().items()}
            entries.append(Entry(message, ids or None, {own: len(entries)}))
            for call in (call for call in calls if call.id in told):
                result = {"role": "tool", "tool_call_id": call.id, "content": told[call.id]}
                entries.append(Entry(result, None, {own: len(entries)}))
        return entries

    @property
    def has_acted(self) -> bool:
        """Whether a tool has run."""
        return any(self._results)

    @property
    def _unwanted(self) -> bool:
        return self.cancelled or self._timed_out

    def _cancel_round(self) -> None:
        for generation in self.generations[-1:]:  # None while MCP servers list their tools.
            generation.cancel()

    def _time_out(self) -> None:
        """Fail at once. The round may take longer to stop, behind a long step or a grammar."""
        if self.cancelled or not self._ending.acquire(blocking=False):
            return
        self._timed_out = True
        self._cancel_round()
        error = RequestTimeoutError(
            f"The reply did not end within its timeout of {self.settings.timeout:g} seconds. "
            "Raise the timeout, or ask for less.",
            self.feed.text(),
        )
        self._span.end(error, self.feed.id)
        self.feed.fail(error)

    def _ended_well(self) -> bool:
        outcome = self.feed.outcome
        ended = outcome.done() and outcome.exception() is None
        return ended and outcome.result().finish_reason != "cancelled"

    def _wanted(self) -> bool:
        assert self._engine is not None
        self._engine.check()
        return not self._unwanted

    def _list_and_start(self) -> None:
        assert self._caller is not None
        try:
            self.settings = servers.listed(self.settings, self._caller, self._wanted)
            self._start(
                replace(self.settings, tool_choice="auto") if self._unwanted else self.settings
            )
        except BaseException as error:
            self._end(error)

    def _start(self, settings: Settings) -> None:
        assert self._engine is not None
        feed = Feed(self.feed)
        span = self._span
        if self._is_agent:
            span = span.round(self._operation, settings)
            span.end_with(feed.outcome)
        try:
            with span.current():
                generation = self._engine.begin(self.entries(), settings, feed)
        except BaseException as error:
            if self._is_agent:
                span.end(error)
            raise
        self._results.append({})
        self.generations.append(generation)
        if self.cancel_requested or self._timed_out:
            generation.cancel()
        generation.feed.accepted.add_done_callback(self._round_accepted)
        generation.feed.outcome.add_done_callback(self._round_ended)

    def _round_accepted(self, accepted: Future[None]) -> None:
        if accepted.exception() is None:
            self.feed.accept()

    def _round_ended(self, outcome: Future[Result]) -> None:
        """Runs on the thread that delivers outcomes, so the user's code is left to another."""
        if (error := outcome.exception()) is not None:
            self._end(error)
        elif self.settings.schema is None and not outcome.result().tool_calls:
            self._end(self._checked(self._whole(outcome.result())))
        else:
            arguments = (outcome.result(),)
            threading.Thread(
                target=self._go_on, args=arguments, name="llamakv-run", daemon=True
            ).start()

    def _go_on(self, last: Result) -> None:
        try:
            if (
                last.finish_reason == "tool_calls"
                and len(self.generations) < self.settings.max_steps
            ):
                last = self._call(last)
            if last.finish_reason == "tool_calls" and not last.tool_calls:
                # A choice that held for every round would never let the model answer.
                self._start(
                    replace(self.settings, tool_choice="auto", continue_final_message=False)
                )
            else:
                self._end(self._checked(self._whole(last), last.text))
        except BaseException as error:  # It may be from the user's validators.
            self._end(error)

    def _call(self, last: Result) -> Result:
        """The round's result, with only the calls that are left."""
        done = self._results[-1]
        if self._caller is not None and self._wanted():
            calls = tool_calls.runnable(last.tool_calls, self.settings)
            running = tool_calls.results(
                calls, self.settings, self._caller, self._wanted, self._span
            )
            for result in running:
                done[result.call.id] = result
                self.feed.events.append(result)
                self.feed.notify()
        if self._unwanted:
            return replace(last, finish_reason="cancelled")
        return replace(last, tool_calls=[call for call in last.tool_calls if call.id not in done])

    def _whole(self, last: Result) -> Result:
        if cancelled := last.finish_reason == "cancelled":
            self.cancel_requested |= not self._timed_out
            last = replace(last, tool_calls=[])
        if len(self.generations) == 1 and not (
            self._results[0] or (cancelled and self.feed.calls())
        ):
            return last
        parts = [generation.feed.outcome.result() for generation in self.generations]
        counts = {f.name: sum(getattr(p.usage, f.name) for p in parts) for f in fields(Usage)}
        return replace(
            last,
            text="".join(part.text for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=last.logprobs and [entry for part in parts for entry in part.logprobs or ()],
            messages=[entry.message for entry in self.entries()],
            usage=Usage(**counts),
            timings=replace(
                parts[0].timings,
                total=perf_counter() - self._called_at,
                tokens_per_second=last.timings.tokens_per_second,
            ),
        )

    def _checked(self, result: Result, text: str = "") -> Result | OutputError:
        """`text` is the last round's, for a schema."""
        settings, reason = self.settings, result.finish_reason
        if result.tool_calls:
            result = replace(result, tool_calls=tool_calls.checked(result.tool_calls, settings))
        if reason in ("cancelled", "tool_calls") or settings.max_tokens == 0:
            return result
        # A server also says "length" of whole JSON that fails validation.
        if reason == "length" and settings.constrained and not _is_whole_json(settings, text):
            limits = "max_tokens, max_context" if settings.max_context else "max_tokens"
            return OutputError(
                f"The output was cut off after {result.usage.completion_tokens:,} tokens. Raise "
                f"{limits} or n_ctx, or bound the constraint's strings, lists and repeats.",
                result,
            )
        if settings.schema is None:
            return result
        try:
            return replace(result, parsed=settings.schema.parse(text))
        except ValueError as error:
            raise OutputError(
                f"The output does not fit the schema: {tool_calls.describe(error):.400}. Say in "
                "the prompt what is valid, or ask again.",
                result,
            ) from error

    def _end(self, outcome: Result | BaseException) -> None:
        self._engine = self._caller = None
        if not self._ending.acquire(blocking=False):
            return
        self._span.end(outcome, self.feed.id)
        if isinstance(outcome, BaseException):
            self.feed.fail(outcome)
        else:
            self.feed.finish(outcome)


def _is_whole_json(settings: Settings, text: str) -> bool:
    """Whether it is a schema's answer that has ended. A bare number could have gone on."""
    try:
        return settings.schema is not None and type(from_json(text)) not in (int, float)
    except ValueError:
        return False


def _shortened(entry: Entry) -> Entry:
    if entry.message["role"] != "tool" or len(entry.message["content"]) < 2 * len(_TOO_LONG):
        return entry
    return replace(entry, message={**entry.message, "content": _TOO_LONG})
