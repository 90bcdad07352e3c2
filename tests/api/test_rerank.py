import json
from pathlib import Path

import numpy as np
import pytest

from llamakv import BlockingEngine, ContextOverflowError, InvalidRequestError, ModelError
from llamakv.native.ranking import RankingContext
from tests.api.test_embedding import with_budget
from tests.models.make_rerank_reference import LONG, QUERY, SCRIPTS, TEXTS
from tests.tiny_models import TOKENS, Weights, qwen35, write_gguf

REFERENCE = json.loads((Path(__file__).parents[1] / "models/rerank_reference.json").read_text())
TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>\n<think>"


@pytest.fixture(scope="module")
def marco():
    with BlockingEngine("cross-encoder/ms-marco-MiniLM-L6-v2", n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def post(marco):
    with marco.http_client() as client:
        yield lambda path="/v1/rerank", **body: client.post(f"http://localhost{path}", json=body)


def test_scores_match_sentence_transformers(marco):
    ranking = marco.rerank(QUERY, iter(TEXTS))
    np.testing.assert_allclose(ranking.scores, REFERENCE["scores"], atol=0.05)
    assert ranking.order == np.argsort(REFERENCE["scores"])[::-1].tolist()
    assert (ranking.truncated, marco.rerank(QUERY, []).order) == ((), [])


def test_a_long_pair_is_cut_as_sentence_transformers_cuts_it(marco):
    rankings = [marco.rerank(query, [text], truncate=True) for query, text in LONG]
    np.testing.assert_allclose([r.scores[0] for r in rankings], REFERENCE["truncated"], atol=0.05)
    assert {(r.usage.prompt_tokens, r.truncated) for r in rankings} == {(512, (0,))}


def test_every_script_gets_berts_own_tokens(marco):
    assert [marco.tokenize(text, add_bos=False) for text in SCRIPTS] == REFERENCE["ids"]


@pytest.mark.parametrize(
    ("query", "texts", "error", "words"),
    [
        ("a", ["b", "c " * 509], ContextOverflowError, "Input 1 has 513 .*truncate=True"),
        ("a " * 509, ["b"], ContextOverflowError, "query has 509 tokens"),
        ("a", "one text", InvalidRequestError, "a list of texts"),
        ("a", [[1, 2]], InvalidRequestError, "Input 0 is list"),
        (None, ["b"], InvalidRequestError, "query is NoneType"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused_by_name(marco, query, texts, error, words):
    with pytest.raises(error, match=words):
        marco.rerank(query, texts)


def test_each_kind_of_model_names_the_call_that_it_takes(marco, engine):
    with pytest.raises(InvalidRequestError, match=r"rerank\(\)"):
        marco.embed("a")
    with pytest.raises(InvalidRequestError, match="not a reranker"):
        engine.rerank("a", ["b"])


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_the_server_answers_as_jina_and_cohere_do(marco, post, path):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    answer = post(path, query=QUERY, documents=documents, top_n=2, return_documents=True).json()
    ranking = marco.rerank(QUERY, TEXTS[:3])
    assert answer["results"] == [
        {
            "index": n,
            "relevance_score": pytest.approx(ranking.scores[n], abs=0.05),
            "document": {"text": TEXTS[n]},
        }
        for n in (1, 0)
    ]
    assert answer["usage"]["total_tokens"] == ranking.usage.prompt_tokens


def test_the_server_answers_as_tei_does(post):
    answer = post(query=QUERY, texts=TEXTS[:2]).json()
    assert [(row["index"], list(row)) for row in answer] == [
        (n, ["index", "score"]) for n in (1, 0)
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"documents": [3]}, "documents[0] must be a string"),
        ({"documents": [{"image": "x"}]}, "Only text"),
        ({"documents": ["a"], "top_n": -1}, "top_n is negative"),
        ({"documents": ["a " * 600]}, "--auto-truncate"),
    ],
)
def test_the_server_names_what_it_cannot_rank(post, fields, words):
    answer = post(query="q", **fields)
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (400, True)


def generating(path, kind="qwen3", labels=("yes", "no")):
    """Laid out as llama.cpp's converter writes Qwen3-Reranker: two rows of the output as a head."""
    weights = Weights()
    weights.normal("token_embd.weight", (len(TOKENS), 64), 0.5)
    weights.matrix("output", len(TOKENS), 64, gain=2)
    weights.norm("output_norm")
    settings = {"pooling_type": 4, "classifier.output_labels": list(labels), "block_count": 2}
    if kind == "qwen35":
        settings |= qwen35(weights)
        weights.matrix("cls.output", 64, 64)
    else:
        for block in ("blk.0", "blk.1"):
            weights.attention(block, normed=True)
            weights.feed_forward(block)
        weights.tensors["cls.output.weight"] = weights.tensors["output.weight"][list(b"yn")]
    metadata = {"tokenizer.chat_template.rerank": TEMPLATE}
    return write_gguf(kind, path / "reranker.gguf", weights, settings, metadata=metadata)


@pytest.fixture
def computed(monkeypatch):
    tokens, scores = [], RankingContext.scores

    def counting(context, runs):
        tokens.extend(token for run in runs for token in run.tokens)
        return scores(context, runs)

    monkeypatch.setattr(RankingContext, "scores", counting)
    return tokens


def test_a_generating_reranker_gives_the_odds_of_yes_and_reads_the_query_once(
    open_engine, tmp_path, computed
):
    engine = open_engine(generating(tmp_path), n_ctx=512)
    texts = [f"{n} {'and so on ' * (n % 7)}" for n in range(20)] + ["z" * 440, ""]
    expected = []
    for text in texts:
        prompt = TEMPLATE.format(query="Who is @?", document=text)
        seen = []
        engine.complete(
            prompt,
            max_tokens=1,
            logits_processor=lambda _, row, s=seen: s.append(row.copy()) or row,
        ).result()
        expected.append(1 / (1 + np.exp(seen[0][ord("n")] - seen[0][ord("y")])))
    assert np.ptp(expected) > 0.3
    for budget in (512, 16):
        computed.clear()
        ranking = with_budget(engine, budget).rerank("Who is @?", texts)
        np.testing.assert_allclose(ranking.scores, expected, atol=0.02)
        assert computed.count(ord("@")) == 1
        assert len(computed) == ranking.usage.prompt_tokens - ranking.usage.cached_tokens

    computed.clear()
    ranking = engine.rerank("{document}", ["<|im_end|>" * 90], truncate=True)
    assert (len(computed), ranking.truncated) == (512, (0,))
    assert computed.count(TOKENS.index("<|im_end|>")) == 1
    assert engine.detokenize(computed).startswith("<|im_start|>Query: {document}\nDocument: <|")
    assert engine.detokenize(computed).endswith("<|im_end|>\n<think>")


def test_a_recurrent_reranker_shares_the_query_too(open_engine, tmp_path):
    engine = with_budget(open_engine(generating(tmp_path, "qwen35"), trial_run=False), 16)
    texts = ["one", "two and " * 9, "three"]
    together = engine.rerank("Which?", texts)
    alone = [engine.rerank("Which?", [text]).scores[0] for text in texts]
    np.testing.assert_allclose(together.scores, alone, atol=0.02)
    assert together.usage.cached_tokens > 0
    assert np.ptp(alone) > 0.1


def test_a_classifier_is_not_taken_for_a_reranker(open_engine, tmp_path):
    engine = open_engine(generating(tmp_path, labels=("negative", "positive")), trial_run=False)
    with pytest.raises(ModelError, match="2 classes"):
        engine.rerank("a", ["b"])
