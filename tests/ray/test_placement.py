"""The router's decisions, with no Ray and no model."""

import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.routing import replay
from llamakv.ray.placement import Placement
from llamakv.ray.prefixes import prefix_keys

IDLE = {"a": 0, "b": 0, "c": 0}


def keys(*texts, caller=b"", **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    return prefix_keys({"messages": messages, **fields}, caller)


def send(placement, prompt, loads=IDLE):
    placement.record(prompt, replica := placement.choose(prompt, loads))
    return replica


def test_conversations_spread_and_each_stays_where_it_began():
    placement = Placement(16)
    homes = [send(placement, keys(topic)) for topic in "xyz"]
    assert sorted(homes) == ["a", "b", "c"]
    for turns in range(1, 30):
        assert [send(placement, keys(t, *["more"] * turns)) for t in "zyx"] == homes[::-1]


def test_a_common_system_prompt_does_not_draw_everyone_to_one_replica():
    placement = Placement(16)
    homes = [send(placement, keys("rules " * 999, str(n))) for n in range(60)]
    assert homes[:4] == ["a"] * 4
    assert Counter(homes[30:]) == {"a": 10, "b": 10, "c": 10}
    assert [send(placement, keys("rules " * 999, str(n), "more")) for n in range(60)] == homes


@pytest.mark.parametrize(
    ("parallel", "loads", "expected"),
    [
        (16, (5, 1, 0), "a"),
        (16, (6, 1, 0), "c"),
        (2, (2, 1, 2), "b"),
        (2, (7, 2, 3), "a"),
        (2, (8, 2, 3), "b"),
    ],
)
def test_a_conversation_spills_when_it_would_wait_or_its_replica_is_far_ahead(
    parallel, loads, expected
):
    placement = Placement(parallel)
    assert send(placement, keys("x")) == "a"
    assert send(placement, keys("x", "y"), dict(zip("abc", loads, strict=True))) == expected
    assert send(placement, keys("x", "y", "z")) == expected


def test_a_dead_replicas_conversation_goes_to_the_next_longest_prefix():
    placement = Placement(16)
    placement.record(keys("x"), "c")
    placement.record(keys("x", "y"), "a")
    assert placement.choose(keys("x", "y", "z"), {"b": 0, "c": 1}) == "c"


def test_the_oldest_prefixes_are_forgotten_from_their_ends(monkeypatch):
    monkeypatch.setattr("llamakv.ray.placement._MOST_KEYS", 4)
    placement = Placement(16)
    placement.record([1, 2, 3], "c")
    placement.record([7, 8, 9], "b")
    assert placement.choose([1, 2, 3], IDLE) == "c"
    placement.record([5], "b")
    assert placement.choose([1, 2, 3], IDLE) == "a"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"prompt": "a" * 1024}, {"prompt": "a" * 2000}),
        ({"input": "Hi"}, {"input": [{"role": "user", "content": "Hi"}, {"content": "Yes?"}]}),
        (
            {"system": [{"type": "text", "text": "Rules", "cache_control": {}}]},
            {"system": "Rules", "messages": [{"role": "user", "content": "\ud800"}]},
        ),
    ],
)
def test_a_longer_prompt_starts_with_the_same_keys(before, after):
    short, long = prefix_keys(before, b""), prefix_keys(after, b"")
    assert 0 < len(short) < len(long)
    assert long[: len(short)] == short


def test_token_ids_share_their_whole_blocks():
    short, long = (prefix_keys({"prompt": list(range(n))}, b"") for n in (500, 900))
    assert short[:-1] == long[:3]


def test_callers_salts_and_tools_share_no_keys():
    others = [keys("x", caller=b"k"), keys("x", cache_salt="s"), keys("x", tools=[{"name": "f"}])]
    assert not set(keys("x")) & {key for other in others for key in other}


def test_a_huge_prompt_has_a_bounded_number_of_keys():
    assert len(keys(*["x"] * 10_000)) == 2048


def test_the_replay_counts_each_earlier_turn_as_a_hit_only_when_routed():
    trace = [
        {
            "timestamp": 5 * turn + chat,
            "input_length": 512 * turn,
            "output_length": 1,
            "hash_ids": [10 * chat + block for block in range(turn)],
        }
        for turn in (1, 2, 3)
        for chat in range(5)
    ]
    assert replay(trace, 4, 100, routed=True).hit_rate == 0.5
    assert replay(trace, 4, 100, routed=False).hit_rate == 0


def test_without_ray_the_logic_imports_and_the_command_names_the_extra(tiny_model):
    code = (
        "import sys; sys.modules['ray'] = None; import benchmarks.routing, llamakv.ray.prefixes;"
        "import runpy; runpy.run_module('llamakv.ray', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, tiny_model(), "--address", "auto"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install '.[ray]'\n")
