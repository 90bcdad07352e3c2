"""Messages to tokens, through the chat template."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from llamakv.cache.drops import Mark
from llamakv.cache.tree import common_length
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.reply_format import ReplyFormat, reasoning_pairs
from llamakv.output.parser import Section
from llamakv.prompt.markers import ESCAPE
from llamakv.prompt.media.parts import PLACEHOLDER
from llamakv.prompt.prompt import Ending, Memo
from llamakv.prompt.replies import KnownReply, RecentReplies, Remember, chain
from llamakv.prompt.sampled import Rewritten, Sampled, align, respell
from llamakv.prompt.template.capabilities import Capabilities
from llamakv.prompt.template.losses import log_losses
from llamakv.prompt.template.render import ChatTemplate
from llamakv.prompt.template.roles import SYSTEM
from llamakv.prompt.tokenizer import Tokenizer

_STARTS = re.compile(f"{ESCAPE}#([0-9]+);")
_END = f"{ESCAPE}#;"
_SCHEMA_LEAD = "Answer with JSON that fits this JSON Schema:"
_RESERVED = {"messages", "bos_token", "eos_token"}


@dataclass(frozen=True, slots=True)
class Rendered:
    """A prompt's text, escaped, with a mark where some of the messages start."""

    text: str
    roles: list[str]
    sampled: dict[int, Sampled]
    rewritten: dict[int, Rewritten]
    remember: Remember | None
    continued: list[int]
    """The start of the reply, if it goes on from an unfinished one."""
    section: Section
    """Where that leaves the reply."""


class ChatEncoder:
    """A chat template and a tokenizer, which together turn messages into tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        replies: RecentReplies,
        form: ReplyFormat | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._replies = replies
        vocabulary = tokenizer.vocabulary
        constants = {
            name: "" if token is None else vocabulary.piece(token).decode(errors="replace")
            for name, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        }
        ends = [vocabulary.piece(t).decode(errors="replace") for t in vocabulary.end_of_generation]
        self.capabilities = Capabilities(
            template, constants, vocabulary.specials, [*filter(None, ends)], form
        )

    def render(
        self,
        messages: list[dict[str, Any]],
        settings: Settings,
        ending: Ending,
        known: Mapping[int, list[int]] | None = None,
    ) -> Rendered:
        begun = None
        if ending == "unfinished" and messages[-1]["role"] == "assistant":
            *messages, begun = messages
            ending = "reply"
        tools = self._tools(settings)
        escaped = [self._escape(message) for message in messages]
        if ending == "reply" or messages[-1]["role"] == "tool":
            self._show_schema(escaped, settings)
        only_system = ending == "closed" and all(m["role"] in SYSTEM for m in messages)
        if only_system and self.capabilities.needs_user(tools=bool(tools)):
            escaped.append({"role": "user", "content": ""})
            ending = "unfinished"
        if ending == "unfinished":
            escaped[-1]["content"] = escaped[-1]["content"].rstrip() + _END
        variables = {"add_generation_prompt": ending == "reply", **self._variables(settings)}
        text = self.capabilities.render(escaped, tools, variables)
        sampled, rewritten, remember = self._recall(messages, settings, known)
        roles = [message["role"] for message in messages]
        around = {m for n in rewritten for m in (n - 1, n + 1)}
        choices: list[Collection[int]] = [around | sampled.keys()]
        if known is not None or settings.overflow is not None:
            users = {n for n, role in enumerate(roles) if role == "user"}
            choices[:0] = [range(len(messages)), users | sampled.keys()]
        for marked in filter(None, choices):
            shown = [
                _mark(message, n) if n in marked else message for n, message in enumerate(escaped)
            ]
            with contextlib.suppress(InvalidRequestError):
                attempt = self.capabilities.render(shown, tools, variables)
                if _STARTS.sub("", attempt) == text:  # The marks must not sway the template.
                    text = attempt
                    break
        if ending == "unfinished":
            text = text.partition(_END)[0].rstrip(" ")
        openers = tuple(pair[0].strip() for pair in reasoning_pairs(self.capabilities.format))
        section: Section = "reasoning" if text.rstrip().endswith(openers) else "start"
        continued: list[int] = []
        if begun is not None:
            continued, section = self._start_of(
                begun, (known or {}).get(len(messages), []), section
            )
            remember = _going_on(remember, begun, continued)
        return Rendered(text, roles, sampled, rewritten, remember, continued, section)

    def log_losses(self, messages: list[dict[str, Any]], settings: Settings) -> None:
        """Log any text or argument that the template leaves out even after it has been adapted."""
        tools = self._tools(settings)[:1]  # The others would only cost time.
        variables = {"add_generation_prompt": True, **self._variables(settings)}
        log_losses(
            [self._escape(message) for message in messages],
            lambda tagged: self.capabilities.render(tagged, tools, variables),
            self._template.source,
        )

    def encode(
        self, rendered: Rendered, memo: Memo, media: Mapping[str, list[int]]
    ) -> tuple[list[int], list[Mark]]:
        """`memo` is left with this prompt's pieces, so that the next need not tokenize them.

        `media` has the tokens that each placeholder in the text stands for.
        """
        before = memo.copy()
        memo.clear()

        def tokenize(text: str, *, first: bool) -> list[int]:
            if media and len(pieces := PLACEHOLDER.split(text)) > 1:
                mixed = tokenize(pieces[0], first=first)[:]
                for placeholder, after in zip(pieces[1::2], pieces[2::2], strict=True):
                    mixed += media[placeholder] + tokenize(after, first=False)
                return mixed
            if (found := before.get((text, first))) is None:
                found = self._tokenizer.encode_marked(text, escaped=True, first=first)
            memo[text, first] = found
            return found

        text, *rest = _STARTS.split(rendered.text)
        tokens: list[int] = []
        starts: dict[int, int] = {}
        for n, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
            reply = rendered.sampled.get(n)
            if reply is not None and reply.escaped and following.startswith(reply.escaped):
                # Some templates write the space that the model itself starts a reply with.
                lead = text.removesuffix(" ") if reply.leading.startswith(" ") else text
                tokens += tokenize(lead, first=not tokens)
                starts.setdefault(n, len(tokens))
                tokens += reply.ids
                text = following[len(reply.escaped) :]
            else:
                cut = self._safe_cut(text)
                tokens += tokenize(text[:cut], first=not tokens)
                starts.setdefault(n, len(tokens))
                text = text[cut:] + following
        tokens += tokenize(text, first=not tokens)
        for n, rewritten in rendered.rewritten.items():
            self._respell(tokens, starts, n, rewritten)
        tokens += rendered.continued
        whole = self._tokenizer.with_one_bos(tokens)
        shift = len(whole) - len(tokens)
        places = {n: max(0, start + shift) for n, start in starts.items()}
        if rendered.roles[0] != "user" and (system := places.pop(0, None)) is not None:
            # Mistral's templates put the system text before the last user's, whose turn it joins.
            later = [n for n, start in places.items() if start > system]
            if later and len(later) < len(places):
                places[min(later)] = system
        return whole, [(role, places.get(n, -1)) for n, role in enumerate(rendered.roles)]

    def partings(
        self,
        messages: list[dict[str, Any]],
        settings: Settings,
        ending: Ending,
        known: Mapping[int, list[int]] | None,
        tokens: list[int],
        memo: Memo,
        media: Mapping[str, list[int]],
    ) -> tuple[int, ...]:
        """Where other prompts will leave this one: after the system text, and before the reply."""
        others = [messages] if ending == "reply" else []
        if first := next((n for n, m in enumerate(messages) if m["role"] == "user"), None):
            other_text = "b" if messages[first]["content"].lstrip().startswith("a") else "a"
            others.append([*messages[:first], {"role": "user", "content": other_text}])
        stops = []
        for other in others if settings.cache else ():
            with contextlib.suppress(InvalidRequestError):  # A template may refuse the probe.
                rendered = self.render(other, settings, "closed", known)
                probe, _ = self.encode(rendered, memo.copy(), media)
                stops.append(min(common_length(tokens, probe), len(tokens) - 1))
        return tuple(stops)

    def _recall(
        self,
        messages: list[dict[str, Any]],
        settings: Settings,
        known: Mapping[int, list[int]] | None,
    ) -> tuple[dict[int, Sampled], dict[int, Rewritten], Remember | None]:
        """The ids that earlier replies were sampled in, and where to leave those of the next."""
        histories = list(accumulate(messages, chain, initial=b""))[1:]
        known = known or {}
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        sampled = {}
        rewritten = {}
        previous: KnownReply | None = None
        salt = settings.cache_salt
        unknown = [histories[n] for n in replies if settings.cache and not known.get(n)]
        recalled = self._replies.recall(salt, unknown)
        for n in replies:
            message = messages[n]
            if not (ids := known.get(n) or recalled.get(histories[n])):
                continue
            if self.capabilities.format.text_openers or message.keys() & {
                "tool_calls",
                "reasoning_content",
            }:
                rewritten[n] = Rewritten(message, ids, self.capabilities.format, settings.tools)
            elif message["content"]:
                sampled[n] = align(self._tokenizer, ids, message["content"])
            # The ids beyond these may spell text that has been cut or edited out.
            matching = sampled[n].ids if n in sampled else []
            previous = KnownReply(histories[n], previous.history if previous else None, matching)
        if not (settings.cache and histories):
            return sampled, rewritten, None
        return sampled, rewritten, self._replies.expect(salt, histories[-1], previous)

    def _respell(self, tokens: list[int], starts: dict[int, int], n: int, reply: Rewritten) -> None:
        """Put message `n` into the ids that it was sampled in. It lies between its neighbours."""
        start = next((starts[m] for m in range(n - 1, -1, -1) if m in starts), 0)
        later = [m for m, at in starts.items() if m > n and at > start]
        end = min((starts[m] for m in later), default=len(tokens))
        before = len(tokens)
        tokens[start:end] = respell(self._tokenizer, tokens[start:end], reply)
        starts |= {m: starts[m] + len(tokens) - before for m in later}

    def _start_of(
        self, message: dict[str, Any], ids: list[int], section: Section
    ) -> tuple[list[int], Section]:
        """An unfinished reply's tokens, and the section that they end in."""
        if message.get("tool_calls"):
            raise InvalidRequestError("A reply with tool calls is over. Send the calls' results.")
        form, escape = self.capabilities.format, self._tokenizer.markers.escape
        content = message["content"]
        thought = message.get("reasoning_content", "")
        lead = ""
        if form.reasoning and (thought or (content and section == "reasoning")):
            lead = form.reasoning[0] * (section != "reasoning") + escape(thought)
            lead = lead + form.reasoning[1] * bool(content)
            section = "reasoning"
        if content:
            lead = lead + "".join(form.text_openers[:1])
            section = "text"
        sampled = align(self._tokenizer, [] if lead else ids, content, exact=True)
        rest = lead + escape(content, control_only=True)[len(sampled.escaped) :]
        tokens = sampled.ids + self._tokenizer.encode_marked(rest, escaped=True, first=False)
        if lead and ids:
            tokens = respell(self._tokenizer, tokens, Rewritten(message, ids, form, ()))
        return tokens, section

    def _safe_cut(self, text: str) -> int:
        """A place near the end at which the text can be cut without changing its tokens."""
        markers = self._tokenizer.markers
        body = text.rstrip()
        for found in markers.pattern.finditer(body, max(0, len(body) - 256)):
            if found.end() == len(body):  # A marker changes how the text beside it is read.
                before = text[: found.start()]
                return len(before.rstrip() if markers.tokens[found[0]].strips_left else before)
        return len(text.rstrip(" "))

    def _tools(self, settings: Settings) -> list[Any]:
        if settings.tools:
            self.capabilities.check_tools()
        # A deferred tool is described in a later message, so the prefix holds when one is added.
        shown = (t for t in settings.tools if not t.description["function"].get("defer_loading"))
        listed = [self.capabilities.listed(tool) for tool in shown]
        escaped: list[Any] = self._tokenizer.markers.escape(listed)
        return escaped

    def _show_schema(self, messages: list[dict[str, Any]], settings: Settings) -> None:
        """At the end, so that a schema for one turn leaves the turns before it cached."""
        if settings.show_schema and settings.schema is not None:
            schema = json.dumps(settings.schema.json, ensure_ascii=False)
            note = self._tokenizer.markers.escape(f"{_SCHEMA_LEAD}\n{schema}")
            asked = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
            asked["content"] = f"{asked['content']}\n\n{note}"

    def _escape(self, message: dict[str, Any]) -> dict[str, Any]:
        markers = self._tokenizer.markers
        escaped: dict[str, Any] = markers.escape(message)
        if message["role"] == "assistant":
            escaped["content"] = markers.escape(message["content"], control_only=True)
        elif message["role"] == "developer" and "developer" not in self._template.source:
            escaped["role"] = "system"
        return escaped

    def _variables(self, settings: Settings) -> dict[str, Any]:
        if reserved := sorted(_RESERVED & settings.chat_template_kwargs.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {reserved[0]!r}. Remove it."
            )
        variables: dict[str, Any] = {}
        if settings.now is not None:
            variables["strftime_now"] = settings.now.strftime
        if settings.thinking is not None:  # Qwen's name for the switch, and DeepSeek's.
            variables.update(enable_thinking=settings.thinking, thinking=settings.thinking)
        given = self._tokenizer.markers.escape(dict(settings.chat_template_kwargs))
        if isinstance(effort := given.get("reasoning_effort"), str):
            own = {name: value for name, value in given.items() if name != "reasoning_effort"}
            given |= self.capabilities.effort(effort) | own
        return {**variables, **given}


def _mark(message: dict[str, Any], n: int) -> dict[str, Any]:
    """The mark follows any leading whitespace, which a template may trim."""
    content = message["content"]
    if not (body := content.lstrip()):
        return message
    return {**message, "content": f"{content[: -len(body)]}{ESCAPE}#{n};{body}"}


def _going_on(
    remember: Remember | None, begun: dict[str, Any], start: list[int]
) -> Remember | None:
    """For the rest of a reply, which will come back as history together with its `start`."""
    if remember is None:
        return None
    return lambda rest, ids, wanted: remember(
        {**rest, "content": begun["content"] + rest["content"]}, start + ids, wanted
    )
