"""Erasing and pruning work when the store is in trouble, which is when they are needed."""

import contextlib
import itertools

import pytest

from llamakv.cache.tiers.disk import DiskStore
from llamakv.cache.tiers.keys import tenant_of
from llamakv.cache.tiers.valkey import ValkeyStore
from llamakv.cli import cache
from tests.cache.tiers.test_stores import get, put, tier_on
from tests.faults import full_disk

INDEX = ["meta", "sorted", "leaves", "edges"]
EVICTED = [parts for n in range(5) for parts in itertools.combinations(INDEX, n)]
_NAMING = """
local found = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
    local read = { string = { 'GET', key }, hash = { 'HVALS', key } }
    read.zset = { 'ZRANGE', key, 0, -1 }
    local value = redis.call(unpack(read[redis.call('TYPE', key).ok]))
    if type(value) == 'table' then value = table.concat(value) end
    if value:find(ARGV[1], 1, true) then found[#found + 1] = key end
end
return found
"""


def held_for(valkey, salt):
    """The server's keys whose values name the tenant, at one moment."""
    return valkey.client.eval(_NAMING, 0, tenant_of(salt))


@pytest.fixture
def shared(valkey):
    with contextlib.closing(ValkeyStore(valkey.url, 1 << 20, b"secret")) as store:
        yield tier_on(store)


@pytest.mark.parametrize("evicted", EVICTED, ids="+".join)
def test_a_reset_leaves_nothing_in_a_valkey_that_has_evicted_the_index(valkey, shared, evicted):
    put(shared, [1] * 600, "a")
    for part in evicted:
        valkey.client.delete(*valkey.client.keys(f"*:{part}"))
    assert len(held_for(valkey, "a")) >= 3
    put(shared, [2] * 600, "b")
    shared.erase("a")
    assert held_for(valkey, "a") == []
    assert get(shared, [2] * 600, salt="b") == [2] * 600


def test_a_reset_takes_the_tenants_uploads_that_were_never_listed(valkey, shared, monkeypatch):
    call = shared._store._call
    with monkeypatch.context() as patch:
        patch.setattr(shared._store, "_call", lambda *a, **k: a[0] != "write" and call(*a, **k))
        for salt in "ab":
            put(shared, [1] * 9, salt)
    shared.erase("a")
    assert [len(held_for(valkey, salt)) for salt in "ab"] == [0, 1]


@pytest.fixture(params=["closed", "in use", "deleted"])
def folder(request, tmp_path, monkeypatch):
    """Three tenants' chunks, of which the oldest's are the most used, and their index."""
    monkeypatch.setattr(cache, "show_log", lambda verbose: None)
    with contextlib.closing(DiskStore(tmp_path, 1 << 20)) as store:
        for salt in "aaaabc":
            put(tier_on(store), [1] * 512, salt)
        if request.param != "in use":
            store.close()
        if request.param == "deleted":
            (store.folder.root / "index.sqlite").unlink()
        yield tmp_path


def tenants(folder):
    """Those that any file in the folder names."""
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return "".join(salt for salt in "abc" if tenant_of(salt) in data)


def test_a_tenant_is_cleared_from_a_full_disk(folder, capsys):
    with full_disk():
        assert cache.clear(cache_dir=folder, cache_salt="b") == 0
    assert tenants(folder) == "ac"
    assert capsys.readouterr().out.startswith("Removed 13.6KB. 27.1KB left.")
    with contextlib.closing(DiskStore(folder, 1 << 20)) as store:
        assert get(tier_on(store), [1] * 512, salt="c") == [1] * 512


def test_a_full_disk_is_pruned_and_cleared(folder, capsys):
    with full_disk():
        assert cache.prune("14kB", cache_dir=folder) == 0
        assert len(list(folder.glob("*/chunks/*/*"))) == 2
        assert cache.show(cache_dir=folder) == cache.verify(cache_dir=folder) == 0
        assert "Checked 2 chunks." in capsys.readouterr().out
        assert cache.clear(cache_dir=folder) == 0
    assert tenants(folder) == ""


@pytest.mark.parametrize("folder", ["closed"], indirect=True)
def test_pruning_a_full_disk_keeps_the_most_valuable(folder, capsys):
    with full_disk():
        cache.prune("14kB", cache_dir=folder)
    assert tenants(folder) == "a"
