"""KV comes back from RAM, disk, Valkey and a user's store, for every kind of model."""

import os
import random
import threading

import pytest

from llamakv import InvalidRequestError
from llamakv.cache.tiers.ram import RamStore
from llamakv.models import fingerprint
from tests.api.test_reuse import SCORED, say
from tests.engines import (
    ENDLESS,
    assert_like_cold,
    check_cache,
    forcing,
    held,
    random_tokens,
    until,
    worker_of,
)
from tests.prompt.test_chat import QWEN3, real_template, user
from tests.tiny_models import KINDS, SLIDING_WINDOW, write_tiny

SYSTEM = "".join(map(chr, random_tokens(400))).replace("<", "").strip()


class Own(RamStore):
    """A user's store, which counts its reads and can be made to wait."""

    name = "own"

    def __init__(self):
        super().__init__(1 << 30)
        self.reads, self.threads, self.open = 0, set(), threading.Event()
        self.open.set()

    def read(self, key):
        self.reads += 1
        self.threads.add(threading.current_thread().name)
        self.open.wait()
        return super().read(key)

    def write(self, chunk, data):
        self.threads.add(threading.current_thread().name)
        return super().write(chunk, data)


@pytest.fixture(params=["disk", "valkey", "own"])
def tier(request, tmp_path):
    """A lasting tier's name and options."""
    if request.param == "valkey":
        return "valkey", {"cache_url": request.getfixturevalue("valkey").url}
    return request.param, {"cache_dir": tmp_path} if request.param == "disk" else {
        "cache_store": Own()
    }


def computed(result):
    return result.usage.prompt_tokens - result.usage.cached_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_restart_a_next_turn_and_a_new_question_compute_only_themselves(
    open_engine, tiny_model, kind, tier
):
    name, options = tier
    with open_engine(tiny_model(kind), **options) as engine:
        first = say(engine, [user("One?")], "OK", system=SYSTEM)
    history = [user("One?"), *first.messages, user("More")]
    for messages, most in ((history, 24), ([user("Two?")], 17)):
        with open_engine(tiny_model(kind), **options) as engine:
            scored = {"system": SYSTEM, **SCORED, "max_tokens": 1, "top_logprobs": 5}
            warm, cold = (engine.chat(messages, cache=c, **scored).result() for c in (True, False))
            assert (warm.cache.tier, computed(warm) <= most) == (name, True)
            expected = pytest.approx([p.logprob for p in cold.logprobs[0].top_logprobs], abs=0.02)
            assert [p.logprob for p in warm.logprobs[0].top_logprobs] == expected
            stats = engine.stats()
            assert (stats.tiers[name].hits, stats.tiers[name].faults) == (1, 0)
            assert stats.tiers[name].tokens_saved == warm.usage.cached_tokens
            assert stats.decoded_tokens == computed(warm) + computed(cold)
            check_cache(engine)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["ram", "disk"])
def test_conversations_that_take_turns_in_a_small_pool_recompute_no_history(
    open_engine, tiny_model, tmp_path, kind, place
):
    options = {"cache_dir": tmp_path, "cache_ram_size": 0} if place == "disk" else {}
    engine, reference = (
        open_engine(tiny_model(kind), **o) for o in ({"n_ctx": 768, **options}, {})
    )
    histories = [[n, *random_tokens(280, n)] for n in range(6)]
    for turn in range(3):
        for history in histories:
            result = engine.complete(history, **SCORED).result()
            assert computed(result) == (11 if turn else 281)
            assert result.cache.tier == (place if turn else None)
            assert_like_cold(reference, history, result)
            history += [*result.token_ids, *random_tokens(10, turn)]
    assert engine.stats().tiers[place].bytes > 0


@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic_through_every_tier_matches_cold_runs(
    open_engine, tiny_model, tmp_path, valkey, kind
):
    sizes = {"cache_ram_size": "300kB", "cache_dir_size": "1MB", "cache_url_size": "3MB"}
    tiers = {"cache_dir": tmp_path, "cache_url": valkey.url, **sizes}
    engine = open_engine(tiny_model(kind), n_ctx=768, n_seq_max=4, parallel=3, **tiers)
    reference, rng, seen = open_engine(tiny_model(kind), speculation=False), random.Random(2), [[]]
    for _ in range(25):
        prompts = [
            (rng.choice(seen)[: rng.choice([rng.randrange(400), 999])] + random_tokens(n, n))[:500]
            for n in rng.choices(range(1, 200), k=3)
        ]
        replies = [engine.complete(prompt, **SCORED) for prompt in prompts]
        engine.complete(rng.choice(seen) + prompts[0][:99], max_tokens=1).cancel()
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_like_cold(reference, prompt, reply.result(), tolerance=0.05)
            seen.append(prompt + reply.token_ids)
        check_cache(engine)
    stats = engine.stats().tiers
    assert [(tier.hits > 0, tier.faults) for tier in stats.values()] == [(True, 0)] * 4


@pytest.mark.parametrize("back", [1, 50, 250])
def test_a_sliding_window_steps_back_anywhere_in_the_pool_and_after_a_restart(
    open_engine, tiny_model, tmp_path, back
):
    prompt = random_tokens(10 * SLIDING_WINDOW)
    for tier, ending in ((None, []), ("disk", [1, 2]), ("pool", [3, 4])):
        if tier != "pool":
            engine = open_engine(tiny_model("gemma3"), cache_dir=tmp_path, n_ctx=768, n_batch=32)
        edited = prompt[:-back] + ending if tier else prompt
        result = engine.complete(edited, **SCORED).result()
        assert (result.cache.tier, computed(result)) == (tier, 2 if tier else len(prompt))
        assert_like_cold(engine, edited, result)
        if tier is None:
            engine.close()


def test_a_sliding_windows_old_cells_are_not_overwritten(open_engine, tiny_model):
    engine = open_engine(tiny_model("gemma3"), n_ctx=512, n_batch=32, cache_ram_size=0)
    engine.prefill(prompt := random_tokens(200)).result()
    for seed in range(1, 9):  # These take llama.cpp's search for free cells round the pool.
        engine.complete(random_tokens(250, seed), max_tokens=1, cache=False).result()
    result = engine.complete(prompt[:60], **SCORED).result()
    assert result.usage.cached_tokens == 59
    assert_like_cold(engine, prompt[:60], result)


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "qwen35"])
def test_a_recurrent_model_learns_where_plain_prompts_part(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind))
    prompts = [[*random_tokens(90), n, *random_tokens(30, n)] for n in range(5)]
    results = [engine.complete(prompt, **SCORED).result() for prompt in prompts]
    assert [result.usage.cached_tokens for result in results] == [0, 0, 90, 90, 90]
    for prompt, result in zip(prompts, results, strict=True):
        assert_like_cold(engine, prompt, result)


def test_a_hybrid_models_callers_compute_a_new_system_prompt_once(open_engine, tiny_model):
    engine = open_engine(tiny_model("qwen35"))
    with held(engine):
        replies = [engine.chat(f"{n}?", system=SYSTEM, max_tokens=1) for n in range(8)]
    assert sorted(computed(reply.result()) for reply in replies)[-2] < 20


def test_a_hybrid_model_resumes_before_a_turn_that_qwen3s_template_rewrites(
    open_engine, tiny_model
):
    template = real_template(QWEN3)
    engine = open_engine(tiny_model("qwen35"), chat_template=template, defaults={"thinking": False})
    opening, messages, before = (
        len(engine.tokenize("<|im_start|>assistant\n<think>\n\n</think>\n\n")),
        [],
        0,
    )
    for turn in range(3):
        messages.append(user(f"Question {turn}"))
        result = say(engine, messages, "hello there")
        assert result.usage.cached_tokens == before
        messages += result.messages
        before = result.usage.prompt_tokens - opening


def test_a_shared_start_is_stored_once_and_a_turn_writes_only_its_own_tokens(open_engine, tmp_path):
    prompts = [[*random_tokens(300), n] for n in range(20)]
    for batch, tokens in ((prompts, 320), ([prompts[0] + [7] * 9], 329)):
        with open_engine(cache_dir=tmp_path) as engine:
            for reply in [engine.prefill(prompt) for prompt in batch]:
                reply.result()
            pool = engine.stats()
        cell = pool.tiers["pool"].bytes // pool.used_cells
        files = list(tmp_path.glob("*/chunks/*/*"))
        assert 0 < sum(f.stat().st_size for f in files) - tokens * cell < 1000 * len(files)


def test_work_reaches_the_disk_while_the_engine_stays_open(open_engine, tmp_path):
    open_engine(cache_dir=tmp_path).prefill(random_tokens(300)).result()
    until(lambda: len(list(tmp_path.glob("*/chunks/*/*"))) == 2)
    other = open_engine(cache_dir=tmp_path)
    until(lambda: other.reset() or other.stats().tiers["disk"].bytes > 0)
    assert other.prefill(random_tokens(256)).result().usage.cached_tokens == 256


def test_no_copy_to_a_tier_holds_up_a_first_token(open_engine, tiny_model, tmp_path, monkeypatch):
    engine = open_engine(tiny_model("qwen35"), cache_dir=tmp_path)
    session, order = worker_of(engine).session, []
    save, send = session.tiers.save, session.stepper.wakeups.send

    def wake():
        order.extend("token" for feed in session.stepper.wakeups._owed if feed.events)
        send()

    monkeypatch.setattr(session.stepper.wakeups, "send", wake)
    monkeypatch.setattr(session.tiers, "save", lambda: order.append("copy") or save())
    engine.complete(random_tokens(40), max_tokens=3, logits_processor=forcing(b"abc")).result()
    until(lambda: "copy" in order)
    assert order[:2] == ["token", "copy"]


def test_what_a_request_would_send_to_ram_is_copied_in_idle_time(open_engine, tiny_model):
    """Between steps, a quarter of the pool is kept ready to go. Here 598 of 2,048 are free."""
    engine = open_engine(tiny_model("llama"), n_ctx=2048, n_seq_max=32)
    for n in range(5):
        engine.complete([n, *random_tokens(289, n)], max_tokens=1).result()
    tiers = worker_of(engine).session.tiers
    until(lambda: engine.stats().tiers["ram"].bytes and not tiers.unfinished)
    copied = engine.stats().tiers["ram"].bytes
    engine.complete([5, *random_tokens(119, 5)], max_tokens=1).result()
    until(lambda: not engine.run(lambda: tiers.has_work))
    assert engine.stats().tiers["ram"].bytes == copied


def test_closing_at_once_waits_for_the_writes(open_engine, tmp_path):
    for n in range(50):
        with open_engine(cache_dir=tmp_path) as engine:
            result = engine.complete(random_tokens(500)[: 10 * n + 10], max_tokens=1).result()
        assert result.usage.cached_tokens == 10 * n


def test_a_stream_flows_while_another_request_waits_for_a_tier(open_engine):
    with open_engine(cache_store=(store := Own())) as engine:
        engine.prefill(random_tokens(600)).result()
    store.open.clear()
    engine = open_engine(cache_store=store)
    with held(engine):
        waiting = [engine.complete([*random_tokens(600), n], max_tokens=1) for n in range(8)]
    until(lambda: store.reads)
    assert engine.complete([1], max_tokens=20, **ENDLESS).result().finish_reason == "length"
    store.open.set()
    assert [computed(reply.result()) for reply in waiting] == [1] * 8
    assert store.reads == 3
    assert store.threads == {"llamakv-own-reader", "llamakv-own-writer"}


def test_what_came_from_valkey_is_then_on_the_disk_too(open_engine, tmp_path, valkey):
    url, folder = {"cache_url": valkey.url}, {"cache_dir": tmp_path}
    for options, tier in ((url, None), (url | folder, "valkey"), (folder, "disk")):
        with open_engine(**options) as engine:
            assert engine.prefill(random_tokens(300)).result().cache.tier == tier


def test_a_reset_clears_pool_and_ram_and_a_salts_reset_every_tier(open_engine, tier):
    name, options = tier
    engine = open_engine(n_seq_max=1, **options)

    def served(salt):
        return engine.prefill(random_tokens(300), cache_salt=salt).result().cache.tier

    assert [served(salt) for salt in ("a", "b", None, "a")] == [None, None, None, "ram"]
    engine.reset(cache_salt="a")
    assert served("a") is None
    engine.reset()
    assert engine.stats().tiers["ram"].bytes == engine.stats().used_cells == 0
    engine.close()
    engine = open_engine(**options)
    engine.reset(cache_salt="b")
    assert [served(salt) for salt in ("a", "b", None)] == [name, None, name]


def test_a_request_without_the_cache_writes_and_reads_nothing(open_engine):
    with open_engine(cache_store=(store := Own()), n_seq_max=1) as engine:
        for seed in range(3):
            engine.complete(random_tokens(300, seed), max_tokens=1, cache=False).result()
        assert engine.stats().tiers["ram"].bytes == 0
    assert store.size() == 0


@pytest.mark.parametrize(
    "change",
    [
        {"kv_type": "q8_0"},
        {"rope_freq_base": 500},
        {"rope_freq_scale": 0.5},
        {"yarn_orig_ctx": 512},
    ],
    ids=str,
)
def test_settings_that_shape_kv_share_none(open_engine, tmp_path, change):
    unrelated = {"n_ctx": 512, "n_seq_max": 3, "kernels": "llama.cpp"}
    for options, cached in (({}, 0), (change, 0), (change, 99), (unrelated, 99)):
        with open_engine(cache_dir=tmp_path, **options) as engine:
            result = engine.complete(random_tokens(100), **SCORED).result()
            assert result.usage.cached_tokens == cached
            assert_like_cold(engine, random_tokens(100), result, tolerance=0.05)


def test_longropes_two_sets_of_factors_share_nothing(open_engine, tiny_model, tmp_path):
    for n_ctx, cached in ((512, 0), (1024, 0), (2048, 100), (256, 100)):
        with open_engine(tiny_model("longrope"), cache_dir=tmp_path, n_ctx=n_ctx) as engine:
            assert engine.prefill(random_tokens(100)).result().usage.cached_tokens == cached


def test_weights_are_known_by_content_and_hashed_once(open_engine, tmp_path, monkeypatch):
    pieces, hashed = fingerprint.Fingerprint._pieces, []
    open_engine()  # A process's first engine also hashes llama.cpp's libraries.
    monkeypatch.setattr(fingerprint.Fingerprint, "_pieces", lambda f: hashed.append(1) or pieces(f))
    monkeypatch.setenv("LLAMAKV_HOME", str(tmp_path / "home"))

    def cached(path):
        with open_engine(path, cache_dir=tmp_path) as engine:
            return engine.prefill(random_tokens(50)).result().usage.cached_tokens

    model, copy = (write_tiny("llama", tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert ([cached(model), cached(model), cached(copy)], len(hashed)) == ([0, 50, 50], 2)
    status, data = model.stat(), bytearray(model.read_bytes())
    data[-1000] ^= 1
    model.write_bytes(data)
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cached(model) == 0


@pytest.mark.parametrize(("kv_type", "share"), [("q8_0", 0.55), ("q4_0", 0.31)])
def test_quantized_kv_takes_fewer_bytes_and_comes_back(open_engine, tmp_path, kv_type, share):
    sizes = []
    for kind, cached in (("f16", 0), (kv_type, 0), (kv_type, 299)):
        with open_engine(cache_dir=tmp_path, kv_type=kind) as engine:
            result = engine.complete(random_tokens(300), **SCORED).result()
            assert result.usage.cached_tokens == cached
            assert_like_cold(engine, random_tokens(300), result, tolerance=0.1)
            sizes.append(engine.stats().tiers["pool"].bytes)
    assert sizes[1] < share * sizes[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cache_dir": ""}, "cache_dir"),
        ({"cache_dir": "valkey://x"}, "cache_url"),
        ({"cache_dir_size": "lots"}, "cache_dir_size"),
        ({"cache_ram_size": -1}, "cache_ram_size"),
        ({"cache_secret": "hunter2"}, "16 characters"),
        ({"cache_store": object()}, "cache_store"),
        ({"cache_store": RamStore(1)}, "Rename"),
        ({"kv_type": "q3"}, "q8_0"),
    ],
)
def test_a_bad_cache_option_is_named(open_engine, options, named):
    with pytest.raises(InvalidRequestError, match=named) as raised:
        open_engine(**options)
    assert "hunter2" not in str(raised.value)
