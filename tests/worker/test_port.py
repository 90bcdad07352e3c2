"""What the door promises: who runs on which thread, and that a status only moves forward."""

import dataclasses
import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import llamakv.api
from llamakv import BlockingReply, SlidingWindow
from llamakv.worker.request.state import Status
from tests.engines import ENDLESS, held, saying, until, worker_of
from tests.fakes import Rig


def test_no_api_code_runs_on_the_worker_thread(open_engine, tmp_path):
    engine, files = open_engine(), set()

    def add(a: int) -> int:
        return a + 1

    gc.disable()  # A collection runs other objects' finalizers, on whichever thread it likes.
    try:
        engine.run(sys.setprofile, lambda frame, *_: files.add(frame.f_code.co_filename))
        list(engine.complete("Go", max_tokens=4, **ENDLESS))
        call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
        result = engine.chat("Add", tools=[add], logits_processor=saying(call, "Two")).result()
        assert [message["role"] for message in result.messages][1] == "tool"
        chat = engine.conversation(max_context=64, overflow=SlidingWindow(), **ENDLESS)
        assert chat.send("Hello", max_tokens=80).result().usage.dropped_tokens
        chat.save(tmp_path / "chat")
        docs = engine.documents()
        docs.add("note", "Bees.")
        docs.ask("Who?", max_tokens=1).result()
        list(engine.map(["a", "b"], max_tokens=1))
        engine.embed("Bees")
        engine.reset()
        engine.run(sys.setprofile, None)
    finally:
        gc.enable()
    assert any(name.endswith("stepper.py") for name in files)
    assert [name for name in files if Path(llamakv.api.__file__).parent in Path(name).parents] == []


def test_a_conversation_whose_lock_is_held_does_not_stop_decoding(open_engine):
    engine = open_engine()
    chat = engine.conversation()
    with chat._inner._lock:
        with held(engine):
            turn = BlockingReply(chat._inner.send("Hello", max_tokens=1))
            other = engine.complete("Go", max_tokens=50, **ENDLESS)
        until(lambda: other.token_count == 50)
    assert len(turn.result().token_ids) == 1


def test_closing_delivers_every_outcome_and_ends_the_delivering_thread(open_engine):
    engine = open_engine()
    (thread,) = worker_of(engine).intake._outcomes._threads
    replies = [engine.complete(f"{n}", **ENDLESS) for n in range(3)]
    engine.close()
    assert all(reply._reply._feed.outcome.done() for reply in replies)
    assert thread not in threading.enumerate()


def test_a_preempted_request_runs_again_and_a_finished_one_never_does():
    rig = Rig(cells=100)
    *_, last = [rig.add([n] * 20, 60) for n in range(3)]
    seen = [last.status]
    while rig.step():
        assert (last.status is Status.RUNNING) == (last.sequence is not None)
        seen += [last.status] * (last.status is not seen[-1])
    assert seen[:4] == [Status.WAITING, Status.RUNNING, Status.PREEMPTED, Status.RUNNING]
    assert seen[-1] is Status.FINISHED
    with pytest.raises(AssertionError, match="FINISHED request cannot become PREEMPTED"):
        last.resume()
    for frozen, name in ((last.spec, "kind"), (last.outcome, "result")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, name, None)


def test_importing_the_engine_leaves_slow_imports_to_the_worker():
    code = "import sys; from llamakv import Engine; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "llamakv.worker.port" in imported
    assert not imported & {"llama_cpp", "numpy", "jinja2", "llguidance", "httpx2", "asyncio"}
    assert "opentelemetry" not in imported
