"""`llamakv pull`."""

from pathlib import Path

from tests.cli.command import llamakv
from tests.tiny_models import write_tiny


def test_it_prints_only_the_path_of_the_newest_commit(tiny, hub, tmp_path):
    for model in (Path(tiny), write_tiny("mamba", tmp_path / "newer.gguf")):
        hub.publish("acme/tiny", {"tiny-Q4_K_M.gguf": model.read_bytes()})
        status, out, err = llamakv("pull", "acme/tiny")
        assert (status, err) == (0, "")
        assert Path(out.removesuffix("\n")).read_bytes() == model.read_bytes()
