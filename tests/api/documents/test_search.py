import gc
import threading
import weakref

import anyio
import pytest

from llamakv import (
    BlockingEngine,
    BusyError,
    ContextOverflowError,
    DropOldTurns,
    Engine,
    EngineClosedError,
    InvalidRequestError,
)
from llamakv.api.documents import search
from llamakv.api.documents.ordering import cached_first
from tests.api.documents.samples import FACTS, filler, found, searched
from tests.api.test_documents import SCORED, assert_same, seen
from tests.engines import check_cache, held, until
from tests.media import user
from tests.tiny_projectors import picture

SHEDS = {
    f"{colour}.md": f"The {colour} shed holds {thing}. " + "It was painted last year. " * 3
    for colour, thing in (("red", "rakes"), ("green", "spades"), ("blue", "hoses"))
}


@pytest.fixture(scope="module")
def shared(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1, n_ctx=2048) as engine:
        yield engine
        check_cache(engine)


@pytest.fixture
def gate(monkeypatch):
    """Searches wait until it is set."""
    event, rank = threading.Event(), search.rank

    async def waiting(*arguments):
        event.wait()
        return await rank(*arguments)

    monkeypatch.setattr(search, "rank", waiting)
    yield event
    event.set()


def order_in(prompt):
    return [part.partition('"')[0] for part in prompt.split('<document name="')[1:]]


def test_the_sources_are_the_passages_in_the_prompt_best_first(shared):
    manual = "Cover.\f\f" + "Pumps need oil. " * 30 + "Smoke calms the bees.\f"
    docs = searched(shared, texts=FACTS | {"manual.pdf": manual}, cache=False)
    result = docs.ask("Who keeps bees?").result()
    assert [(s.document, s.page) for s in result.sources] == [("bees.md", None), ("manual.pdf", 3)]
    assert result.sources[0].score > result.sources[1].score > 0
    assert all(docs.texts[s.document][s.start : s.end] == s.text for s in result.sources)
    prompt = shared.detokenize(prompt_ids(docs, "Who keeps bees?"))
    assert order_in(prompt) == ["bees.md", "manual.pdf"]
    assert f'page="3">\n{result.sources[1].text}\n</document>\n\nWho keeps bees?' in prompt


def prompt_ids(docs, question):
    prompts = []
    docs.ask(
        question, logits_processor=lambda ids, logits: [prompts.append(ids), logits][1]
    ).result()
    return prompts[0].tolist()


def test_a_question_is_never_query_syntax(shared):
    docs = searched(shared)
    for question in ['"bees', "bees NOT Marta", "text: bees* (", "NEAR(bees", "-bees ^", "bees\0"]:
        assert found(docs, question) == ["bees.md"]
    assert found(docs, "?!") == found(docs, "zebra") == []
    assert found(docs, [{"role": "user", "content": [{"type": "text", "text": "wifi"}]}]) == [
        "wifi.md"
    ]


def test_words_are_found_in_any_script_and_spelling(shared):
    cases = {
        "蜜蜂在哪里": "玛尔塔在温室后面养蜜蜂。",
        "猫": "黒い猫が寝ています。",
        "ผึ้งอยู่ที่ไหน": "มาร์ตาเลี้ยงผึ้งหลังเรือนกระจก",
        "꿀벌은": "마르타는 꿀벌을 키운다.",
        "मधुमक्खी": "मार्टा मधुमक्खी पालती है।",
        "ПЧЁЛЫ": "Там живут пчёлы.",
        "cafe": "Le cafe\u0301 est ouvert.",
        "offices": "The o\ufb03ce is shut.",
        "reimbursement": "Ask for reim\xadbursement.",
        "accommodation": "Book accommo-dation early.",
        "indemnification": "INDEM-NIFICATION applies.",
        "wifi": "Join the Wi-Fi.",
        "ΟΔΟΣ": "Αυτή είναι η οδός.",
        "HAUPTSTRASSE": "Sie wohnt in der Hauptstraße.",
        "елка": "Ёлка стоит в углу.",
        "Lodz": "Łódź leży w Polsce.",
        "الكتاب": "قَرَأْتُ الْكِتَابَ",
    }
    docs = searched(shared, texts={f"{n}": text for n, text in enumerate(cases.values())})
    assert [found(docs, question) for question in cases] == [[f"{n}"] for n in range(len(cases))]


def test_passages_fit_their_limit_and_lose_nothing(shared):
    texts = {
        "solid": "7" * 66_000,
        "wide": "蜜蜂🐝" * 900,
        "a.md": "# A\n\n> b\n" * 99,
    }
    index = searched(shared, texts=texts)._inner._contents.index
    for document in index.documents.values():
        parts = [document.text[start:end] for start, end in document.spans]
        assert "".join("".join(parts).split()) == "".join(document.text.split())
        assert max(len(shared.tokenize(part, add_bos=False)) for part in parts) <= 256


def test_as_many_passages_are_sent_as_are_asked_for_and_fit(shared):
    texts = {f"{n}.md": f"Hive {n} has bees. " * 10 for n in range(30)}
    assert len(found(searched(shared, texts=texts), "bees")) == 5
    docs = searched(shared, texts=texts, passages=30)
    result = docs.ask("bees").result()
    assert (5 < len(result.sources) < 30, result.usage.prompt_tokens <= 2048 - 256) == (True, True)
    with pytest.raises(ContextOverflowError):
        docs.ask("bees " + "7" * 1800).result()
    copies = dict.fromkeys("ab", "Bees are kept. " * 15)
    assert len(found(searched(shared, texts=copies), "bees")) == 1


def test_changes_reach_the_search(shared):
    docs = searched(shared)
    docs.add("bees.md", "Olaf has the wasps.")
    docs.remove("wifi.md")
    assert [found(docs, word) for word in ("Marta", "wasps", "wifi")] == [[], ["bees.md"], []]


def test_the_longest_cached_run_goes_first_and_the_rest_by_rank():
    def cache(*prompts):
        return lambda run: len(run) * any(p.startswith("".join(run)) for p in prompts)

    assert "".join(cached_first("abcde", cache("ax", "db", "dcez"))) == "dceab"
    assert "".join(cached_first("abc", cache("xa"))) == "abc"
    assert "".join(cached_first("abc", cache("b", "c"))) == "bac"
    lookups = []
    order = cached_first(range(100), lambda run: lookups.append(run) or int(run[-1] > 50))
    assert (sorted(order), len(lookups)) == ([*range(100)], 64)


def test_a_question_may_have_media(pair, open_engine, tmp_path):
    docs = searched(engine := open_engine(pair(), n_ctx=2048))
    plain, shown = (docs.ask(user(*parts, "greenhouse")).result() for parts in ([], [picture()]))
    assert (shown.sources, len(shown.sources)) == (plain.sources, 2)
    assert shown.usage.prompt_tokens == plain.usage.prompt_tokens + 36
    (chat := docs.conversation()).send(user("bees", picture())).result()
    assert engine.load_conversation(chat.save(tmp_path / "chat")).token_count == chat.token_count


@pytest.mark.parametrize("tier", ["pool", "ram", "disk", "coming"])
def test_passages_follow_the_order_of_a_cached_prompt(open_engine, tmp_path, tier):
    options = {"n_ctx": 2048, "cache_dir": tmp_path if tier == "disk" else None}
    docs = searched(engine := open_engine(**options), texts=SHEDS)
    if tier == "coming":
        with held(engine):
            replies = [docs.ask("shed rakes"), docs.ask("shed hoses", **SCORED)]
        result = replies[1].result()
    else:
        docs.ask("shed rakes").result()
        if tier == "ram":
            engine.complete("7" * 2040, max_tokens=1).result()
        if tier == "disk":
            engine.close()
            docs = searched(engine := open_engine(**options), texts=SHEDS)
        result = docs.ask("shed hoses", **SCORED).result()
        assert result.cache.tier == tier
    assert result.sources[0].document == "blue.md"
    assert result.usage.prompt_tokens - result.usage.cached_tokens < 30
    prompt = prompt_ids(docs, "shed hoses")
    assert order_in(engine.detokenize(prompt))[0] == "red.md"
    assert_same(result, engine.complete(prompt, cache=False, **SCORED).result())


def test_what_was_reset_or_is_another_tenants_sets_no_order(shared):
    ours, theirs = (searched(shared, texts=SHEDS, cache_salt=salt) for salt in "ab")
    theirs.ask("shed spades").result()
    ours.ask("shed rakes").result()
    shared.reset(cache_salt="a")
    assert order_in(shared.detokenize(prompt_ids(ours, "shed hoses")))[0] == "blue.md"


def test_a_conversation_searches_at_each_turn_and_sends_no_passage_twice(shared, tmp_path):
    chat = searched(shared).conversation()
    first = chat.send("Marta?").result()
    second = chat.send("Greenhouse lunch?").result()
    assert [s.document for s in second.sources] == ["lunch.md", "bees.md"]
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
    assert found(chat.fork(), "Wifi?", "send") == ["wifi.md", "lunch.md", "bees.md"]
    assert [m["content"] for m in chat.messages[::2]] == ["Marta?", "Greenhouse lunch?"]
    loaded = shared.load_conversation(chat.save(tmp_path / "chat"))
    assert loaded.token_count == chat.token_count
    chat.rewind()
    assert found(chat, "Wifi?", "send") == ["wifi.md", "bees.md"]
    chat = searched(shared, max_tokens=None).conversation()
    chat.send("Marta?", max_tokens=1).result()
    assert order_in(seen(shared, chat, "send", "Greenhouse lunch?")) == ["bees.md", "lunch.md"]


def test_a_passage_that_was_dropped_is_sent_again(shared):
    docs = searched(shared, texts=SHEDS, max_tokens=None)
    chat = docs.conversation(max_context=512, overflow=DropOldTurns())
    for thing, name in [("rakes", "red.md"), ("spades", "green.md"), ("hoses", "blue.md")] * 3:
        assert order_in(seen(shared, chat, "send", thing)).count(name) >= 1


def test_a_search_holds_a_place_in_the_queue_and_nobody_else_up(open_engine, gate):
    docs = searched(engine := open_engine(n_ctx=2048, parallel=1, max_queue=2))
    replies = [docs.ask("bees"), docs.ask("wifi")]
    assert engine.chat("Hi", max_tokens=1).result().usage.completion_tokens == 1
    replies.append(docs.ask("lunch"))
    with pytest.raises(BusyError):
        docs.ask("bees")
    replies[1].cancel()
    engine.reset()
    gate.set()
    assert [len(reply.result().sources) for reply in replies] == [1, 0, 1]
    until(lambda: engine.stats().used_cells == 0)  # They were asked before the reset.


def test_closing_fails_a_question_that_is_being_searched(open_engine, gate):
    reply = searched(engine := open_engine(n_ctx=2048)).ask("bees")
    engine.close()
    with pytest.raises(EngineClosedError):
        reply.result()


def test_a_failed_search_fails_its_question_and_leaves_no_turn(shared, monkeypatch):
    chat = searched(shared).conversation()
    with monkeypatch.context() as patch:
        patch.setattr(search, "rank", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            chat.send("bees").result()
    assert (chat.messages, found(chat, "wifi", "send")) == ([], ["wifi.md"])


def test_a_set_that_is_dropped_is_freed(shared):
    docs = searched(shared)
    docs.ask("bees").result()
    searcher = weakref.ref(docs._inner._searcher)
    del docs
    until(lambda: (gc.collect(), searcher() is None)[1])


@pytest.mark.anyio
async def test_a_cancelled_change_leaves_the_search_as_it_was(tiny_model, monkeypatch):
    async with Engine(tiny_model(), n_threads=1, n_ctx=2048) as engine:
        docs = await engine.documents(max_tokens=1)
        await docs.sync(filler() | FACTS)
        words, leave = docs._contents.index.words, threading.Event()
        keep_only, kept = words.keep_only, threading.Event()
        monkeypatch.setattr(words, "keep_only", lambda n: (keep_only(n), kept.set(), leave.wait()))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(docs.add, "bees.md", "Olaf has the wasps.")
            await anyio.to_thread.run_sync(kept.wait)
            tasks.cancel_scope.cancel()
        leave.set()
        assert [len((await docs.ask(word)).sources) for word in ("Marta", "wasps")] == [1, 0]


def test_mistakes_are_named(shared):
    for options, words in [({"embedder": "a/b"}, "Open the model"), ({"passages": 0}, "1 to 100")]:
        with pytest.raises(InvalidRequestError, match=words):
            shared.documents(**options)
    with pytest.raises(InvalidRequestError, match="'content'"):
        searched(shared).ask([{"role": "user"}]).result()


def test_a_saved_index_is_used_and_holds_no_word_of_a_removed_text(shared, tmp_path, monkeypatch):
    docs = searched(shared, tmp_path / "set")
    assert b"tulip42" in docs.save().read_bytes()
    docs.remove("wifi.md")
    assert b"ulip42" not in docs.save().read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("llamakv.api.documents.passages.split", None)
        patch.setattr("llamakv.api.documents.words._rows", None)
        again = shared.documents(docs.path, create=False)
        assert again.rebuilt is None
        assert again.ask("greenhouse").result().sources == docs.ask("greenhouse").result().sources
    again.add("bees.md", "Olaf has the wasps.")
    assert (found(again, "Marta"), found(again, "wasps")) == ([], ["bees.md"])


@pytest.mark.parametrize("fault", ["cut", "flip", "context", "terms"])
def test_an_index_of_no_use_is_made_again(shared, tmp_path, monkeypatch, fault):
    data = bytearray((path := searched(shared).save(tmp_path / "set")).read_bytes())
    data[-5000] ^= fault == "flip"
    path.write_bytes(data[: -5000 if fault == "cut" else None])
    if fault == "terms":
        monkeypatch.setattr("llamakv.api.documents.stored.SCHEME", "another")
    docs = shared.documents(path, max_context=1024 if fault == "context" else None)
    causes = {"context": "it was saved with a larger context", "terms": None}
    assert docs.rebuilt == causes.get(fault, "its index is damaged")
    assert found(docs, "Marta") == ["bees.md"]


def test_a_saved_set_that_no_longer_fits_is_searched(shared, tmp_path):
    docs = shared.documents(max_tokens=1)
    docs.sync(FACTS | filler(1, 20))
    again = shared.documents(docs.save(tmp_path / "set"), max_context=1024)
    assert (docs.searched, again.searched, found(again, "Marta")) == (False, True, ["bees.md"])
