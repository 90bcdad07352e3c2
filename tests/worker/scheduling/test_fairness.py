"""No user, and no request that must wait, holds up the rest."""

import random

import pytest

from llamakv.core.salts import key_salt, salt_under
from tests.fakes import SIZE, Rig, reply_to, result_of

ANN, BOB = key_salt("ann"), key_salt("bob")
FLOODS = {
    "one salt": (lambda n: "a", "b"),
    "a key with many salts": (lambda n: salt_under(ANN, str(n)), BOB),
    "a salt under the same key": (lambda n: salt_under(ANN, "a"), salt_under(ANN, "b")),
}
floods = pytest.mark.parametrize(("flooder", "other"), FLOODS.values(), ids=FLOODS)


def text(seed, length):
    return random.Random(seed).choices(range(SIZE), k=length)


def steps_until(rig, condition, meanwhile=lambda step: None):
    for step in range(2000):
        if condition():
            return step
        meanwhile(step)
        rig.step()
    raise AssertionError("It never happened.")


def crowded_out():
    """A long reply, and a prompt that fits only once that has ended."""
    rig = Rig(cells=400)
    reply = rig.add(text(0, 50), 100)
    rig.step()
    return rig, reply, rig.add(text(1, 380))


def test_what_fits_goes_ahead_of_a_prompt_that_waits_for_room():
    rig, _, large = crowded_out()
    rig.step()
    hi = rig.add([1, 2])
    assert steps_until(rig, lambda: hi.sampled) == 1
    assert large.started_at is None


def test_the_large_prompt_starts_no_later_for_those_that_went_ahead():
    rig, _, large = crowded_out()
    alone = steps_until(rig, lambda: large.started_at)
    rig, _, large = crowded_out()
    small = []

    def arrive(step):
        if step % 10 == 0:
            small.append(rig.add(text(step + 2, 5), 35))

    assert steps_until(rig, lambda: large.started_at, arrive) == alone
    assert sum(bool(request.sampled) for request in small) > 5
    rig.drain()
    assert all(result_of(r).token_ids == reply_to(r.tokens[:5], 35) for r in small)


@floods
@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.parametrize(("length", "tokens"), [(8, 200), (300, 1)], ids=["replies", "prompts"])
def test_a_first_token_takes_one_step_beside_a_flood(flooder, other, parallel, length, tokens):
    rig = Rig(parallel=parallel)
    for n in range(20):
        rig.add(text(n, length), tokens, cache_salt=flooder(n))
    for _ in range(9):
        rig.step()
    light = rig.add(text(99, 8), cache_salt=other)
    assert steps_until(rig, lambda: light.sampled) == 1
    assert rig.context.steps[-1] == {light: 8}


def test_a_stream_of_guests_takes_no_two_steps_in_a_row_from_a_flood():
    rig = Rig(parallel=8, sequences=16)
    flood = [rig.add(text(n, 4), 100, cache_salt="a") for n in range(6)]
    rig.step()
    for n in range(20):
        rig.add(text(50 + n, 4), cache_salt=str(n))
        rig.step()
    assert len(flood[0].sampled) == 11


def test_a_floods_steps_are_short_once_there_is_a_guest_whose_own_are_not():
    rig = Rig()
    flood = [rig.add(text(n, 500), cache_salt="a") for n in range(6)]
    for _ in range(4):
        rig.step()
    guest = rig.add(text(9, 100), cache_salt="b")
    steps_until(rig, lambda: guest.sampled)
    rig.step()
    sizes = [(guest in step, sum(step.values())) for step in rig.context.steps]
    assert sizes == [(False, 64)] * 4 + [(True, 64), (True, 36), (False, 16)]
    assert not any(request.sampled for request in flood)


@floods
def test_two_users_with_a_backlog_get_the_same_places(flooder, other):
    rig = Rig()
    for n in range(30):
        rig.add(text(n, 4), 20, cache_salt=flooder(n))
    rig.step()
    late = [rig.add(text(50 + n, 4), 20, cache_salt=other) for n in range(6)]
    for _ in range(50):
        rig.step()
        assert sum(request in late for request in rig.context.steps[-1]) == 2


@floods
def test_a_long_prompt_gets_half_the_steps_beside_many_short_ones(flooder, other):
    rig = Rig()
    for n in range(100):
        rig.add(text(n, 30), cache_salt=flooder(n))
    long = rig.add(text(100, 800), cache_salt=other)
    steps_until(rig, lambda: long.sampled)
    assert 1400 < rig.stepper.work.decoded_tokens < 1800


def test_a_heavy_user_is_not_starved_by_one_who_always_has_a_request():
    rig = Rig(parallel=1)
    heavy = [rig.add(text(n, 4), 10, cache_salt="a") for n in range(6)]
    light = [rig.add([0], 10, cache_salt="b")]

    def again(_):
        if light[-1].outcome:
            light.append(rig.add([0], 10, cache_salt="b"))

    assert steps_until(rig, lambda: all(r.outcome for r in heavy), again) < 4 * 60


def test_a_user_who_fills_the_pool_gives_way_once_and_loses_only_the_cells_that_are_needed():
    rig = Rig(cells=400)
    large = rig.add(text(0, 370), 25, cache_salt="a")
    steps_until(rig, lambda: large.sampled)
    first = rig.add(text(1, 40), cache_salt="b")
    assert steps_until(rig, lambda: first.sampled) == 1
    rig.step()
    second = rig.add(text(2, 40), cache_salt="b")
    steps_until(rig, lambda: second.sampled)
    assert result_of(large).token_ids == reply_to(text(0, 370), 25)
    assert rig.stepper.work.decoded_tokens < 370 + 25 + 80 + 16


def test_users_with_one_request_each_never_preempt_each_other():
    rig = Rig(parallel=2)
    requests = []
    for n in range(6):
        requests.append(rig.add(text(n, 4), 10, cache_salt=str(n)))
        rig.step()
    rig.drain()
    for request in requests:
        own = [n for n, step in enumerate(rig.context.steps) if request in step]
        assert own == list(range(own[0], own[0] + 10))
