"""Reranking, in the shape that Jina and Cohere share, and in that of Hugging Face's TEI."""

from collections.abc import Sequence
from typing import Any

from llamakv.protocol.embeddings import MAX_INPUTS, read_truncate
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json, new_id


class RerankRequest:
    """The body of a rerank request, and the shape of its answer."""

    def __init__(self, body: Fields) -> None:
        self._tei = "texts" in body.left and "documents" not in body.left
        name = "texts" if self._tei else "documents"
        self.query = _text(body, "query", body.need("query", (str, dict)))
        given = body.need(name, list)
        if len(given) > MAX_INPUTS:
            raise body.error(name, f"has {len(given):,} texts. Send at most {MAX_INPUTS:,}.")
        self.texts = [_text(body, f"{name}[{n}]", each) for n, each in enumerate(given)]
        self._count = body.take("top_n", int, body.take("top_k", int))
        if self._count is not None and self._count < 0:
            raise body.error("top_n", "is negative. Leave it out to get every text.")
        self._echoes = body.take("return_text" if self._tei else "return_documents", bool, False)
        self.truncate = read_truncate(body, "max_tokens_per_doc")
        body.refuse("rank_fields", "Send each document as its text.", unless=[["text"]])
        body.hint("raw_scores", "Scores are always the model's own.", unless=[True])
        body.ignore("user")

    def answer(
        self, scores: Sequence[float], order: Sequence[int], report: Json, model: str
    ) -> Any:
        results = [self._result(index, scores[index]) for index in order[: self._count]]
        if self._tei:
            return results
        return {
            "id": new_id("rerank-"),
            "object": "list",
            "model": model,
            "results": results,
            **report,
        }

    def _result(self, index: int, score: float) -> Json:
        text = {"text": self.texts[index]} if self._echoes else {}
        if self._tei:
            return {"index": index, "score": score, **text}
        return {"index": index, "relevance_score": score, **({"document": text} if text else {})}


def _text(body: Fields, name: str, given: object) -> str:
    if isinstance(given, str):
        return given
    if not isinstance(given, dict):
        raise body.error(name, "must be a string, or an object with a text.")
    item = body.adopt(given, name)
    item.refuse("image", "Only text is ranked.")
    text: str = item.need("text", str)
    return text
