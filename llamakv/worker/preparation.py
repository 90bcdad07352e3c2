"""Give a request all that the worker needs: adapters, prompt, grammars and sampler."""

import functools

from cachetools import LRUCache

from llamakv.core.errors import InvalidRequestError
from llamakv.output.choice import UsualScores
from llamakv.output.compiler import PLAIN
from llamakv.output.processor import OutputProcessor
from llamakv.output.scoring import ScoreProcessor
from llamakv.worker.request.state import Request
from llamakv.worker.session import Session

_VALUES_WITH_SCORES = 1024


def compiles(request: Request) -> bool:
    """Whether it needs a grammar, which can take seconds to compile."""
    return request.samples and bool(request.settings.constrained or request.settings.tools)


def prepare(session: Session, request: Request) -> None:
    settings, loaded = request.settings, session.loaded
    adapters, adapter_digest = session.adapters.choose(settings.adapter)
    form = session.prompts.reply_format if request.spec.chat else PLAIN
    limited = form.reasoning and (
        settings.thinking is False or settings.thinking_budget is not None
    )
    grammars = (
        session.compiler.grammars(form, settings)
        if compiles(request) or (limited and request.samples)
        else None
    )
    prompt = request.spec.prompt.build(session.prompts, settings)
    context = session.prompts.context(settings)
    if prompt.continuations:
        scorer = ScoreProcessor(
            settings, loaded.model.vocabulary, request.feed, prompt.continuations, prompt.labels
        )
        request.prepare(prompt, scorer, context, adapters, adapter_digest)
        return
    room = context - len(prompt.tokens)
    if settings.overflow is not None and not prompt.spans:
        room = settings.max_tokens or loaded.limit
    if prompt.section == "text" and settings.constrained and request.samples:
        raise InvalidRequestError("A constraint cannot begin in mid-reply. Ask anew.")
    output = OutputProcessor(
        settings,
        loaded.model.vocabulary,
        request.feed,
        room=room,
        context=context,
        strip=request.spec.chat,
        started=bool(prompt.continued),
        form=form,
        markers=session.compiler.markers,
        section=prompt.section,
        grammars=grammars,
        usual=_usual_scores(session, request) if grammars and grammars.values else None,
    )
    request.prepare(prompt, output, context, adapters, adapter_digest)


def _usual_scores(session: Session, request: Request) -> UsualScores:
    def may_keep() -> bool:
        return request.settings.cache and not request.spec.lineage.is_reset

    new = functools.partial(LRUCache[bytes, float], _VALUES_WITH_SCORES)
    return session.usual_scores.get(request.salt, (), new, may_keep)
