"""The engines that help to search a set: one that embeds, and one that reranks."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from llamakv.api.engine import Engine, port_of
from llamakv.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from llamakv.api.documents.index import Vectors

# Of a long message the end counts: the question usually follows any text that was pasted.
_QUERY_CHARACTERS = 1000


@dataclass(frozen=True, slots=True)
class SearchModels:
    """Either may be missing. What is too long for one is cut for it, but never in the prompt."""

    embedder: Engine | None
    reranker: Engine | None

    @classmethod
    def checked(cls, embedder: object, reranker: object) -> Self:
        return cls(_engine("embedder", embedder), _engine("reranker", reranker))

    async def embedder_digest(self) -> str | None:
        """Covers all that shapes a passage's vector."""
        if self.embedder is None:
            return None
        port = port_of(self.embedder)
        prompt = port.facts.framing.prompt("document")
        return hashlib.sha256(await port.model_digest() + prompt.encode()).hexdigest()

    async def embed_passages(self, texts: list[str]) -> "Vectors":
        assert self.embedder is not None
        return (await self.embedder.embed(texts, truncate=True, input_type="document")).vectors

    async def embed_query(self, text: str) -> "Vectors":
        assert self.embedder is not None
        query = text[-_QUERY_CHARACTERS:]
        embedded = await self.embedder.embed(query, truncate=True, input_type="query")
        vector: Vectors = embedded.vectors[0]
        return vector

    async def rerank(self, query: str, texts: list[str]) -> list[float]:
        assert self.reranker is not None
        ranking = await self.reranker.rerank(query[-_QUERY_CHARACTERS:], texts, truncate=True)
        return ranking.scores


def _engine(role: str, given: object) -> Engine | None:
    if given is None:
        return None
    engine = getattr(given, "_inner", given)  # A blocking engine's.
    if not isinstance(engine, Engine):
        raise InvalidRequestError(
            f"{role} is {given!r:.60}. Open the model as an Engine or a BlockingEngine, and pass "
            "that."
        )
    scores_pairs = port_of(engine).facts.scores_pairs
    if scores_pairs and role == "embedder":
        raise InvalidRequestError("The embedder scores pairs of texts. Pass it as the reranker.")
    if not scores_pairs and role == "reranker":
        raise InvalidRequestError(
            "The reranker has no head that scores pairs of texts. Choose one that has, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return engine
