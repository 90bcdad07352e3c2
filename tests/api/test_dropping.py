"""Dropped tokens stay dropped, and the rest are moved and not computed again."""

import random
import threading

import gguf
import numpy as np
import pytest

from llamakv import (
    RKV,
    ContextOverflowError,
    DropMiddle,
    DropOldTurns,
    InvalidRequestError,
    KeyDiff,
    SlidingWindow,
    SnapKV,
)
from llamakv.native import rope
from llamakv.prompt.template.render import ChatTemplate
from llamakv.worker.step import PromptBudget
from tests.api.test_conversation import assistant, idle, saying
from tests.api.test_documents import SCORED, assert_same, seen
from tests.engines import ENDLESS, assert_like_cold, check_cache, held, random_tokens, until
from tests.prompt.test_chat import QWEN3, real_template, user
from tests.tiny_models import CHATML, KINDS

POLICIES = [DropOldTurns(), DropMiddle(), SlidingWindow(), KeyDiff(), SnapKV(), RKV()]
YARN = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 256}


def view_of(engine, tokens, read):
    """What `read` makes of the view on these tokens, once all are computed."""
    found = []

    def policy(view):
        if view.computed < len(tokens):
            return range(len(view.tokens))
        found.append(read(view))
        return [0]

    engine.prefill([*tokens, 0], max_context=len(tokens), overflow=policy).result()
    return found[0]


def moved_and_fresh(engine, count=300):
    """Each layer's keys after a scattered drop, and after a prefill of the kept tokens."""
    kept = sorted({0, 1, 2, *random.Random(0).sample(range(count), count // 2)})
    prompt, found = random_tokens(2 * count - len(kept) + 1), []

    def policy(view):
        if view.computed == count:
            found.append([keys[: len(kept)] for keys in view.keys])
            return [0] if found[1:] else [*kept, *range(count, len(view.tokens))]
        return range(len(view.tokens))

    engine.prefill(prompt, max_context=count, overflow=policy).result()
    work = engine.stats().decoded_tokens
    fresh = view_of(engine, [prompt[n] for n in kept], lambda view: list(view.keys))
    return found[1], fresh, work - len(prompt)


def error(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("kind", "metadata", "options", "tolerance"),
    [
        ("llama", {}, {}, 0.003),
        ("gemma3", {}, {}, 0.003),
        ("llama", {"llama.rope.dimension_count": 64, "llama.rope.freq_base": 5e5}, {}, 0.003),
        ("stablelm", {}, {}, 0.003),
        ("llama", {}, {"rope_scaling_type": "linear", "rope_freq_scale": 0.25}, 0.003),
        ("llama", {}, YARN, 0.003),
        ("gemma3", {}, YARN, 0.003),
        ("longrope", {}, {"n_ctx": 512}, 0.003),
        ("longrope", {}, {"n_ctx": 1024}, 0.003),
        ("llama", {}, {"kv_type": "q8_0"}, 0.02),
        ("gemma3", {}, {"kv_type": "q8_0"}, 0.02),
        ("llama", {}, {"kv_type": "q4_0"}, 0.2),
    ],
    ids=str,
)
def test_moved_first_layer_keys_are_those_of_a_fresh_prefill(
    open_engine, tiny_model, kind, metadata, options, tolerance
):
    engine = open_engine(tiny_model(kind, metadata=tuple(metadata.items())), **options)
    moved, fresh, recomputed = moved_and_fresh(engine)
    first = 1 if kind == "gemma3" else 0  # Its global layers are listed before its sliding ones.
    assert recomputed == 0
    assert error(moved[first], fresh[first]) < tolerance
    assert error(moved[1 - first], fresh[1 - first]) > tolerance  # It still remembers.


def test_the_real_models_keys_move_too(open_engine, real_model, monkeypatch):
    # A slow host would end the prompt with a narrow step, which rounds otherwise than tiles do.
    monkeypatch.setattr(PromptBudget, "lone", lambda _: 512)
    moved, fresh, recomputed = moved_and_fresh(open_engine(real_model, n_threads=2), 100)
    assert (recomputed, error(moved[0], fresh[0]) < 0.003) == (0, True)


@pytest.mark.parametrize("kind", ["gpt2", "mamba", "lfm2", "qwen35"])
def test_a_model_that_cannot_shift_recomputes_the_kept_tokens(open_engine, tiny_model, kind):
    engine, prompt = open_engine(tiny_model(kind)), random_tokens(101)
    engine.prefill(prompt[:100]).result()
    result = engine.complete(prompt, max_context=100, overflow=SlidingWindow(), **SCORED).result()
    assert (result.usage.dropped_tokens, result.usage.cached_tokens < 60) == (51, True)
    assert_like_cold(engine, prompt[:4] + prompt[-46:], result)


def test_a_shift_that_is_measured_to_be_wrong_is_not_used(open_engine, tiny_model, monkeypatch):
    monkeypatch.setattr(rope._Pairing, "pairs", lambda _, keys: (keys[..., :32], keys[..., 32:]))
    moved, fresh, recomputed = moved_and_fresh(open_engine(tiny_model()))
    assert recomputed > 0
    assert error(moved[1], fresh[1]) < 0.003


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_view_shows_what_numpy_computes_from_the_weights(open_engine, tiny_model, kv_type):
    weights = {
        t.name.removesuffix(".weight"): t.data for t in gguf.GGUFReader(tiny_model()).tensors
    }
    x = weights["token_embd"][tokens := random_tokens(300)]
    x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    turn = np.exp(1j * np.outer(np.arange(300), 1e4 ** (-np.arange(32) / 32))).astype(np.complex64)
    q, k, v = (x @ weights[f"blk.0.attn_{name}"].T for name in "qkv")
    q, k = ((a.view(np.complex64) * turn).view(np.float32) for a in (q, k))
    scores = np.exp(q[-5:] @ k.T / 8) * np.tri(5, 300, 295)
    keys, values, attention = view_of(
        open_engine(kv_type=kv_type), tokens, lambda w: (w.keys[0], w.values[0], w.attention(5)[0])
    )
    assert (keys.shape, attention.shape) == ((300, 1, 64), (1, 5, 300))
    assert max(error(keys[:, 0], k), error(values[:, 0], v)) < 0.01
    assert error(attention[0], scores / scores.sum(1, keepdims=True)) < 0.03


def test_a_sliding_layers_attention_stays_in_its_window(open_engine, tiny_model):
    engine = open_engine(tiny_model("gemma3"))
    sliding, full = view_of(engine, random_tokens(300), lambda view: view.attention(1))
    assert (np.flatnonzero(sliding).tolist(), np.count_nonzero(full)) == (
        list(range(268, 300)),
        300,
    )


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_long_chat_stays_in_bounds_and_computes_each_token_once(open_engine, policy):
    engine = open_engine(speculation=False)
    chat, dropped = engine.conversation(system="Be brief.", max_context=200, overflow=policy), 0
    for turn in range(25):
        result = chat.send(f"Turn {turn}?", **saying("x" * (turn % 30 + 5))).result()
        dropped += result.usage.dropped_tokens
        idle(engine)
        check_cache(engine)
    whole = engine.conversation(chat.messages).token_count
    assert len(chat.messages) == 51
    assert chat.token_count == whole - dropped < 220
    assert engine.stats().decoded_tokens <= whole
    assert engine.stats().used_cells <= 2 * 200


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["ChatML", "Qwen3", "Mistral", "Gemma"])
def test_dropping_old_turns_leaves_the_prompt_of_the_last_turns(
    open_engine, tiny_model, kind, template
):
    names = {
        "Qwen3": QWEN3,
        "Mistral": "mistralai-Mistral-Nemo-Instruct-2407.jinja",
        "Gemma": "google-gemma-2-2b-it.jinja",
    }
    source = real_template(names[template]) if template in names else None
    engine = open_engine(tiny_model(kind), chat_template=source)
    system = [] if template == "Gemma" else [{"role": "system", "content": "Be brief."}]
    chat = engine.conversation(system, max_context=400, overflow=DropOldTurns(), thinking=False)
    for turn in range(20):
        chat.send(f"Turn {turn}?", **saying(f"Reply {turn}.")).result()
    text = seen(engine, chat, "send", "Last?")
    first = next(turn for turn in range(20) if f"Turn {turn}?" in text)
    rest = engine.conversation(
        [*system, *chat.messages[len(system) + 2 * first : -2]], thinking=False
    )
    assert first > 5
    assert text == seen(engine, rest, "send", "Last?")


def test_a_late_turn_renders_no_more_than_an_early_one(engine, monkeypatch):
    render, sizes = ChatTemplate.render, []
    monkeypatch.setattr(
        ChatTemplate, "render", lambda t, v: sizes.append(len(v["messages"])) or render(t, v)
    )
    chat = engine.conversation(max_context=128, overflow=SlidingWindow())
    for _ in range(40):
        chat.send("Hi", **saying("ok")).result()
    assert max(sizes[-20:]) <= 9


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_goes_on_past_max_context(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind), n_ctx=256)
    options = {"max_context": 256, "overflow": SlidingWindow(), "logit_bias": {97: 5}, **ENDLESS}
    replies = [engine.complete([n] * 20, max_tokens=700, **options) for n in range(2)]
    for reply in replies:
        usage = reply.result().usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.dropped_tokens) == (
            20,
            700,
            516,
        )


def long_chat(engine, turns, **options):
    chat = engine.conversation(**{"system": "Be brief.", "max_context": 300, **options})
    for turn in range(turns):
        chat.send(f"What about number {turn}?", **saying("Fine.")).result()
    return chat


@pytest.mark.parametrize("back", [1, 2, 3, 4])
@pytest.mark.parametrize("policy", [DropOldTurns(0.01), SlidingWindow(0.1)], ids=repr)
def test_a_message_that_replaces_a_dropped_one_is_whole(engine, policy, back):
    chat = long_chat(engine, 5)
    chat.compact(policy)
    chat.rewind(back)
    again = f"What about number {5 - back}?"
    assert seen(engine, chat, "send", again).endswith(f"{again}<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("back", [1, 2, 3])
def test_a_short_rewind_keeps_the_drops_in_later_turns_too(engine, back):
    chat = long_chat(engine, 20, overflow=KeyDiff())
    chat.rewind(back)
    for _ in range(3):
        assert chat.send("?", max_tokens=1).result().usage.prompt_tokens < 330


def test_an_option_that_changes_the_head_of_the_prompt_is_obeyed_after_a_drop(open_engine):
    engine = open_engine(chat_template="Effort: {{ effort }}." + CHATML)
    chat = long_chat(engine, 20, overflow=DropOldTurns())
    assert seen(engine, chat, "send", "?", chat_template_kwargs={"effort": 9}).startswith(
        "Effort: 9."
    )


def test_a_system_text_that_the_template_moves_to_the_last_turn_stays(open_engine):
    engine = open_engine(chat_template=real_template("mistralai-Mistral-Nemo-Instruct-2407.jinja"))
    chat = long_chat(engine, 3, max_context=200, overflow=DropOldTurns())
    assert seen(engine, chat, "send", "9" * 120) == f"<s>[INST]Be brief.\n\n{'9' * 120}[/INST]"


def test_a_policy_that_reads_keys_is_asked_once_there_are_some_and_loses_no_unread_token(engine):
    def by_length(view):
        return np.argsort(np.linalg.norm(view.keys[0], axis=(1, 2)))[:16]

    result = engine.complete(
        random_tokens(60), max_context=32, overflow=by_length, max_tokens=1
    ).result()
    assert result.usage.dropped_tokens == 32


def test_a_fork_that_is_made_during_a_reply_keeps_its_kv_when_that_reply_drops(engine):
    chat = long_chat(engine, 12, overflow=SlidingWindow())
    idle(engine)
    with held(engine):
        reply, twin = chat.send("?", max_tokens=300, **ENDLESS), chat.fork()
    assert reply.result().usage.dropped_tokens > 0
    assert twin.send("!", max_tokens=1).result().usage.cached_tokens > 140


def test_penalties_count_the_tokens_that_are_left(engine):
    checked = []

    def check(ids, logits):
        checked.append(set(np.flatnonzero(logits[:200] < 150)) == set(ids[-5:]))
        return logits

    bias = {"logit_bias": dict.fromkeys(range(200), 200), "repeat_penalty": 9, "penalty_last_n": 5}
    window = {"max_context": 16, "overflow": SlidingWindow(), "max_tokens": 60}
    engine.complete([1] * 9, logits_processor=check, **bias, **window).result()
    assert checked == [True] * 60


def test_the_system_text_and_last_turn_stay_and_a_call_keeps_its_result(engine):
    call = {"role": "assistant", "content": "call", "tool_calls": [{"function": {"name": "f"}}]}
    old = [user("old"), call, {"role": "tool", "content": "old result"}, assistant("done")]
    chat = engine.conversation(
        [*old, user("new"), call], system="S", max_context=256, overflow=DropOldTurns()
    )
    with pytest.raises(ContextOverflowError, match="only 256 fit"):
        chat.send({"role": "tool", "content": "9" * 300}).result()
    text = seen(engine, chat, "send", {"role": "tool", "content": "9" * 70})
    starts = [part.split("\n")[1][:4] for part in text.split("<|im_start|>")[1:-1]]
    assert (starts, text.count("9")) == (["S<|i", "new<", "call", "<too"], 70)


def test_compacting_harms_neither_a_fork_nor_the_exact_cache(engine):
    chat = engine.conversation([user("a" * 150), assistant("b" * 150)])
    expected = chat.fork().send("?", **SCORED).result()
    for _ in range(2):
        twin, before = chat.fork(), chat.token_count
        dropped = chat.compact(lambda view: range(0, len(view.tokens), 2))
        assert dropped == (before - len(header := engine.tokenize("<|im_start|>user\n"))) // 2
        assert (chat.token_count, twin.token_count) == (before - dropped, before)
        assert seen(engine, chat.fork(), "send", "?").count(f"{engine.detokenize(header)}?") == 1
        result = twin.send("?", **SCORED).result()
        assert result.usage.cached_tokens >= before - len(header)
        assert_same(result, expected)
        expected = chat.fork().send("?", **SCORED).result()
    resident = chat._inner._drops.token_map.tokens
    assert engine.prefill(resident).result().usage.cached_tokens < 3


def test_a_drop_survives_a_save_a_rewind_and_the_loss_of_its_kv(open_engine, tmp_path):
    chat = open_engine().conversation(system="S", max_context=200, overflow=KeyDiff(keep=0.6))
    for turn in range(12):
        chat.send(f"Turn {turn}?", **saying("Reply.")).result()
    path = chat.save(tmp_path / "chat")
    again = (engine := open_engine()).load_conversation(path)
    assert (again.token_count, engine.stats().decoded_tokens) == (chat.token_count, 0)
    assert_same(again.fork().send("?", **SCORED).result(), chat.send("?", **SCORED).result())
    text = seen(engine, again.fork(), "send", "?")
    engine.reset()
    assert seen(engine, again.fork(), "send", "?") == text
    assert again.fork().send("x" * 300, max_tokens=1).result().usage.dropped_tokens > 0
    again.rewind(11)
    assert seen(engine, again, "send", "?") == seen(
        engine, engine.conversation(again.messages[:3]), "send", "?"
    )


@pytest.mark.parametrize(
    "indices",
    [[], [-1], [999], [1, 1], [0.5], None, np.ones(9, bool), iter(int, 1)],
    ids=lambda kept: repr(kept).partition(" at 0x")[0],
)
def test_bad_indices_get_an_error_and_change_nothing(engine, indices):
    chat = engine.conversation([user("a" * 50), assistant("b")])
    before = chat.token_count
    with pytest.raises(InvalidRequestError, match="from 0 to"):
        chat.compact(lambda view: indices)
    idle(engine)
    assert chat.send("?", max_tokens=1).result().usage.cached_tokens == before


def test_a_slow_policy_holds_up_no_stream_and_can_be_cancelled(engine):
    entered, leave, views = threading.Event(), threading.Event(), []

    def slow(view):
        views.append(view)
        entered.set()
        leave.wait()
        return [0]

    reply = engine.complete([1] * 10, max_context=16, overflow=slow, **ENDLESS)
    until(entered.is_set)
    assert engine.complete([2], max_tokens=20, **ENDLESS).result().usage.completion_tokens == 20
    assert engine.complete(
        [3] * 40, max_context=16, overflow=SlidingWindow(), max_tokens=1
    ).result()
    reply.cancel()
    assert reply.result().finish_reason == "cancelled"
    engine.close()
    leave.set()
    with pytest.raises(InvalidRequestError, match="moved on"):
        views[0].keys[0]


def test_a_policy_that_cannot_work_says_why(open_engine, tiny_model):
    engine = open_engine(tiny_model("mamba"))
    for policy, words in [
        (DropOldTurns(), "needs messages"),
        (KeyDiff(), "keys"),
        (SnapKV(), "attention"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            engine.complete([1] * 40, max_context=32, overflow=policy).result()
    for call in (
        lambda: engine.chat("a", overflow=KeyDiff),
        lambda: KeyDiff(keep=2),
        lambda: RKV(window=0),
    ):
        with pytest.raises(InvalidRequestError):
            call()
    stubborn = {"max_context": 32, "overflow": lambda view: range(len(view.tokens)), **ENDLESS}
    assert engine.complete([1] * 9, **stubborn).result().finish_reason == "length"


@pytest.mark.parametrize("turns", [3, 12])
@pytest.mark.parametrize("back", [1, 2, 3])
def test_a_rewound_chat_is_saved_with_the_drops_that_it_has(engine, tmp_path, turns, back):
    chat = engine.conversation(system="S")
    for turn in range(turns):
        chat.send(f"Turn {turn}?", **saying("Reply.")).result()
        chat.compact(SlidingWindow(keep=0.5))
    chat.rewind(back)
    again = engine.load_conversation(chat.save(tmp_path / "chat"))
    twice = engine.load_conversation(again.save(tmp_path / "again"))
    assert again.token_count == twice.token_count == chat.token_count
    assert seen(engine, again, "send", "?") == seen(engine, chat, "send", "?")
