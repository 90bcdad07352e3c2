"""Tiers that fail, lose chunks and return wrong bytes."""

import asyncio
import contextlib
import time

from llamakv.cache.tiers.disk import DiskStore
from tests.cache.tiers.test_erasing import INDEX, held_for
from tests.faults import full_disk
from tests.soak.calls import try_reset
from tests.soak.scene import Dice, expect

_RATE = 0.02


class Unreliable:
    """A store that misbehaves now and then. RAM is not checksummed, so it only fails and loses."""

    def __init__(self, name, store, seed):
        self.name, self._store, self._dice = name, store, Dice(seed)
        self._is_ram, self._last = name == "ram", b""
        self.size, self.touch = store.size, store.touch

    def around(self, key):
        self._stumble()
        return self._store.around(key)

    def read(self, key):
        self._stumble()
        data = self._store.read(key)
        if data and self._dice.chance(5 * _RATE):
            wrong = [] if self._is_ram else [self._last, _damaged(self._dice, data)]
            return self._dice.choice([None, *wrong])
        self._last = data
        return data

    def write(self, chunk, data):
        self._stumble()
        return self._dice.chance(_RATE) or self._store.write(chunk, data)

    def delete(self, prefix):
        if not self._is_ram:
            self._stumble()
        self._store.delete(prefix)

    def _stumble(self):
        if self._dice.chance(_RATE):
            if self._is_ram or self._dice.chance(0.5):
                raise OSError("a planned failure")
            time.sleep(self._dice.moment())


def _damaged(dice, data):
    at = dice.randrange(len(data))
    return data[:at] + (bytes([data[at] ^ 0x40]) + data[at + 1 :] if dice.chance(0.7) else b"")


async def damage_disk(scene, dice):
    paths = sorted(scene.folder.glob("kv/*/chunks/*/*"))
    for path in dice.sample(paths, min(3, len(paths))):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:  # Or it is evicted.
            if dice.chance(0.3) or not (data := file.read()):
                path.unlink()
            else:
                file.seek(0)
                file.write(_damaged(dice, data))
                file.truncate()


async def damage_valkey(scene, dice):
    """Cut the engine's connections, or lose or change what the server holds."""
    client = scene.valkey.client
    if dice.chance(0.3):
        client.client_kill_filter(_type="normal", skipme=True)
        return
    keys = sorted(client.keys())
    for key in dice.sample(keys, min(3, len(keys))):
        if dice.chance(0.3):
            client.delete(key)
        elif client.type(key) == b"string" and (data := client.get(key)):
            client.set(key, _damaged(dice, data), xx=True)


async def erase_after_eviction(scene, dice):
    """The server evicts some of the index, and then a tenant asks to be forgotten."""
    salt, client = f"tenant {dice.random()}", scene.valkey.client
    await scene.engine.complete(dice.choice(scene.stems[2:5]), cache_salt=salt, max_tokens=1)
    for _ in range(20):
        if held_for(scene.valkey, salt):
            scene.seen["evicted index"] += 1
            break
        await asyncio.sleep(0.005)
    for part in dice.sample(INDEX, dice.randint(1, len(INDEX))):
        for key in client.keys(f"*:{part}"):
            client.delete(key)
    if await try_reset(scene, cache_salt=salt):
        left = held_for(scene.valkey, salt)
        expect(not left, "A reset leaves nothing in Valkey", left)


def prune_a_full_disk(scene):
    """Only at rest, because the disk is full for the whole process."""
    with contextlib.closing(DiskStore(scene.folder / "kv", 0)) as store:
        if before := sum(size for _, size in store.everything()):
            with full_disk():
                store.prune(before - 1)
            expect(store.size() < before, "A full disk is pruned", before, store.size())
            scene.seen["pruned full disk"] += 1


WEIGHTS = {damage_disk: 0.5, damage_valkey: 0.5, erase_after_eviction: 0.3}
