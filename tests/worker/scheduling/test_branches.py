"""Choices and scores on a fake memory, with real grammars. Logits depend on every earlier token."""

import functools
import random

import numpy as np
import pytest

from llamakv import WorkerError
from llamakv.core.feed import Feed
from llamakv.core.options import check_options, combine
from llamakv.output.compiler import PLAIN, Compiler
from llamakv.output.processor import OutputProcessor
from llamakv.output.sampler import log_softmax
from llamakv.output.scoring import ScoreProcessor
from llamakv.prompt.prompt import Prompt
from llamakv.worker.drafting.drafter import Drafter
from llamakv.worker.drafting.speculation import Speculation
from tests.fakes import Rig, new_request
from tests.output.templates import TagVocabulary

VOCABULARY = TagVocabulary(())
COMPILER = Compiler(VOCABULARY, PLAIN, lambda text: list(text.encode()))
FIRST = {"logit_bias": {ord("r"): 60}}
"""Leaves no doubt about a colour."""


def fields(**properties):
    closed = {"type": "object", "additionalProperties": False}
    return {"properties": properties, "required": list(properties), **closed}


COLOUR = {"enum": ["red", "green", "grey", "b"]}
COLOURS = {"schema": fields(a=COLOUR, b=COLOUR, c=COLOUR)}
STREAM = {"max_tokens": 30, "ignore_eos": True}
REPLIES = [
    COLOURS,
    COLOURS | {"max_tokens": 14},
    COLOURS | {"logprobs": True},
    {"schema": fields(a={"enum": [1, 10, 107, 23]}, b={"type": "boolean"}, c={"enum": ["", "xy"]})},
    {"schema": fields(a={"enum": ["a" * 20, "b" * 12]}, b={"enum": ["x", "xyz", None]})},
    {"choices": ["yes", "no", "not sure"]},
    STREAM,
]


class Guesser(Drafter):
    """It is always sure of one token, and nearly always wrong."""

    def chances(self, request, most):
        return [1.0][:most]

    def draft(self, request, count):
        return [ord('"')]


def logits_after(tokens):
    noise = np.random.default_rng(abs(hash(tuple(tokens))))
    return noise.standard_normal(VOCABULARY.size, np.float32) * 4


def new_rig(*arguments, **options):
    rig = Rig(*arguments, **options)
    rig.context.logits_after = logits_after
    return rig


def settings_for(options):
    return combine({"temperature": 0}, check_options(options))


def output_for(settings, feed, prompt, context):
    return OutputProcessor(
        settings,
        VOCABULARY,
        feed,
        room=context - len(prompt),
        context=context,
        strip=False,
        grammars=COMPILER.grammars(PLAIN, settings) if settings.constrained else None,
    )


def add(rig, prompt, continuations=(), adapters=(), **options):
    request, context = new_request("generate", settings_for(options)), rig.pool.capacity
    if continuations:
        output = ScoreProcessor(request.settings, VOCABULARY, request.feed, continuations, ())
    else:
        output = output_for(request.settings, request.feed, prompt, context)
    checkpoints = None if rig.context.can_roll_back else ()
    whole = Prompt(list(prompt), checkpoints=checkpoints, continuations=continuations)
    request.prepare(whole, output, context, adapters)
    rig.scheduler.add(request)
    return request


def token_by_token(request):
    """Its reply with no guess and no opening, from rows that are each computed when wanted."""
    tokens, outcome = list(request.prompt.tokens), None
    output = output_for(request.settings, Feed(), tokens, request.context)
    while outcome is None:
        if (lookahead := output.lookahead) is None:
            outcome = output.step(logits_after(tokens), tokens)
        elif (branch := next(lookahead.wanted(), None)) is None:
            outcome = output.resume(tokens)
        else:
            for n, node in enumerate(branch.nodes[1:-1], 1):
                lookahead.read(node, logits_after(tokens + branch.tokens[:n]))
    return output


def assert_right(request):
    prompt, ours = request.prompt.tokens, request.output
    if continuations := request.prompt.continuations:
        for tokens, score in zip(continuations, ours.parsed, strict=True):
            rows = (log_softmax(logits_after(prompt + tokens[:n])) for n in range(len(tokens)))
            expected = sum(row[token] for row, token in zip(rows, tokens, strict=True))
            assert score.logprob == pytest.approx(expected, rel=1e-4)
        return
    expected = token_by_token(request)
    assert (ours.token_ids, ours.logprobs) == (expected.token_ids, expected.logprobs)


@pytest.mark.parametrize("can_roll_back", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_changes_no_reply_and_keeps_the_tree_true(seed, can_roll_back):
    rng = random.Random(seed)
    cells, sequences = rng.choice([64, 120, 1000]), rng.choice([1, 3, 8, 30])
    parallel, n_batch = rng.randint(1, min(sequences, 6)), rng.choice([8, 32, 128])
    rig = new_rig(cells, sequences, parallel, n_batch, can_roll_back, rows=rng.choice([8, 48]))
    speculation = rig.stepper._speculation = Speculation(rig.pool, 8)
    speculation.drafters.append(Guesser())
    speculation._best_size = lambda requests, _: max(0, 8 - requests - speculation._extra_tokens)
    some = functools.partial(rng.choices, range(4))
    requests = []
    for _ in range(200):
        action = rng.random()
        if action < 0.15:
            options = {
                "cache_salt": rng.choice([None, None, "a"]),
                "cache": rng.random() < 0.9,
                "priority": rng.choice([0, 0, 0, 1, -1]),
            }
            if action < 0.02:
                options["continuations"] = [some(k=rng.randint(1, 40)) for _ in range(3)]
            else:
                options |= rng.choice(REPLIES) | {"temperature": rng.choice([0, 1]), "seed": seed}
            requests.append(add(rig, some(k=rng.randint(1, 12)), **options))
        elif action < 0.17 and requests:
            rng.choice(requests[-5:]).cancel()
        elif action < 0.2 and can_roll_back:
            rig.context.outcome = "interrupted"
        elif action < 0.21 and not rig.stepper._failures:
            rig.context.outcome = RuntimeError("injected")
        else:
            rig.step()
    rig.drain()

    assert all(s.tree.keeps and not s.in_use for s in rig.pool.sequences.values())
    for request in requests:
        if isinstance(error := request.feed.outcome.exception(timeout=0), WorkerError):
            assert "injected" in str(error)
        elif not request.cancelled:
            assert_right(request)


@pytest.mark.parametrize("can_roll_back", [True, False])
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_winner_is_computed_once_though_it_was_not_the_favourite(logprobs, can_roll_back):
    """The first token speaks for QJ, and the second for ZA."""
    rig, decoded = new_rig(can_roll_back=can_roll_back), []
    logits = np.zeros(VOCABULARY.size, np.float32)
    logits[list(b"QA")] = 2, 4
    rig.context.logits_after = lambda tokens: logits
    decode = rig.context.decode
    rig.context.decode = lambda runs: (decoded.extend(r.tokens for r in runs), decode(runs))[1]
    value = {"enum": ["QJ", "ZA"]}
    request = add(rig, [1, 2], schema=fields(a=value, b=value), logprobs=logprobs)
    rig.drain()
    assert bytes(request.output.token_ids) == b'{"a": "ZA", "b": "ZA"}'
    assert sum(tokens.count(ord("Z")) for tokens in decoded) == 2


def test_a_choice_that_a_wrong_draft_has_rewound_drafts_no_more_until_it_is_made():
    rig = new_rig(can_roll_back=False)
    speculation = rig.stepper._speculation = Speculation(rig.pool, 8, [Guesser()])
    speculation._best_size = lambda _, offers: len(offers)
    value = {"enum": ["red", "green", None]}
    request = add(rig, [1], schema=fields(a=value), logit_bias={ord('"'): 60})
    rig.drain()
    assert rig.stepper.work.drafted_tokens
    assert len(rig.context.steps) < 8
    assert_right(request)


def test_choices_beside_a_stream_take_no_steps_of_their_own():
    rig = new_rig(sequences=30, n_batch=256)
    rig.scheduler.budget.seconds_per_token = 1e-4
    stream, typed = add(rig, [1], **STREAM), [add(rig, [2, n], **COLOURS) for n in range(3)]
    rig.drain()
    assert [stream in step for step in rig.context.steps] == [True] * 30
    for request in typed:
        assert_right(request)


@pytest.mark.parametrize(("adapters", "sequences"), [(("other",), 8), ((), 2)])
def test_branches_that_cannot_join_a_stream_do_not_wait_for_its_end(adapters, sequences):
    rig = new_rig(sequences=sequences, parallel=2)
    stream, typed = add(rig, [1], **STREAM), add(rig, [2], adapters=adapters, **COLOURS)
    while typed.outcome is None:
        rig.step()
    assert stream.outcome is None
    assert_right(typed)


@pytest.mark.parametrize(
    ("choosing", "reading", "short"), [(0, 0, True), (-1, -1, True), (-1, 0, False)]
)
def test_a_long_prompt_takes_short_steps_for_a_choice_that_may_join_them(choosing, reading, short):
    rig = new_rig(n_batch=512)
    rig.scheduler.budget.seconds_per_token = 1e-3
    typed = add(rig, [1], priority=choosing, **COLOURS, **FIRST)
    rig.step()
    assert typed.chooses
    long = add(rig, [2] * 3000, max_tokens=1, priority=reading)
    rig.step()
    budget = rig.scheduler.budget
    assert rig.context.steps[2][long] == (budget.shared() if short else budget.lone())


@pytest.mark.parametrize(("salt", "shares"), [(None, True), ("guest", False)])
def test_branches_do_not_hold_up_another_users_first_token(salt, shares):
    rig = new_rig()
    add(rig, [1], **STREAM)
    scorer = add(rig, [2], [[3] * 200])
    rig.step()
    newcomer = add(rig, [0, 0], max_tokens=1, cache_salt=salt)
    rig.drain()
    assert [scorer in step for step in rig.context.steps if newcomer in step] == [shares]


@pytest.mark.parametrize(
    ("options", "n_batch", "first"),
    [
        ({}, 64, len('ab{"a": "')),
        ({}, 8, 2),
        ({"logprobs": True}, 64, 2),
        ({"max_tokens": 7}, 64, 2),
    ],
)
def test_a_forced_opening_shares_the_prompts_step_if_logits_follow_it(options, n_batch, first):
    rig = new_rig(n_batch=n_batch)
    request = add(rig, b"ab", **COLOURS, **options)
    rig.drain()
    assert rig.context.steps[0] == {request: first}
    assert (request.account.paid, request.account.cached) == (2, 0)
    assert_right(request)


def test_an_end_token_that_a_grammar_forces_ends_the_reply():
    rig = new_rig()
    request = add(rig, [1], grammar='start: "a" <|im_end|> /[a-z]{3}/')
    rig.drain()
    assert request.output.token_ids == [ord("a"), VOCABULARY.pieces.index(b"<|im_end|>")]
