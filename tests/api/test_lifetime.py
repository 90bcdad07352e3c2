import asyncio
import gc
import logging
import subprocess
import sys
import threading

import pytest

from llamakv import BlockingEngine, EngineClosedError, WorkerError
from tests.engines import ENDLESS, held, random_tokens, until, worker_of
from tests.tiny_models import KINDS


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("llamakv")}


def fail_decodes(engine, times):
    context, left = worker_of(engine).session.loaded.context, [times]
    decode = context.decode

    def faulty(runs):
        logits = decode(runs)
        left[0] -= 1
        if left[0] >= 0:
            raise MemoryError("injected")
        return logits

    context.decode = faulty


@pytest.mark.parametrize("kind", KINDS)
def test_closing_in_the_middle_of_a_step_is_an_ordinary_close(open_engine, tiny_model, kind):
    engine = open_engine(tiny_model(kind))
    worker = worker_of(engine)
    context = worker.session.loaded.context
    decode = context.decode
    context.decode = lambda runs: (runs[0].start and worker.stop(), decode(runs))[1]
    with pytest.raises(EngineClosedError):
        engine.complete(random_tokens(1500)).result()
    engine.close()
    assert engine.health().state == "closed"


def test_a_forked_child_is_told_to_open_its_own_engine_and_can(tiny_model):
    program = f"""
import os, llamakv
engine = llamakv.BlockingEngine({str(tiny_model())!r})
if not os.fork():
    try:
        engine.chat("Hi").result()
    except llamakv.EngineClosedError as error:
        print(error)
    engine.close()
    engine = llamakv.BlockingEngine({str(tiny_model())!r})
else:
    os.wait()
print(engine.chat("Hi", max_tokens=3, ignore_eos=True).result().finish_reason)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=99)
    assert done.stdout.endswith(b"start-up hook.\nlength\nlength\n")


def test_generating_then_closing_at_once_leaves_no_thread(tiny_model):
    before = our_threads()
    for _ in range(50):
        with BlockingEngine(tiny_model(), n_threads=1) as engine:
            reply = engine.complete(random_tokens(500), **ENDLESS)
            stalled = iter(reply)
        with pytest.raises(EngineClosedError):
            list(stalled)
        engine.close()
    until(lambda: our_threads() <= before)


def test_a_dropped_engine_ends_its_threads_once_its_replies_are_done(tiny_model):
    before = our_threads()
    reply = BlockingEngine(tiny_model(), n_threads=1).complete("Go", max_tokens=50, **ENDLESS)
    gc.collect()
    assert len(reply.result().token_ids) == 50
    until(lambda: our_threads() <= before)


def test_a_program_that_never_closes_exits_cleanly_and_silently(real_model):
    program = f"""
import asyncio, signal, sys
import llamakv
assert "llama_cpp" not in sys.modules
handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
engine = asyncio.run(llamakv.Engine.open({str(real_model)!r}))
reply = engine.chat("Hi " * 3000, ignore_eos=True)
asyncio.run(reply.__aenter__())
assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_engines_in_one_process_are_independent(open_engine, tiny_model):
    first, second = open_engine(), open_engine(tiny_model("mamba"))
    expected = second.complete("Go", max_tokens=99, **ENDLESS).result().text
    replies = [engine.complete("Go", max_tokens=99, **ENDLESS) for engine in (first, second)]
    assert replies[0].result().text != expected
    first.close()
    assert replies[1].result().text == expected


def test_a_failed_step_fails_its_requests_with_the_cause_and_the_engine_recovers(engine):
    fail_decodes(engine, 1)
    with held(engine):
        replies = [engine.complete([n], max_tokens=3) for n in range(3)]
    for reply in replies:
        with pytest.raises(WorkerError) as raised:
            reply.result()
        assert isinstance(raised.value.__cause__, MemoryError)
    assert engine.complete([0], max_tokens=1).result().usage.cached_tokens == 0
    assert engine.health()


def test_a_dead_worker_fails_every_caller_with_the_cause(open_engine):
    engine = open_engine(parallel=1)
    fail_decodes(engine, 99)
    with held(engine):
        replies = [engine.complete([n]) for n in range(6)]
    for use in (*(reply.result for reply in replies), lambda: engine.chat("Hi"), engine.reset):
        with pytest.raises(WorkerError, match="injected") as raised:
            use()
        assert isinstance(raised.value.__cause__, MemoryError)
    assert (engine.health().state, type(engine.health().error)) == ("failed", MemoryError)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_one_requests_failure_spares_the_others_in_its_batch(engine, error):
    def fail(*_):
        raise error

    with held(engine):
        bad = engine.complete([1], logits_processor=fail)
        good = engine.complete([2], max_tokens=5, **ENDLESS)
    with pytest.raises(error):
        bad.result()
    assert len(good.result().token_ids) == 5


def test_waiting_for_the_engine_on_its_own_worker_is_an_error_and_no_deadlock(engine):
    with pytest.raises(RuntimeError, match="cannot wait"):
        engine.run(lambda: engine.chat("Hi").result())


def test_the_blocking_engine_works_inside_a_running_loop(tiny_model):
    async def notebook_cell():
        with BlockingEngine(tiny_model()) as engine:
            return engine.complete("Go", max_tokens=3, **ENDLESS).result()

    assert len(asyncio.run(notebook_cell()).token_ids) == 3


def test_loading_reports_progress_and_ends_with_a_warm_up(open_engine, tiny_model):
    reports = []
    open_engine(on_progress=reports.append)
    loads = [(p.current, p.total) for p in reports if p.stage == "load"]
    assert loads == sorted(loads)
    assert loads[-1] == (tiny_model().stat().st_size,) * 2
    assert (reports[-1].model, reports[-1].stage) == (str(tiny_model()), "warmup")


def test_an_exception_in_the_progress_callback_ends_the_load(open_engine):
    def on_progress(progress):
        if progress.current:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        open_engine(on_progress=on_progress)


def test_llama_cpp_logs_through_logging_and_no_prompt_is_logged(open_engine, caplog, capfd):
    caplog.set_level(logging.INFO, "llamakv")
    open_engine().chat("a secret", max_tokens=3).result()
    assert "n_ctx" in caplog.text
    assert "secret" not in caplog.text
    assert capfd.readouterr() == ("", "")


def test_stats_list_the_queued_and_the_running(open_engine):
    engine, seen = open_engine(parallel=1, defaults=ENDLESS), []

    def look(_, logits):
        seen.append(engine.stats())
        return logits

    with held(engine):
        first = engine.complete([1, 2], max_tokens=2, logits_processor=look)
        second = engine.complete([3], max_tokens=1)
    second.result()
    listed = [(r.id, r.state, r.prompt_tokens, r.completion_tokens) for r in seen[1].requests]
    assert listed == [(first.id, "generating", 2, 1), (second.id, "queued", 1, 0)]
    assert (seen[1].running, seen[1].queued) == (1, 1)
    assert (engine.stats().prompt_tokens, engine.stats().completion_tokens) == (3, 3)


def test_a_thread_that_outlives_the_main_one_can_still_compile_a_grammar(tiny_model):
    program = """
import sys, threading, llamakv
engine = llamakv.BlockingEngine(sys.argv[1], n_threads=1)
def late():
    threading.main_thread().join()
    print(engine.complete("a", choices=["only"]).result().text)
threading.Thread(target=late).start()
"""
    done = subprocess.run([sys.executable, "-c", program, tiny_model()], capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"only", b"")
