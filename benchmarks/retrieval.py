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
from typing import Any
from unittest import mock

from numpy.typing import NDArray

from benchmarks.shapes import shaped_model
from benchmarks.syncing import PAGE
from benchmarks.verdicts import verdicts
from llamakv import BlockingDocuments, BlockingEngine, Result, Source
from llamakv.api.documents import ordering, search
from llamakv.api.documents.index import Index
from llamakv.api.documents.models import SearchModels
from llamakv.api.documents.ranking import rank
from llamakv.core.progress import LoadMonitor
from llamakv.core.waiting import block
from llamakv.models import resolve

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


@dataclass(frozen=True)
class Run:
    results: list[Result]
    prompts: list[list[int]]


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", choices=("recall", "topics"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--pages", type=int, default=1000)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--set", type=Path, help="keep the set here, to embed it only once")
    args = parser.parse_args()
    texts, questions = _read(args.files, args.pages)
    all_met = True
    with contextlib.ExitStack() as stack:
        # What is cached depends on tokens alone, so small random weights count it in less time.
        real = resolve(args.model, LoadMonitor(args.model))
        engine, embedder, reranker = (
            stack.enter_context(BlockingEngine(name, n_threads=args.threads))
            for name in (shaped_model("small-dense", real), args.embedder, args.reranker)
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
            asked = _recurring(questions, args.questions)
            runs = _both_orders(engine, docs, asked)
            all_met &= _cached_shares(*runs, asked)
            answerer = stack.enter_context(BlockingEngine(real, n_threads=args.threads))
            all_met &= _answers(answerer, *runs, asked)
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


def _both_orders(
    engine: BlockingEngine, docs: BlockingDocuments, questions: list[Question]
) -> tuple[Run, Run]:
    """Ask the questions with the cached passages first, and then with them in rank order."""

    def run() -> Run:
        prompts: list[list[int]] = []

        def record(ids: NDArray[Any], logits: NDArray[Any]) -> NDArray[Any]:
            prompts.append(ids.tolist())
            return logits

        engine.reset()
        replies = (docs.ask(q.text, max_tokens=1, logits_processor=record) for q in questions)
        return Run([reply.result() for reply in replies], prompts)

    with _searching_once():
        ours = run()
        with mock.patch.object(ordering, "cached_first", lambda ranked, _: list(ranked)):
            return ours, run()


def _cached_shares(ours: Run, ranked: Run, questions: list[Question]) -> bool:
    print("| Order | Prompt tokens | Cached | After the shared start | Right passage |")
    print("|---|---|---|---|---|")
    shares = []
    for name, results in (("Cached first", ours.results), ("Rank", ranked.results)):
        if any(len(result.sources) != _PASSAGES for result in results):
            raise RuntimeError("A prompt had no room for its passages.")
        prompt = sum(result.usage.prompt_tokens for result in results)
        cached = sum(result.usage.cached_tokens for result in results)
        shared = (len(results) - 1) * min(result.usage.cached_tokens for result in results[1:])
        found = sum(q.is_found(r.sources) for q, r in zip(questions, results, strict=True))
        shares.append(cached / prompt)
        after = (cached - shared) / (prompt - shared)
        print(f"| {name} | {prompt:,} | {cached / prompt:.1%} | {after:.1%} | {found} |")
    print()
    lead = shares[0] / shares[1]
    return verdicts("Recurring topics", {f"{lead:.2f}x the cached share; target 2x": lead >= 2})


def _answers(engine: BlockingEngine, ours: Run, ranked: Run, questions: list[Question]) -> bool:
    """A question whose two prompts are the same can make no difference, so it is not answered."""
    marks = [
        [_is_right(engine, question, prompt) for prompt in prompts]
        for question, *prompts in zip(questions, ours.prompts, ranked.prompts, strict=True)
        if prompts[0] != prompts[1]
    ]
    right, by_rank = (sum(pair[side] for pair in marks) for side in (0, 1))
    line = f"Of {len(marks)} reordered prompts {right} are answered rightly, and {by_rank} by rank"
    return verdicts("Answers", {f"{line}; target no fewer": right >= by_rank})


def _is_right(engine: BlockingEngine, question: Question, prompt: list[int]) -> bool:
    reply = engine.complete(prompt, max_tokens=_ANSWER_TOKENS, temperature=0)
    return question.is_answered(reply.result().text)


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
