"""Downloads, from a hub on the loopback interface."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llamakv import EngineConfig
from llamakv.core.progress import LoadCancelled, LoadMonitor
from llamakv.models import resolve
from llamakv.models.companions import find_drafter, find_projector
from tests.models.checkpoints import update_json, write_checkpoint
from tests.models.resolving import assert_complete, get, refused, split


@pytest.fixture
def published(hub, tiny):
    return hub.publish("o/r", {"m-Q4_K_M.gguf": tiny.read_bytes()})


def test_a_split_model_is_fetched_once_silently_with_summed_progress(hub, tiny, tmp_path, capfd):
    shards = {path.name: path.read_bytes() for path in split(tiny, tmp_path / "m-Q4_K_M.gguf")}
    hub.publish("o/r", shards | {"m-Q8_0.gguf": b"other", "mmproj-F16.gguf": b"other"})
    handler, events = signal.getsignal(signal.SIGINT), []

    path = get("o/r", events.append, projector=False)

    assert path.name == "m-Q4_K_M-00001-of-00002.gguf"
    assert hub.downloads == list(shards)
    assert assert_complete(events, "download") == sum(map(len, shards.values()))
    assert capfd.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGINT) is handler
    hub.requests.clear()
    assert get("o/r", projector=False) == path
    assert not hub.requests
    assert get("o/r") == path
    assert hub.downloads[-1] == "mmproj-F16.gguf"
    assert find_projector(path, EngineConfig()) == path.with_name("mmproj-F16.gguf")


def test_a_drafter_is_fetched_beside_the_model_and_its_projector(hub, tiny):
    others = ("mtp-m-Q4_0.gguf", "mmproj-F16.gguf", "mtp-m-BF16.gguf", "dflash-m-Q4_0.gguf")
    hub.publish(
        "o/r", {"m-Q4_0.gguf": tiny.read_bytes(), **{name: name.encode() for name in others}}
    )
    path = get("o/r:Q4_0")
    assert hub.downloads == ["m-Q4_0.gguf", *others[:2]]
    assert (find_drafter(path).name, find_projector(path, EngineConfig()).name) == others[:2]


def test_a_name_stays_on_its_commit_until_it_is_refreshed(hub, published, tiny):
    old = get("o/r")
    hub.publish("o/r", {"new-Q4_K_M.gguf": tiny.read_bytes()})
    assert get("o/r") == old
    new = get("o/r", refresh=True)
    assert new.name == "new-Q4_K_M.gguf"
    assert get("o/r") == new
    assert get(f"o/r:q4_k_m@{published}") == old


def test_the_hubs_cache_serves_when_the_hub_is_gone(hub, published, home, monkeypatch):
    path = get("o/r")
    hub.stop()
    assert get("o/r:Q4_K_M") == path
    refused("o/r", "resolve", "Check the network", refresh=True)
    shutil.rmtree(home)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert get("o/r") == path
    refused("o/r:Q8_0", "resolve", "HF_HUB_OFFLINE is set")


def test_a_damaged_download_is_fetched_again(hub, published, tiny):
    get("o/r").write_bytes(tiny.read_bytes()[:1000])
    assert get("o/r").read_bytes() == tiny.read_bytes()


def test_each_refusal_by_the_hub_names_its_cause(hub, published):
    refused("o/typo", "resolve", "Check the spelling; if it is private, log in")
    refused("o/r@refs/pr/9", "resolve", "has no revision 'refs/pr/9'")
    hub.gated = True
    refused("o/r", "download", "is gated. Accept its terms")


def test_a_download_that_cannot_fit_is_not_started(hub, published):
    hub.lengths["m-Q4_K_M.gguf"] = 1 << 60
    refused("o/r", "download", "disk is too full.*HF_HOME")
    assert not hub.downloads


def test_a_downloaded_file_is_checked(hub):
    hub.publish("o/r", {"m-Q4_K_M.gguf": b"<html>Log in to this network</html>"})
    refused("o/r", "resolve", "a web page")


@pytest.mark.parametrize("xet", [False, True])
def test_a_stalled_download_can_be_cancelled_and_leaves_nothing(hub, published, tiny, xet, capfd):
    hub.stall, hub.xet = "m-Q4_K_M.gguf", xet
    monitor, children = LoadMonitor("o/r"), psutil.Process().children()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(resolve, "o/r", monitor)
        stalled = hub.stalled.wait(60)
        monitor.cancelled.set()
        with pytest.raises(LoadCancelled):
            job.result()
    assert stalled
    assert any(path.startswith("/cas/") for path in hub.requests) == xet
    assert hub.hung_up.wait(60)
    assert set(psutil.Process().children()) <= set(children)
    assert hub.cached("*.gguf") == hub.cached("*.incomplete") == []
    assert capfd.readouterr() == ("", "")

    hub.stall, hub.xet = None, False
    assert get("o/r").read_bytes() == tiny.read_bytes()


def test_the_callbacks_exception_passes_unchanged(hub, published):
    hub.stall, mine = "m-Q4_K_M.gguf", OSError("mine")

    def callback(_):
        raise mine

    with pytest.raises(OSError, match="mine") as caught:
        get("o/r", callback)
    assert caught.value is mine


def test_a_killed_child_is_reported(hub, published):
    hub.stall = "m-Q4_K_M.gguf"

    def kill(_):
        for child in psutil.Process().children():
            if "llamakv.models.prepare" in child.cmdline():
                child.kill()

    refused("o/r", "download", "ended with status", callback=kill)


def test_sharded_safetensors_are_fetched_and_converted_once(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "m", shards=2)
    (folder / "consolidated.safetensors").write_bytes(b"the same weights again")
    hub.publish("o/r", folder)
    events = []
    path = get("o/r", events.append)
    assert assert_complete(events, "download") == sum(
        shard.stat().st_size for shard in folder.glob("model-*")
    )
    assert_complete(events, "convert")
    assert "consolidated.safetensors" not in hub.downloads

    (folder / "README.md").write_text("A new model card.")
    hub.publish("o/r", folder)
    events.clear()
    assert get("o/r", events.append, refresh=True) == path
    assert "convert" not in {event.stage for event in events}
    shutil.rmtree(hub.cache)
    hub.stop()
    assert get("o/r") == path


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
    ],
)
def test_what_cannot_convert_is_refused_before_its_weights(hub, tmp_path, file, changes, message):
    folder = write_checkpoint(tmp_path / "m")
    update_json(folder / file, **changes)
    hub.publish("o/r", folder)
    refused("o/r", "convert", message)
    assert "model.safetensors" not in hub.downloads
