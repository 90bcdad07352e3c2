"""The three stores keep one contract, checked with no model."""

import contextlib
import itertools
import random

import pytest

from llamakv.cache.tiers.disk import DiskStore
from llamakv.cache.tiers.keys import BLOCK, block_start, last_with
from llamakv.cache.tiers.ram import RamStore
from llamakv.cache.tiers.tier import Extension, Tier
from llamakv.cache.tiers.valkey import ValkeyStore
from llamakv.cache.tree import common_length
from llamakv.core.store import Chunk, Store


@pytest.fixture(params=["ram", "disk", "valkey"])
def make_store(request, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(budget=1 << 30):
            if request.param == "ram":
                return RamStore(budget)
            if request.param == "disk":
                return stack.enter_context(contextlib.closing(DiskStore(tmp_path, budget)))
            store = ValkeyStore(request.getfixturevalue("valkey").url, budget, b"secret")
            return stack.enter_context(contextlib.closing(store))

        yield make


def everything(store):
    chunks, key = [], b""
    while later := [chunk for chunk in store.around(key) if chunk.key > key]:
        chunks.append(later[0])
        key = later[0].key
    return chunks


def put(tier, tokens, salt=None):
    """Store tokens whose 'KV' is their own bytes. Returns how many were written."""
    extension = Extension(tier, tier.keys(salt, tokens))
    extension.look(touch=True)
    before = extension.length
    while (start := extension.length) < len(tokens) and not extension.refused:
        end = min(block_start(start) + BLOCK, len(tokens))
        extension.add_cells(start, end, bytes(tokens[start:end]) * 20)
    if tier.checkpoints:
        extension.add_checkpoint(b"state")
    return extension.length - before


def get(tier, tokens, position=0, salt=None):
    found = []
    for part in tier.find(tier.keys(salt, tokens), position).parts:
        start = max(position, part.chunk.start)
        assert start == position + len(found)
        found += tier.read(part.chunk)[start - part.chunk.start : part.end - part.chunk.start]
    return found


def tier_on(store, **options):
    return Tier(store, bytes(32), **{"checkpoints": False, **options})


def traffic(seed, count):
    rng, seen = random.Random(seed), [[]]
    for _ in range(count):
        old = rng.choice(seen)
        new = rng.choices(range(2), k=rng.choice([1, 9, 300]))
        seen.append((old[: rng.choice([rng.randint(0, len(old)), 256, 9999])] + new)[:900])
        yield seen[-1]


def test_a_lookup_finds_the_longest_stored_prefix_and_a_write_adds_only_the_rest(make_store):
    tier, stored = tier_on(make_store()), []
    for n, tokens in enumerate(traffic(0, 120)):
        longest = max((common_length(tokens, other) for other in stored), default=0)
        position = random.Random(n).randint(0, longest)
        assert get(tier, tokens, position) == tokens[position:longest]
        assert put(tier, tokens) == len(tokens) - longest
        stored.append(tokens)
    assert isinstance(make_store(), Store)
    assert not tier.faults


def test_a_budget_holds_and_no_chunk_loses_its_prefix(make_store):
    store = make_store(60_000)
    tier = tier_on(store)
    for tokens in traffic(1, 100):
        put(tier, tokens)
        assert get(tier, tokens) == tokens
        chunks = everything(store)
        assert {chunk.parent for chunk in chunks} <= {None, *(chunk.key for chunk in chunks)}
        assert sum(len(store.read(chunk.key)) for chunk in chunks) <= store.size() <= 60_000
    assert store.size() > 45_000
    assert not tier.faults


def test_what_is_too_long_for_the_budget_keeps_its_start(make_store):
    tier, tokens = tier_on(make_store(20_000)), [1] * 2000
    assert 0 < put(tier, tokens) < 2000
    assert len(get(tier, tokens)) in (512, 768)


def test_reuse_outweighs_recency_but_not_for_ever(make_store):
    tier, others = tier_on(make_store(15_000)), ([n] * 50 for n in itertools.count(2))
    for _ in range(3):
        put(tier, [0] * 50)
    put(tier, [1] * 50)
    while get(tier, [1] * 50):
        put(tier, next(others))
    assert get(tier, [0] * 50) == [0] * 50
    for tokens in itertools.islice(others, 60):
        put(tier, tokens)
    assert get(tier, [0] * 50) == []


def test_of_two_equally_used_chunks_the_cheaper_to_recompute_goes_first(make_store):
    store = make_store(100_000)
    for key, start in ((b"deep", 100_000), (b"shallow", 0)):
        store.write(Chunk(key, None, start), bytes(100))
    store.write(Chunk(b"new", None, 0), bytes(99_850))
    assert [chunk.key for chunk in everything(store)] == [b"deep", b"new"]


def test_erasing_a_salt_leaves_the_others(make_store):
    tier, tokens = tier_on(store := make_store()), [1] * 600
    for salt in ("a", "b", None):
        put(tier, tokens, salt)
    tier.erase("a")
    assert [len(get(tier, tokens, salt=salt)) for salt in ("a", "b", None)] == [0, 600, 600]
    tier.erase(...)
    assert (store.size(), everything(store)) == (0, [])


def test_deleting_takes_descendants_however_many(make_store):
    store, keys = make_store(), [b"%04d" % n for n in range(1200)]
    for parent, key in zip([None, *keys], keys, strict=False):
        assert store.write(Chunk(key, parent, 0), b"x")
    assert not store.write(Chunk(b"orphan", b"missing", 0), b"x")
    store.delete(keys[2])
    assert [chunk.key for chunk in store.around(last_with(b""))] == [keys[1]]
    assert store.read(keys[-1]) is None


@pytest.mark.parametrize(("length", "resumed"), [(99, 0), (100, 100), (255, 100), (700, 256)])
def test_a_recurrent_model_gets_the_last_checkpoint_on_its_own_path(make_store, length, resumed):
    tier = tier_on(make_store(), checkpoints=True)
    for tokens in ([1] * 100, [1] * 256, [1] * 150 + [0], [1] * 600 + [0], [1] * 701):
        put(tier, tokens)
    found = tier.find(tier.keys(None, [1] * length), 0)
    assert found.matched == length
    assert max((part.end for part in found.parts), default=0) == resumed
    assert not resumed or tier.read(found.parts[-1].chunk) == b"state"


@pytest.mark.parametrize("part", ["meta", "sorted", "leaves", "edges"])
def test_a_valkey_that_evicts_a_part_of_the_index_starts_afresh(valkey, part):
    with contextlib.closing(ValkeyStore(valkey.url, 1 << 20, b"secret")) as store:
        put(tier := tier_on(store), [1] * 600)
        valkey.client.delete(*valkey.client.keys(f"*:{part}"))
        assert put(tier, [1] * 600) == 600
        assert get(tier, [1] * 600) == [1] * 600
        assert len(valkey.client.keys("*:data:*")) == 3
