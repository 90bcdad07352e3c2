"""The passages of a set that is too large for the context, with their words and vectors."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamakv.api.documents.passages import Span, cut
from llamakv.api.documents.words import Hit, WordTable
from llamakv.core.results import Source
from llamakv.core.waiting import in_thread
from llamakv.worker.port import Port

if TYPE_CHECKING:
    from llamakv.api.documents.models import SearchModels

Vectors = NDArray[np.float32]

_LONGEST_TITLE = 120
_PASSAGES_AT_ONCE = 512


@dataclass(frozen=True, slots=True, eq=False)
class Indexed:
    """One document, cut into passages."""

    name: str
    text: str
    spans: list[Span]
    vectors: Vectors | None = None
    """A row for each passage."""

    def search_texts(self) -> list[str]:
        return [titled(self.name, self.text[start:end]) for start, end in self.spans]

    def source(self, place: int, score: float) -> Source:
        start, end = self.spans[place]
        text = self.text
        page = text.count("\f", 0, start) + 1 if "\f" in text else None
        return Source(
            document=self.name, text=text[start:end], start=start, end=end, page=page, score=score
        )


@dataclass(frozen=True, slots=True, eq=False)
class Index:
    """A searched set at one moment. A change makes another, which shares all that is unchanged."""

    passage_tokens: int
    documents: Mapping[int, Indexed] = field(default_factory=dict)
    """By their numbers in `words`."""
    words: WordTable = field(default_factory=WordTable)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    embedder: str | None = None
    """A digest of the model and the prompt that made the vectors."""

    def by_words(self, query: str, count: int) -> dict[Hit, float]:
        return self.words.search(self.documents, query, count)

    def by_vector(self, vector: Vectors, count: int) -> dict[Hit, float]:
        """The nearest passages, in order, with their cosines."""
        held = {n: d.vectors for n, d in self.documents.items() if d.vectors is not None}
        if not held:
            return {}
        # einsum keeps to this thread, where BLAS would spin beside the model's.
        cosines = np.concatenate([np.einsum("ij,j->i", rows, vector) for rows in held.values()])
        starts = np.cumsum([0, *map(len, held.values())])
        best = np.argsort(-cosines, kind="stable")[:count]
        owners = np.searchsorted(starts, best, side="right") - 1
        numbers = list(held)
        return {
            (numbers[owner], int(row - starts[owner])): float(cosines[row])
            for owner, row in zip(owners, best, strict=True)
        }


def titled(name: str, passage: str) -> str:
    """A passage as it is searched. It may not say what its document is about, and the name may."""
    title = re.sub(r"[_/\\]+", " ", re.sub(r"\.\w{1,5}$", "", name))
    return f"{title[-_LONGEST_TITLE:]}\n{passage}"


async def updated(
    index: Index, texts: Mapping[str, str], port: Port, models: "SearchModels"
) -> Index:
    """The index of these texts. Only those that `index` lacks are cut and embedded."""
    documents = {n: d for n, d in index.documents.items() if texts.get(d.name) == d.text}
    kept = {document.name for document in documents.values()}
    new = {name: text for name, text in texts.items() if name not in kept}
    for name, spans in (await cut(port, new, index.passage_tokens)).items():
        documents[next(index.numbers)] = Indexed(name, new[name], spans)
    if (embedder := await models.embedder_digest()) is not None:
        same = embedder == index.embedder
        lacking = {
            n: d for n, d in documents.items() if d.spans and (d.vectors is None or not same)
        }
        replaced = [d for n, d in index.documents.items() if same and d.name in new]
        documents |= await _embedded(lacking, replaced, models)

    def write_words() -> None:
        index.words.add(documents)
        index.words.keep_only(documents)

    await in_thread(write_words)
    return replace(index, documents=documents, embedder=embedder or index.embedder)


async def _embedded(
    documents: dict[int, Indexed], replaced: list[Indexed], models: "SearchModels"
) -> dict[int, Indexed]:
    """An edited document keeps the vectors of those of its passages that are the same."""
    known: dict[str, Vectors] = {}
    for old in replaced:
        if old.vectors is not None:
            known.update(zip(old.search_texts(), old.vectors, strict=True))
    texts = {number: document.search_texts() for number, document in documents.items()}
    wanted = list(dict.fromkeys(t for each in texts.values() for t in each if t not in known))
    for first in range(0, len(wanted), _PASSAGES_AT_ONCE):
        batch = wanted[first : first + _PASSAGES_AT_ONCE]
        known.update(zip(batch, await models.embed_passages(batch), strict=True))
    return {
        number: replace(document, vectors=np.stack([known[text] for text in texts[number]]))
        for number, document in documents.items()
    }
