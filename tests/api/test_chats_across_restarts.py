"""What a chat leaves in the lasting tiers: few checkpoints, and the ids of its replies."""

import pytest

from llamakv.cache.tiers.disk import DiskStore
from llamakv.cache.tiers.keys import end_of, is_checkpoint
from llamakv.worker.tiering.replies import StoredReplies
from tests.api.test_reuse import END, say
from tests.api.test_tiers import SYSTEM, Own, computed, tier  # noqa: F401
from tests.engines import forcing
from tests.prompt.test_chat import QWEN3, real_template, user

UNUSUAL = "hello the user"
"""It is said byte by byte, which the tokenizer would not do."""
TEMPLATES = {
    "kept": lambda: {},
    "rewritten": lambda: {"chat_template": real_template(QWEN3), "defaults": {"thinking": False}},
}


def checkpoints(folder):
    store = DiskStore(folder, 0)
    ends = sorted(end_of(chunk) for chunk, _ in store.everything() if is_checkpoint(chunk))
    store.close()
    return ends


def go_on(engine, history, text, **options):
    history.append(user(text))
    result = say(engine, history, UNUSUAL, **options)
    history += result.messages
    return result


@pytest.mark.parametrize("template", TEMPLATES)
def test_chats_keep_only_their_last_turns_checkpoints_and_recompute_no_more(
    open_engine, tiny_model, tmp_path, template
):
    def open_hybrid(**options):
        return open_engine(tiny_model("qwen35"), **TEMPLATES[template](), **options)

    def four_turns(engine):
        chats = [[] for _ in range(4)]
        for turn in range(4):
            for n, chat in enumerate(chats):
                go_on(engine, chat, f"{n}: question {turn}", system=SYSTEM)
        return chats

    def afterwards(engine, chats):
        """The last reply again, a next turn, and a new chat."""
        asked = [chats[0][:-1], [*chats[1], user("More")], [user("New")]]
        return [computed(say(engine, messages, "ok", system=SYSTEM)) for messages in asked]

    with open_hybrid(cache_dir=tmp_path) as engine:
        chats = four_turns(engine)
    assert len(checkpoints(tmp_path)) == 1 + 4 * 2
    never_closed = open_hybrid(n_seq_max=64)
    expected = afterwards(never_closed, four_turns(never_closed))
    assert afterwards(open_hybrid(cache_dir=tmp_path), chats) == expected


def test_a_chat_that_restarts_at_every_turn_leaves_no_more(open_engine, tiny_model, tmp_path):
    history = []
    for turn in range(3):
        with open_engine(tiny_model("lfm2"), cache_dir=tmp_path) as engine:
            go_on(engine, history, f"Question {turn}", system=SYSTEM)
    assert len(checkpoints(tmp_path)) == 3


def test_a_long_chat_keeps_some_checkpoints_for_edits(
    open_engine, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("llamakv.cache.tiers.search._SPACING", 200)
    history = []
    with open_engine(tiny_model("lfm2"), cache_dir=tmp_path) as engine:
        for turn in range(12):
            go_on(engine, history, f"Question {turn}")
    assert 4 <= len(checkpoints(tmp_path)) <= 8
    engine = open_engine(tiny_model("lfm2"), cache_dir=tmp_path)
    result = say(engine, [*history[:20], user("Edited")], "ok")
    assert computed(result) < 260 < result.usage.prompt_tokens


def test_a_prefilled_prompts_checkpoint_outlives_the_turns_after_it(
    open_engine, tiny_model, tmp_path
):
    history = [user("An example"), {"role": "assistant", "content": "Its answer"}]
    with open_engine(tiny_model("lfm2"), cache_dir=tmp_path) as engine:
        shared = engine.prefill(history).result().usage.prompt_tokens
        for turn in range(2):
            go_on(engine, history, f"Question {turn}")
    assert checkpoints(tmp_path)[0] == shared


def test_tool_rounds_leave_the_checkpoint_that_their_turn_began_with(
    open_engine, tiny_model, tmp_path
):
    history = []
    with open_engine(tiny_model("lfm2"), cache_dir=tmp_path) as engine:
        first = go_on(engine, history, "Look it up")
        for n in range(3):
            history.append({"role": "tool", "tool_call_id": str(n), "content": "Nothing"})
            history += say(engine, history, UNUSUAL).messages
    ends = checkpoints(tmp_path)
    assert (len(ends), ends[0] < first.usage.prompt_tokens) == (4, True)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_replies_in_unusual_tokens_are_reused_by_another_engine(
    open_engine,
    tiny_model,
    kind,
    tier,  # noqa: F811
):
    name, options = tier
    history, before = [], None
    for turn in range(3):
        with open_engine(tiny_model(kind), **options) as engine:
            result = go_on(engine, history, f"Question {turn}")
        if before is not None:
            assert (result.cache.tier, result.usage.cached_tokens) == (name, before - 1)
        before = result.usage.total_tokens


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize("change", ["none", "truncated", "resumed"])
def test_a_conversations_replies_are_reused_after_a_restart(
    open_engine, tiny_model, tmp_path, kind, change
):
    def unusual():
        return {"logits_processor": forcing([*UNUSUAL.encode(), END])}

    def next_turn(engine):
        return computed(engine.conversation(messages).send("More", **unusual()).result())

    with open_engine(tiny_model(kind), cache_dir=tmp_path) as engine:
        chat = engine.conversation()
        (first := chat.send("One", **unusual())).result()
        if change == "truncated":
            first.truncate(10)
        if change == "resumed":
            chat.resume(**unusual()).result()
        for text in ("Two", "Three"):
            chat.send(text, **unusual()).result()
        messages = chat.messages
    assert next_turn(open_engine(tiny_model(kind), cache_dir=tmp_path)) < 25


def test_a_reply_that_went_on_from_a_given_start_is_reused_whole(open_engine):
    engine, begun = open_engine(), {"role": "assistant", "content": "hel"}
    first = say(engine, [user("Hi"), begun], UNUSUAL[3:], continue_final_message=True)
    history = [user("Hi"), {"role": "assistant", "content": UNUSUAL}, user("More")]
    assert say(engine, history, "ok").usage.cached_tokens == first.usage.total_tokens - 1


def test_stored_ids_stay_within_their_salt_and_go_with_its_reset(open_engine):
    store, history = Own(), []
    with open_engine(cache_store=store) as engine:
        go_on(engine, history, "Hi", cache_salt="a")

    def length(salt):
        engine = open_engine(cache_store=store)
        return engine.prefill(history, cache_salt=salt).result().usage.prompt_tokens

    assert length("a") > (usual := length("b"))
    with open_engine(cache_store=store) as engine:
        say(engine, history[:1], UNUSUAL, cache_salt="c")
        engine.reset(cache_salt="c")
        say(engine, history[:1], UNUSUAL, cache_salt="d", cache=False)
    assert length("c") == length("d") == usual


@pytest.mark.parametrize("change", ["edited", "truncated"])
def test_text_that_was_taken_out_of_a_reply_is_not_stored_again(open_engine, monkeypatch, change):
    engine, written = open_engine(cache_store=Own()), []
    chat = engine.conversation(cache_salt="a")
    (reply := chat.send("Hi", logits_processor=forcing([*b"My PIN is 4711", END]))).result()
    if change == "edited":
        chat.messages = [user("Hi"), {"role": "assistant", "content": "My PI[removed]"}]
    else:
        reply.truncate(5)
    engine.reset(cache_salt="a")
    monkeypatch.setattr(StoredReplies, "write", lambda *given: written.append(given[-1]))
    chat.send("More", logits_processor=forcing([*b"ok", END])).result()
    assert written == [[*b"My PI"], [*b"ok", END]]


def test_a_tier_that_hangs_on_stored_ids_costs_a_recompute(open_engine, monkeypatch):
    store, history = Own(), []
    with open_engine(cache_store=store) as engine:
        go_on(engine, history, "Hi")
    for module in ("link", "replies"):
        monkeypatch.setattr(f"llamakv.worker.tiering.{module}.PATIENCE_SECONDS", 0.1)
    store.open.clear()
    engine = open_engine(cache_store=store)
    assert go_on(engine, history, "More").usage.cached_tokens == 0
    assert engine.stats().tiers["own"].faults
    store.open.set()
