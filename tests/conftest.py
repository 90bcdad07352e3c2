"""Models and engines that tests in several folders use."""

import contextlib
import ctypes
import functools
import os

import pytest
from hypothesis import settings

from benchmarks.valkey_server import Valkey
from llamakv import BlockingEngine
from llamakv.core.progress import LoadMonitor
from llamakv.models import resolve
from llamakv.native.kernels import binding
from llamakv.output import sampler
from tests.engines import REAL_MODEL, check_cache
from tests.media import ffmpeg, pair  # noqa: F401
from tests.seeding import seeded_random
from tests.tiny_models import write_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Our kernels run in every test, whichever a timing on this machine would choose."""
    with contextlib.suppress(binding.Unavailable):  # The kernels' own tests report that.
        os.environ["LLAMAKV_ISA"] = binding.choose_isa(binding.load())


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    """Keep the command line's disk cache, and the signing secret, out of the user's folders."""
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", str(tmp_path / "default-cache"))
    monkeypatch.setenv("LLAMAKV_CACHE_SECRET", "a secret for the tests")


@pytest.fixture(autouse=True)
def seeded_sampling(request, monkeypatch):
    """This does not reach a child process. Give that a seed, or start it with `tests.seeding`."""
    monkeypatch.setattr(sampler, "random", seeded_random(request.node.name))


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a tiny model of some kind, written once."""

    @functools.cache
    def path(kind="llama", **options):
        return write_tiny(kind, tmp_path_factory.mktemp(kind) / "tiny.gguf", **options)

    return path


@pytest.fixture(scope="session")
def real_model():
    return resolve(REAL_MODEL, LoadMonitor(REAL_MODEL))


@pytest.fixture(scope="session")
def valkey_server(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture
def valkey(valkey_server):
    """A real, empty Valkey server."""
    valkey_server.client.flushall()
    return valkey_server


@pytest.fixture
def open_engine(tiny_model):
    """Opens blocking engines. Each that still runs at the end must pass the self-check."""
    with contextlib.ExitStack() as stack:

        def open_(model=None, **options):
            options.setdefault("n_threads", 1)
            engine = stack.enter_context(BlockingEngine(model or tiny_model(), **options))
            stack.callback(lambda: engine.health() and check_cache(engine))
            return engine

        yield open_


@pytest.fixture
def small_pages():
    """For counting resident bytes, which transparent huge pages would round up to 2 MiB."""
    set_thp_disable, prctl = 41, ctypes.CDLL(None).prctl
    prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    yield
    prctl(set_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0)))


@pytest.fixture
def engine(open_engine):
    return open_engine()
