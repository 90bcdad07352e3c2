import random

import pytest

from llamakv import WorkerError
from llamakv.cache.pool import Pin
from llamakv.core.feed import MAX_LAG
from llamakv.core.options import Settings
from llamakv.worker.commands import Reset
from llamakv.worker.drafting.speculation import Speculation
from llamakv.worker.request import report
from tests.fakes import SIZE, Rig, new_request, reply_to, result_of


@pytest.mark.parametrize("can_roll_back", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_cancels_and_evictions_keep_the_tree_true(seed, can_roll_back):
    rng = random.Random(seed)
    cells, sequences = rng.choice([24, 60, 200]), rng.choice([1, 3, 8])
    parallel, ram = rng.randint(1, sequences), rng.choice([0, 5000, 1 << 20])
    rig = Rig(cells, sequences, parallel, rng.choice([8, 32]), can_roll_back, ram)
    rig.pool.pins.add(pin := Pin(None))
    speculation = rig.stepper._speculation = Speculation(rig.pool, 8)
    speculation._best_size = lambda requests, _: rng.randint(0, 8 - requests)
    requests, resets = [], []
    for _ in range(250):
        action = rng.random()
        if action < 0.25:
            earlier = rng.choice(requests).tokens if requests else []
            new = rng.choices(range(SIZE), k=rng.randint(1, 20))
            prompt = (earlier[: rng.choice([rng.randint(0, 40), 999])] + new)[: cells - 1]
            options = {
                "cache_salt": rng.choice([None, None, "a", "b"]),
                "cache": rng.random() < 0.9,
                "priority": rng.choice([0, 0, 0, 1, -1]),
            }
            requests.append(rig.add(prompt, rng.choice([0, 1, 5, 30]), **options))
        elif action < 0.3 and requests:
            rng.choice(requests[-5:]).cancel()
        elif action < 0.32:
            resets.append(Reset(rng.choice([..., None, "a"])))
            rig.scheduler.waiting.append(resets[-1])
        elif action < 0.35 and can_roll_back:
            rig.context.outcome = "interrupted"
        elif action < 0.36 and not rig.stepper._failures:
            rig.context.outcome = RuntimeError("injected")
        elif action < 0.38 and requests:
            pin.place = b"", rng.choice(requests).tokens[: rng.choice([10, 999])]
        else:
            rig.step()
    rig.drain()

    assert all(reset.done.done() for reset in resets)
    assert all(s.tree.keeps and not s.in_use for s in rig.pool.sequences.values())
    for request in requests:
        if isinstance(request.feed.outcome.exception(timeout=0), WorkerError):
            continue
        result, prompt = result_of(request), request.tokens[: request.prompt_length]
        wanted = min(request.settings.max_tokens, cells - len(prompt))
        count = len(result.token_ids) if result.finish_reason == "cancelled" else wanted
        assert result.token_ids == reply_to(prompt, count)
        assert 0 <= result.usage.cached_tokens <= len(prompt)


def test_callers_who_arrive_together_compute_their_common_prefix_once():
    rig = Rig(cells=512, parallel=8)
    requests = [rig.add([3] * 300 + [n % 3, n // 3, 0]) for n in range(8)]
    rig.drain()
    distinct = {tuple(r.tokens[:end]) for r in requests for end in range(1, 304)}
    assert rig.stepper.work.decoded_tokens == len(distinct)
    assert sum(303 - result_of(r).usage.cached_tokens for r in requests) == len(distinct)


def test_a_cancelled_leader_strands_no_one_and_loses_nothing():
    rig = Rig()
    leader, follower = rig.add([3] * 200 + [0]), rig.add([3] * 200 + [1, 1])
    rig.step()
    assert rig.context.steps == [{leader: 64}]
    leader.cancel()
    rig.drain()
    assert result_of(follower).usage.cached_tokens == 64
    assert rig.stepper.work.decoded_tokens == 202


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    rig = Rig(n_batch=512)
    stream = rig.add([0], 100)
    rig.step()
    prompt = rig.add([1] * 1000)
    while not prompt.feed.outcome.done():
        rig.step()
    steps = rig.context.steps[1:]
    assert all(step[stream] == 1 and step[prompt] <= 16 for step in steps)


def test_a_lone_prompt_takes_larger_steps_the_faster_the_machine_is():
    rig = Rig(n_batch=512)
    rig.scheduler.budget.seconds_per_token = 1e-5
    rig.run([1] * 1000)
    assert [sum(step.values()) for step in rig.context.steps] == [512, 488]


def test_the_shortest_prompt_goes_first_but_a_long_one_is_not_starved():
    rig = Rig()
    long = rig.add([3] * 200)
    for n in range(100):
        rig.add([0] * 40, cache_salt=str(n))
        rig.step()
    assert long not in rig.context.steps[0]
    assert long.feed.outcome.done()


def test_higher_priority_starts_first_and_equal_priority_in_order():
    rig = Rig(parallel=1)
    first, second, urgent = rig.add([0]), rig.add([1]), rig.add([2], priority=5)
    rig.drain()
    assert [next(iter(step)) for step in rig.context.steps] == [urgent, first, second]


def test_requests_that_overfill_the_pool_together_take_turns():
    rig = Rig(cells=100)
    requests = [rig.add([n] * 20, 60) for n in range(3)]
    states = set()
    while rig.step():
        states |= {(n, report.progress(r).state) for n, r in enumerate(requests) if r.tree}
    assert (2, "parked") in states
    assert (0, "parked") not in states
    assert [result_of(r).token_ids for r in requests] == [reply_to([n] * 20, 60) for n in range(3)]


def test_a_request_that_alone_fills_the_pool_ends_with_length():
    result = Rig(cells=50).run([0] * 20, None)
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 50)


def test_a_stalled_reader_gives_its_place_up_and_resumes_from_the_cache():
    rig = Rig(parallel=1)
    stalled = rig.add([0], 400)
    stalled.feed.cursors["reader"] = 0
    assert rig.run([1], 3).finish_reason == "length"
    assert len(stalled.sampled) == MAX_LAG + 1
    stalled.feed.cursors.clear()
    rig.scheduler.resume(stalled)
    rig.drain()
    assert rig.stepper.work.decoded_tokens == 403


def test_a_reset_takes_effect_in_queue_order():
    rig = Rig(parallel=1)
    rig.run([0] * 20)
    rig.add([1], 5)
    before = rig.add([0] * 20)
    rig.scheduler.waiting.append(reset := Reset(...))
    after = rig.add([0] * 20, priority=9)
    rig.step()
    assert not reset.done.done()
    rig.drain()
    assert [result_of(r).usage.cached_tokens for r in (before, after)] == [19, 0]
    assert rig.pool.used_cells == 20


def test_one_tenants_reset_neither_waits_for_another_nor_holds_it_back():
    rig = Rig(parallel=1)
    rig.add([0], 5, cache_salt="other")
    backlog = rig.add([1], cache_salt="backlog")
    rig.scheduler.waiting += [free := Reset("a"), held := Reset("backlog")]
    rig.step()
    assert (free.done.done(), held.done.done()) == (True, False)
    urgent = rig.add([2], cache_salt="b", priority=1)
    rig.drain()
    assert [list(step) for step in rig.context.steps[5:]] == [[urgent], [backlog]]


def test_batch_keys_take_turns_and_never_share_a_step():
    rig = Rig()
    a, b = rig.add([0], 6), rig.add([1], 6)
    b.adapters = "other"
    rig.drain()
    steps = [list(step) for step in rig.context.steps]
    assert steps == [[a]] * 3 + [[b]] * 4 + [[a]] * 3 + [[b]] * 2


def test_superseded_background_requests_end_while_others_stream():
    rig = Rig()
    rig.add([1, 2], max_tokens=50)
    rig.step()
    warming = new_request("warm", Settings(max_tokens=0))
    rig.scheduler.background.append(warming)
    warming.supersede()
    rig.step()
    assert (result_of(warming).finish_reason, rig.scheduler.background) == ("cancelled", [])
