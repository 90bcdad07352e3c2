"""Rank an index's passages for a question: by words, by vectors too, and then by a reranker."""

from dataclasses import replace

from llamakv.api.documents.index import Index, titled
from llamakv.api.documents.models import SearchModels
from llamakv.api.documents.words import Hit
from llamakv.core.results import Source

_CANDIDATES = 50
_RERANKED = 20
_SHORTEST_COPY = 200
"""In a shorter passage, such as "Status: open", the document's name is half of the news."""
_FUSION_OFFSET = 60
"""Reciprocal rank fusion's usual constant."""


async def rank(index: Index, models: SearchModels, query: str, count: int) -> list[Source]:
    """The best passages, in order. Of one that several documents hold, there is one copy."""
    depth = max(_CANDIDATES, 4 * count)
    if not query.strip():
        return []
    scores = index.by_words(query, depth)
    if models.embedder is not None:
        scores = _fused(scores, index.by_vector(await models.embed_query(query), depth))
    wanted = count if models.reranker is None else max(_RERANKED, 2 * count)
    best: dict[object, Source] = {}
    for (number, place), score in scores.items():
        if len(best) < wanted:
            source = index.documents[number].source(place, score)
            is_short = len(source.text) < _SHORTEST_COPY
            best.setdefault((number, source.text) if is_short else source.text, source)
    sources = list(best.values())
    if models.reranker is not None and sources:
        judged = await models.rerank(query, [titled(s.document, s.text) for s in sources])
        sources = [replace(s, score=score) for s, score in zip(sources, judged, strict=True)]
        sources.sort(key=lambda source: -(source.score or 0))
    return sources[:count]


def _fused(*rankings: dict[Hit, float]) -> dict[Hit, float]:
    """Scores of different kinds cannot be added, but ranks can."""
    fused: dict[Hit, float] = {}
    for ranking in rankings:
        for place, hit in enumerate(ranking, 1):
            fused[hit] = fused.get(hit, 0) + 1 / (_FUSION_OFFSET + place)
    return dict(sorted(fused.items(), key=lambda item: -item[1]))
