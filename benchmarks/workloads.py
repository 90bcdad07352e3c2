"""What is timed. Each workload takes a runner and a round, and returns seconds."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.runners import CALLERS, Llamakv, Runner
from benchmarks.texts import Texts
from llamakv import BlockingConversation

DEEP = 3000
_WORD_SECONDS = 0.2
_histories: list[list[int]] = []


@dataclass(frozen=True)
class Sample:
    seconds: float
    computed: int
    """Prompt tokens computed in that time, which shows that no side had a head start."""


Workload = Callable[[Runner, Texts, int], Sample]


def timed(runner: Runner, prompts: list[list[int]], count: int, stream: bool = False) -> Sample:
    def ask(caller: int) -> None:
        runner.generate(prompts[caller], count, caller=caller, stream=stream)

    before = runner.computed
    with ThreadPoolExecutor(len(prompts)) as callers:
        started = time.perf_counter()
        list(callers.map(ask, range(len(prompts))))
        return Sample(time.perf_counter() - started, runner.computed - before)


def _tails(texts: Texts, prefix: list[int], length: int, turn: int) -> list[list[int]]:
    return [prefix + texts.take(length, len(prefix), turn, n) for n in range(CALLERS)]


def warm_up(runner: Runner, texts: Texts, turn: int) -> Sample:
    return timed(runner, [texts.take(48)], 8)


def cold_request(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, [texts.take(512, turn)], 64)


def long_stream(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, [texts.take(24, turn)], 512, stream=True)


def shallow_stream(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, [texts.take(2, turn)], 32)


def shared_system(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, _tails(texts, texts.take(1500, turn), 20, turn), 128)


def short_chats(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    return timed(runner, _tails(texts, [], 32, turn), 64)


def cancel(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.forget()
    with runner.abandoned(texts.take(DEEP, turn)):
        return timed(runner, [texts.take(20, turn)], 1)


def cold_prefill(runner: Runner, texts: Texts, turn: int) -> Sample:
    """The same text in every round, forgotten each time, so that later workloads find it cached."""
    runner.forget()
    return timed(runner, [texts.take(DEEP)], 1)


def deep_stream(runner: Runner, texts: Texts, turn: int) -> Sample:
    runner.generate(texts.take(DEEP), 1)
    return timed(runner, _tails(texts, texts.take(DEEP), 1, turn)[:1], 64)


def deep_callers(runner: Runner, texts: Texts, turn: int) -> Sample:
    if not turn:
        runner.share(texts.take(DEEP))
    return timed(runner, _tails(texts, texts.take(DEEP), 2, turn), 32)


def next_turn(runner: Runner, texts: Texts, turn: int) -> Sample:
    history = texts.take(DEEP)[:2000]
    runner.generate(history, 1)
    return timed(runner, _tails(texts, history, 20, turn)[:1], 1)


def edit_code(runner: Runner, texts: Texts, turn: int) -> Sample:
    prompt = texts.edits[turn % len(texts.edits)]
    runner.forget()
    runner.generate(prompt[:-1], 1)
    return timed(runner, [prompt], 192)


def free_prose(runner: Runner, texts: Texts, turn: int) -> Sample:
    """Sampled, because a small model's greedy prose loops, and drafts would then succeed."""
    assert isinstance(runner, Llamakv)
    runner.forget()
    reply = runner.engine.chat(
        "Write a long story.", max_tokens=256, temperature=1, top_p=1, seed=turn, ignore_eos=True
    )
    result = reply.result()
    return Sample(result.timings.total, result.usage.prompt_tokens - result.usage.cached_tokens)


def many_conversations(runner: Runner, texts: Texts, turn: int) -> Sample:
    """One more turn of each of 32 conversations. Their first, of 400 tokens, is not timed."""
    if not turn:
        _histories[:] = [[1000 + n, *texts.take(400, n)] for n in range(32)]
        for history in _histories:
            history += runner.generate(history, 8)
    before, started = runner.computed, time.perf_counter()
    for n, history in enumerate(_histories):
        history += texts.take(20, turn, n)
        history += runner.generate(history, 8)
    return Sample(time.perf_counter() - started, runner.computed - before)


def replies_in_a_row(runner: Runner, texts: Texts, turn: int) -> Sample:
    """Each reply is written to any disk tier while the next is generated."""
    samples = [timed(runner, [texts.take(32, turn, n)], 96) for n in range(3)]
    return Sample(sum(s.seconds for s in samples), sum(s.computed for s in samples))


def spoken_turn(runner: Runner, texts: Texts, turn: int) -> Sample:
    """llamakv hears the words as they are said. A peer has the history, and gets the text."""
    message, ending = texts.turns[turn]
    if not isinstance(runner, Llamakv):
        runner.generate(texts.chat_ids, 1)
        return timed(runner, [texts.chat_ids + ending], 1)
    runner.share(texts.chat_ids)
    chat, said = runner.engine.conversation(texts.chat), message.split()
    for count in range(len(said)):
        chat.warm(" ".join(said[: count + 1]))
        time.sleep(_WORD_SECONDS)
    return _first_token(chat, message)


def after_a_reply(runner: Runner, texts: Texts, turn: int) -> Sample:
    """The user starts again in a pause after the reply, or after cutting it off in mid-word."""
    assert isinstance(runner, Llamakv)
    chat = runner.engine.conversation(texts.chat, temperature=0)
    reply = chat.send(texts.turns[turn][0], max_tokens=40, ignore_eos=True)
    if runner.interrupts:
        heard = "".join(itertools.islice(reply, 30))
        reply.truncate(len(heard) - 9)
    reply.result()
    time.sleep(2 * _WORD_SECONDS)
    return _first_token(chat, texts.turns[-1 - turn][0])


def _first_token(chat: BlockingConversation, message: str) -> Sample:
    started = time.perf_counter()
    usage = chat.send(message, max_tokens=1).result().usage
    return Sample(time.perf_counter() - started, usage.prompt_tokens - usage.cached_tokens)
