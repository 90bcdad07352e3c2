"""Ask 100 questions with known answers about 1,000 pages.

The files have SQuAD's format. Their articles are taken in order up to 1,000 pages, and the
questions come from the first file.
"""

import argparse
import contextlib
import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from benchmarks.syncing import PAGE
from benchmarks.verdicts import verdicts
from llamakv import BlockingDocuments, BlockingEngine, Result, Source
from llamakv.api.documents import ordering, search
from llamakv.api.documents.index import Index
from llamakv.api.documents.models import SearchModels
from llamakv.api.documents.ranking import rank
from llamakv.core.waiting import block

_PASSAGES = 5
_TOPICS = 5
_ANSWER_TOKENS = 24


@dataclass(frozen=True)
class Question:
    text: str
    document: str
    answers: list[tuple[int, str]]
    """Each with its offset in the document."""

    def is_found(self, sources: Sequence[Source]) -> bool:
        """Whether a passage has an answer at the very place where it was marked."""
        return any(
            source.document == self.document and source.start <= at <= source.end - len(answer)
            for source in sources
            for at, answer in self.answers
        )

    def is_answered(self, reply: str) -> bool:
        return any(_words(answer) in _words(reply) for _, answer in self.answers)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", choices=("recall", "topics"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--pages", type=int, default=1000)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--set", type=Path, help="keep the set here, to embed it only once")
    args = parser.parse_args()
    texts, questions = _read(args.files, args.pages)
    all_met = True
    with contextlib.ExitStack() as stack:
        engine, embedder, reranker = (
            stack.enter_context(BlockingEngine(name))
            for name in (args.model, args.embedder, args.reranker)
        )
        docs = engine.documents(args.set, embedder=embedder, reranker=reranker, passages=_PASSAGES)
        docs.sync(texts)
        if args.set is not None:
            docs.save()
        index = docs._inner._contents.index
        assert index is not None
        passages = sum(len(document.spans) for document in index.documents.values())
        pages = sum(map(len, texts.values())) / PAGE
        print(f"{pages:,.0f} pages, {len(texts)} documents, {passages:,} passages\n", flush=True)
        if args.only != "topics":
            asked = random.Random(0).sample(questions, args.questions)
            all_met &= _recall(index, docs._inner._models, asked)
        if args.only != "recall":
            all_met &= _topics(engine, docs, _recurring(questions, args.questions))
    return all_met


def _read(files: list[Path], pages: int) -> tuple[dict[str, str], list[Question]]:
    texts: dict[str, str] = {}
    questions = []
    room = pages * PAGE
    for file in files:
        for article in json.loads(file.read_bytes())["data"]:
            name = article["title"] + "_" * (article["title"] in texts)
            text = ""
            for paragraph in article["paragraphs"]:
                if len(text) >= room:
                    break
                for entry in paragraph["qas"] if file == files[0] else ():
                    answers = [(len(text) + a["answer_start"], a["text"]) for a in entry["answers"]]
                    questions.append(Question(entry["question"], name, answers))
                text += paragraph["context"] + "\n\n"
            if text:
                texts[name] = text
            room -= len(text)
    if room > 0:
        raise SystemExit(f"The files have under {pages:,} pages. Name more.")
    return texts, questions


def _recall(index: Index, models: SearchModels, questions: list[Question]) -> bool:
    """The search alone is run. Its passages always fit, as the run with topics confirms."""

    def by_vector(query: str) -> list[Source]:
        hits = index.by_vector(block(models.embed_query(query)), _PASSAGES)
        return [index.documents[number].source(place, 0) for number, place in hits]

    def ranked(given: SearchModels) -> list[list[Source]]:
        return [block(rank(index, given, question.text, _PASSAGES)) for question in questions]

    searches = {
        "Words": ranked(SearchModels(None, None)),
        "Vectors alone": [by_vector(question.text) for question in questions],
        "Words and vectors": ranked(replace(models, reranker=None)),
        "Words, vectors and reranking": ranked(models),
    }
    print("| Search | The right passage is first | It is in the prompt |\n|---|---|---|")
    for name, found in searches.items():
        first, recall = (
            sum(q.is_found(s[:depth]) for q, s in zip(questions, found, strict=True))
            / len(questions)
            for depth in (1, _PASSAGES)
        )
        print(f"| {name} | {first:.0%} | {recall:.0%} |")
    print()
    return verdicts("Recall", {f"{recall:.0%} with all three; target 90%": recall >= 0.9})


def _recurring(questions: list[Question], count: int) -> list[Question]:
    """Different questions about a few articles, in mixed order."""
    dice = random.Random(0)
    each = count // _TOPICS
    by_article: dict[str, dict[str, Question]] = {}
    for question in questions:
        by_article.setdefault(question.document, {})[question.text] = question
    articles = dice.sample(
        [[*qs.values()] for qs in by_article.values() if len(qs) >= each], _TOPICS
    )
    chosen = [question for article in articles for question in dice.sample(article, each)]
    dice.shuffle(chosen)
    return chosen


def _topics(engine: BlockingEngine, docs: BlockingDocuments, questions: list[Question]) -> bool:
    def run() -> list[Result]:
        engine.reset()
        return [docs.ask(q.text, max_tokens=_ANSWER_TOKENS).result() for q in questions]

    print("| Order | Prompt tokens | Cached | After the shared start | In the prompt | Right |")
    print("|---|---|---|---|---|---|")
    with _searching_once():
        ours = _describe("Cached first", run(), questions)
        with mock.patch.object(ordering, "cached_first", lambda ranked, _: list(ranked)):
            theirs = _describe("Rank", run(), questions)
    (share, right), (rank_share, rank_right) = ours, theirs
    won, lost = len(right - rank_right), len(rank_right - right)
    print()
    return verdicts(
        "Recurring topics",
        {
            f"{share / rank_share:.2f}x the cached share; target 2x": share >= 2 * rank_share,
            f"{won} more answers are right, and {lost} fewer; target no loss": won >= lost,
        },
    )


def _describe(
    name: str, results: list[Result], questions: list[Question]
) -> tuple[float, set[int]]:
    """Print a row. Returns the cached share, and which questions were answered rightly."""
    if any(len(result.sources) != _PASSAGES for result in results):
        raise RuntimeError("A prompt had no room for its passages.")
    prompt = sum(result.usage.prompt_tokens for result in results)
    cached = sum(result.usage.cached_tokens for result in results)
    shared = (len(results) - 1) * min(result.usage.cached_tokens for result in results[1:])
    pairs = list(zip(questions, results, strict=True))
    right = {n for n, (question, result) in enumerate(pairs) if question.is_answered(result.text)}
    found = sum(question.is_found(result.sources) for question, result in pairs)
    print(
        f"| {name} | {prompt:,} | {cached / prompt:.1%} "
        f"| {(cached - shared) / (prompt - shared):.1%} | {found} | {len(right)} |",
        flush=True,
    )
    return cached / prompt, right


@contextlib.contextmanager
def _searching_once() -> Iterator[None]:
    """Both orders get the very same passages, and the reranker runs half as long."""
    found: dict[str, list[Source]] = {}

    async def once(index: Index, models: SearchModels, query: str, count: int) -> list[Source]:
        if query not in found:
            found[query] = await rank(index, models, query, count)
        return found[query]

    with mock.patch.object(search, "rank", once):
        yield


def _words(text: str) -> str:
    """As SQuAD compares answers: without case, punctuation and articles."""
    words = [word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the")]
    return f" {' '.join(words)} "


if __name__ == "__main__":
    sys.exit(not main())
