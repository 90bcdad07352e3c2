"""From a call's options to the settings of its requests, and to the reply that submits them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llamakv.api.reply import Reply
from llamakv.api.tool_loop.loop import ToolLoop
from llamakv.api.tracing import Target
from llamakv.core.config import refuse_engine_options
from llamakv.core.errors import InvalidRequestError
from llamakv.core.feed import Feed
from llamakv.core.options import Settings, check_options, combine
from llamakv.prompt.inputs import PromptInput
from llamakv.prompt.messages import Entry, snapshot
from llamakv.worker.port import Lineage, Port, RequestSpec, Ticket


def settings_for(
    port: Port, options: Mapping[str, Any], owner: Mapping[str, Any] | None = None
) -> Settings:
    """A request's options, over those of its conversation or documents, over the engine's."""
    refuse_engine_options(options)
    return layered(port.facts.defaults, owner, check_options(options))


def layered(
    defaults: Mapping[str, Any], owner: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Settings:
    """Combine checked options: the engine's, any conversation's or set's, and a request's."""
    settings = combine(defaults, owner or {}, options)
    if owner is not None and settings.cache_salt != {**defaults, **owner}.get("cache_salt"):
        raise InvalidRequestError(
            "A conversation or a document set keeps its cache_salt. Pass it when making one."
        )
    return replace(settings, chat_template_kwargs=snapshot(settings.chat_template_kwargs))


def start_reply(
    port: Port,
    settings: Settings,
    prompt: Callable[[list[Entry]], PromptInput],
    *,
    chat: bool,
    operation: str | None = None,
    submit_first: Callable[[RequestSpec, Feed], Ticket] | None = None,
) -> Reply[Any]:
    """Submit one request for each round. `prompt` gets the messages that earlier rounds added."""
    lineage = Lineage()

    def begin(added: list[Entry], own: Settings, feed: Feed) -> Ticket:
        spec = RequestSpec(
            kind="prefill" if own.max_tokens == 0 else "generate",
            prompt=prompt(added),
            settings=own,
            chat=chat,
            lineage=lineage,
        )
        submit = port.submit if added or submit_first is None else submit_first
        return submit(spec, feed)

    named = operation or ("chat" if chat else "text_completion")
    return Reply(ToolLoop(settings, begin, port.check, target_of(port), named))


def target_of(port: Port) -> Target:
    return Target(port.facts.model.name)
