import subprocess

import pytest

from benchmarks import programs

# Stands in for rattler, to inject a fault once the program's own file is in place.
INSTALLER = """
import atexit, os, pathlib

class VirtualPackage:
    detect = list

async def solve(channels, specs, virtual_packages):
    return specs

async def install(records, target_prefix, show_progress):
    folder = pathlib.Path(target_prefix, "bin")
    folder.mkdir(parents=True)
    (folder / "tool").write_text("half")
    {fault}
    (folder / "tool").write_text(records[0])
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def install(package, fault="pass"):
        (tmp_path / "rattler.py").write_text(INSTALLER.format(fault=fault))
        return programs.from_conda_forge("tool", package).read_text()

    return install


def test_a_finished_install_does_not_depend_on_pythons_shutdown(install):
    assert install("tool 1", fault="atexit.register(os._exit, 139)") == "tool 1"


def test_an_interrupted_install_is_done_again(install):
    with pytest.raises(subprocess.CalledProcessError):
        install("tool 1", fault="os._exit(1)")
    assert install("tool 1") == "tool 1"


def test_a_program_is_installed_once_for_each_version_asked_for(install):
    install("tool 1")
    assert install("tool 1", fault="os._exit(1)") == "tool 1"
    assert install("tool 2") == "tool 2"
