"""Searching with a real embedder and a real reranker."""

import pytest

from llamakv import BlockingEngine, EngineClosedError, InvalidRequestError, RequestTimeoutError
from llamakv.api.documents.models import SearchModels
from tests.api.documents.samples import EMBEDDER, FACTS, RERANKER, filler, found
from tests.engines import held

TEXTS = FACTS | filler(1, 12)
BY_MEANING = "Who makes honey?"


@pytest.fixture(scope="module")
def engine(tiny_model):
    with BlockingEngine(tiny_model(), n_threads=1, n_ctx=768, defaults={"max_tokens": 1}) as engine:
        yield engine


@pytest.fixture(scope="module")
def embedder():
    with BlockingEngine(EMBEDDER, n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker():
    with BlockingEngine(RERANKER, n_threads=1) as engine:
        yield engine


@pytest.fixture
def embedded(monkeypatch):
    """The passages that have been given to the embedder."""
    texts, embed = [], SearchModels.embed_passages
    monkeypatch.setattr(
        SearchModels, "embed_passages", lambda self, new: texts.extend(new) or embed(self, new)
    )
    return texts


def filled(engine, *arguments, **options):
    docs = engine.documents(*arguments, **options)
    docs.sync(TEXTS)
    assert docs.searched
    return docs


def test_vectors_find_what_shares_no_word_with_the_question(engine, embedder):
    docs = filled(engine, embedder=embedder)
    assert found(filled(engine), BY_MEANING) == []
    assert found(docs, BY_MEANING)[0] == "bees.md"
    assert found(docs, "tulip42")[0] == "wifi.md"


def test_an_embedders_default_timeout_fails_a_sync_and_leaves_the_set_as_it_was(engine):
    with BlockingEngine(EMBEDDER, n_threads=1, defaults={"timeout": 0.02}) as stuck:
        docs = engine.documents(embedder=stuck)
        with held(stuck), pytest.raises(RequestTimeoutError, match=r"0\.02 seconds"):
            docs.sync(TEXTS)
        assert not docs.names


def test_the_reranker_chooses_and_gives_the_scores(engine, reranker):
    question, decoy = "What time is lunch?", {"a": "Lunch time, what a lunch time it is!"}
    plain, docs = (filled(engine, reranker=given, passages=1) for given in (None, reranker))
    for each in (plain, docs):
        each.sync(TEXTS | decoy | {"lunch.md": "Lunch is served at 12:30 pm every day."})
    (source,) = docs.ask(question).result().sources
    assert (found(plain, question), source.document) == (["a"], "lunch.md")
    expected = reranker.rerank(question, [f"lunch\n{source.text}"]).scores[0]
    assert source.score == pytest.approx(expected, abs=0.05)


def test_no_passage_is_embedded_twice(engine, embedder, embedded, tmp_path):
    path = filled(engine, embedder=embedder).save(tmp_path / "set")
    embedded.clear()
    docs = engine.documents(path, embedder=embedder)
    assert (docs.rebuilt, found(docs, BY_MEANING)[0], embedded) == (None, "bees.md", [])
    docs.add("filler0.txt", TEXTS["filler0.txt"] + " More.")
    assert len(embedded) == 1

    without = engine.documents(path)
    without.add("new.md", "Owls hunt at night.")
    embedded.clear()
    docs = engine.documents(without.save(), embedder=embedder)
    assert ("embedder" in docs.rebuilt, embedded) == (True, ["new\nOwls hunt at night."])


def test_another_embedders_vectors_are_never_mixed_in(engine, embedder, embedded, tmp_path):
    path = filled(engine, embedder=engine).save(tmp_path / "set")
    first = embedded[:]
    docs = engine.documents(path, embedder=embedder)
    assert (embedded, found(docs, BY_MEANING)[0]) == (first * 2, "bees.md")


def test_a_model_in_the_wrong_role_or_closed_is_named(engine, embedder, reranker, open_engine):
    with pytest.raises(InvalidRequestError, match="Pass it as the reranker"):
        engine.documents(embedder=reranker)
    with pytest.raises(InvalidRequestError, match="no head"):
        engine.documents(reranker=embedder)
    docs = filled(engine, embedder=(closing := open_engine()))
    closing.close()
    with pytest.raises(EngineClosedError):
        docs.ask("bees").result()
