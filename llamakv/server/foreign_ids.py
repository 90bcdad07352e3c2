"""Tell this model's token ids from OpenAI's, which would give a vector that means nothing."""

import functools
import logging
import math

from llamakv.api.engine import Engine, port_of
from llamakv.protocol.embeddings import EmbeddingRequest

_logger = logging.getLogger("llamakv")

_JUDGED_TOKENS = 32
# A guess has a logprob of -10.8 in SmolLM2's vocabulary. Over eight words of its own, each token
# had about -5, and over eight of OpenAI's less than -11.
_BELOW_A_GUESS = 0.25


async def refuse_foreign_ids(request: EmbeddingRequest, engine: Engine) -> None:
    """A model's own ids are known by the tokens that it wants around them.

    If it wants none, they are how it would write their text, and no less likely than a guess. A
    few foreign ids can pass both by chance. One bare list is taken on trust: LangChain sends none.
    """
    framing = port_of(engine).facts.framing
    before, after = list(framing.before), list(framing.after)
    unclaimed = request.unclaimed_ids()
    if before or after:
        for number, ids in unclaimed.items():
            if ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
                raise request.foreign_ids(number)
        return
    if not unclaimed:
        return
    if request.several:
        number, ids = max(unclaimed.items(), key=lambda item: len(item[1]))
        if not await _is_usual_spelling(ids, engine) or await _is_gibberish(ids, engine):
            raise request.foreign_ids(number)
    _warn_once(engine.model.name)


async def _is_gibberish(ids: list[int], engine: Engine) -> bool:
    if len(ids) < 2 or not port_of(engine).facts.generates:
        return False
    (score,) = await engine.score(ids[:1], [ids[1:_JUDGED_TOKENS]], cache=False)
    guess = -math.log(engine.model.vocabulary_size)
    return score.logprob / len(score.token_ids) < guess - _BELOW_A_GUESS


async def _is_usual_spelling(ids: list[int], engine: Engine) -> bool:
    if not all(0 <= token < engine.model.vocabulary_size for token in ids):
        return False
    return await engine.tokenize(await engine.detokenize(ids), add_bos=False) == ids


@functools.cache
def _warn_once(model: str) -> None:
    _logger.warning(
        "Embedding token ids as those of %s. If they are OpenAI's, the vectors mean nothing: send "
        'text. If they are its own, add "own_token_ids": true.',
        model,
    )
