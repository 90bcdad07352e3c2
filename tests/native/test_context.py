import logging
import threading
from types import SimpleNamespace

import pytest

from llamakv import EngineConfig
from llamakv.core.progress import LoadMonitor
from llamakv.native.library import _on_log
from llamakv.worker.loading import load as loading


def run(tokens, sequence_id=0, start=0, outputs=1):
    return SimpleNamespace(tokens=tokens, sequence_id=sequence_id, start=start, outputs=outputs)


@pytest.fixture
def loaded(tiny_model):
    config = EngineConfig(n_threads=1, n_seq_max=4, n_batch=64)
    loaded = loading.load(tiny_model(), config, LoadMonitor("tiny"))
    yield loaded
    loaded.close()


@pytest.mark.parametrize(
    "call",
    [
        lambda loaded: loaded.context.decode([run([1] * 65)]),
        lambda loaded: loaded.context.decode([run([1] * 64, outputs=64)]),
        lambda loaded: loaded.context.decode([run([-1])]),
        lambda loaded: loaded.context.decode([run([loaded.model.vocabulary.size])]),
        lambda loaded: loaded.context.decode([run([1], sequence_id=4)]),
        lambda loaded: loaded.context.memory.truncate(4, 0),
        lambda loaded: loaded.context.memory.share(0, -2, 1),
        lambda loaded: loaded.model.vocabulary.piece(10**6),
    ],
)
def test_calls_that_would_abort_raise_instead(loaded, call):
    with pytest.raises((ValueError, LookupError)):
        call(loaded)
    assert loaded.context.decode([run([1, 2])]).shape == (1, loaded.model.vocabulary.size)


def test_an_interrupted_step_leaves_the_pool_as_it_was_and_warns_of_nothing(loaded, caplog):
    context = loaded.context
    context.decode([run([1] * 10)])
    caplog.clear()
    context.interrupt()
    assert context.decode([run([2] * 50, start=10)]) is None
    assert context.memory.length(0) == 10
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG]
    context.interrupt(False)
    assert context.decode([run([2] * 50, start=10)]) is not None


def test_the_log_has_whole_lines_at_llama_cpps_levels(caplog):
    def log():
        for level, text in ((1, b"a\n"), (2, b"b\n"), (3, b"\xc3"), (5, b"\xa9\n"), (4, b"%s\n")):
            _on_log(level, text, None)

    caplog.set_level(logging.DEBUG, "llamakv")
    thread = threading.Thread(target=log)
    thread.start()
    thread.join()
    lines = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert lines == [("DEBUG", "a"), ("INFO", "b"), ("WARNING", "é"), ("ERROR", "%s")]
