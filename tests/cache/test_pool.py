import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv.cache.tree import common_length, past_other_ends
from tests.fakes import Rig


@given(st.lists(st.integers(0, 1), max_size=12), st.lists(st.integers(0, 1), max_size=12))
def test_common_length_is_the_first_difference(a, b):
    differences = [n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y]
    assert common_length(a, b) == min([*differences, len(a), len(b)])


def test_forks_hold_their_shared_cells_once():
    rig = Rig()
    for last in range(3):
        rig.run([3] * 50 + [last] * 10)
    assert rig.pool.used_cells == 50 + 3 * 10


def test_the_same_request_again_takes_no_more_room():
    rig = Rig()
    for _ in range(3):
        rig.run([1] * 20, 10)
    assert (len(rig.pool.sequences), rig.pool.used_cells) == (1, 29)


def test_eviction_takes_only_what_is_needed_from_the_end_of_the_oldest():
    rig = Rig(cells=100)
    for token, count in ((0, 45), (1, 45), (2, 20)):
        rig.run([token] * count)
    held = {s.tokens[0]: len(s.tokens) for s in rig.pool.sequences.values()}
    assert held == {0: 35, 1: 45, 2: 20}


def test_small_chats_do_not_take_a_long_documents_sequence():
    rig = Rig(sequences=4)
    rig.run([3] * 1000)
    for n in range(12):
        rig.run([n % 3, n // 3, 0, 0, 0])
    assert rig.run([3] * 1000).usage.cached_tokens == 999


def test_the_only_point_to_resume_a_prefix_from_outlasts_its_forks():
    rig = Rig(sequences=4, can_roll_back=False)
    rig.run([3] * 100, 0)
    questions = [[3] * 100 + [n % 3, n // 3, 0] for n in range(12)]
    assert [rig.run(question, 5).usage.cached_tokens for question in questions] == [100] * 12


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=7))
def test_a_checkpoints_loss_is_what_follows_the_last_other_end(prompts):
    rig = Rig(can_roll_back=False)
    for prompt in sorted(prompts, key=len):
        rig.run(prompt, 0)
    held = list(rig.pool.sequences.values())
    for sequence, count in past_other_ends(held).items():
        others = (other.tokens for other in held if other is not sequence)
        kept = [len(tokens) for tokens in others if sequence.tokens[: len(tokens)] == tokens]
        assert count == len(sequence.tokens) - max(kept, default=0)


def test_a_turn_in_a_full_pool_finds_both_its_victims_already_in_ram():
    rig = Rig(sequences=6, can_roll_back=False, ram=1 << 20)
    saved, save = [], rig.context.save_checkpoint
    rig.context.save_checkpoint = lambda sequence_id: saved.append(sequence_id) or save(sequence_id)
    prompt = []
    for turn in range(12):
        prompt += [turn % 4] * 20
        request = rig.add(prompt)
        request.checkpoints = {len(prompt) - 1}
        before = len(saved)
        while rig.stepper.step():
            pass
        assert len(saved) == before
        rig.drain()
    assert len(saved) >= 2 * 12 - 6


def test_a_lone_sequence_id_keeps_the_common_part():
    rig = Rig(sequences=1, parallel=1)
    rig.run([0] * 30 + [1] * 10)
    assert rig.run([0] * 30 + [2] * 10).usage.cached_tokens == 30


def test_salts_whose_cache_is_gone_leave_nothing_behind():
    rig = Rig(sequences=2, parallel=1)
    for n in range(50):
        rig.run([0, 1], cache_salt=str(n))
    assert len(rig.pool._trees) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda rig, sequence: rig.context.truncate(sequence.id, 3),
        lambda rig, sequence: sequence.leaf.tokens.reverse(),
        lambda rig, sequence: sequence.leaf.holders.clear(),
        lambda rig, sequence: setattr(rig.pool, "used_cells", 1),
        lambda rig, sequence: rig.context.share(sequence.id, 5, 2),
    ],
)
def test_the_self_check_finds_damage(damage):
    rig = Rig()
    rig.run([0, 1, 2, 3, 3])
    damage(rig, rig.pool.sequences[0])
    with pytest.raises(AssertionError, match="inconsistent"):
        rig.pool.check()
