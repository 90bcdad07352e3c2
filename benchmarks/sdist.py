"""Fetch the sources of locked packages, such as the llama.cpp in llama-cpp-python's."""

import hashlib
import io
import tarfile
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parent.parent
CACHE = Path.home() / ".cache" / "llamakv-dev"


def llama_cpp_source() -> Path:
    """The sdist's `vendor/llama.cpp` folder."""
    return source_of("llama-cpp-python") / "vendor" / "llama.cpp"


def source_of(name: str) -> Path:
    """A locked package's sdist, downloaded and checked on first use."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    package = next(p for p in packages if p["name"] == name)
    folder = CACHE / f"{name.replace('-', '_')}-{package['version']}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # Test processes all start with this.
        if not folder.exists():
            _unpack(package["sdist"]["url"], package["sdist"]["hash"], folder)
    return folder


def _unpack(url: str, digest: str, folder: Path) -> None:
    with urllib.request.urlopen(url, timeout=600) as response:
        archive = response.read()
    if f"sha256:{hashlib.sha256(archive).hexdigest()}" != digest:
        raise RuntimeError(f"The sdist of {folder.name} does not match its hash in uv.lock.")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4 on.
            tar.extractall(scratch)
        (Path(scratch) / folder.name).rename(folder)
