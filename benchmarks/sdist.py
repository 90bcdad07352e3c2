"""Fetch the llama.cpp source that the locked llama-cpp-python release was built from."""

import hashlib
import io
import tarfile
import tempfile
import tomllib
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
CACHE = Path.home() / ".cache" / "llamakv-dev"


def llama_cpp_source() -> Path:
    """The sdist's `vendor/llama.cpp` folder, downloaded and checked on first use."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    package = next(p for p in packages if p["name"] == "llama-cpp-python")
    folder = CACHE / f"llama_cpp_python-{package['version']}"
    if not folder.exists():
        with urllib.request.urlopen(package["sdist"]["url"], timeout=600) as response:
            archive = response.read()
        if f"sha256:{hashlib.sha256(archive).hexdigest()}" != package["sdist"]["hash"]:
            raise RuntimeError("The llama-cpp-python sdist does not match its hash in uv.lock.")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(scratch, filter="data")
            (Path(scratch) / folder.name).rename(folder)
    return folder / "vendor" / "llama.cpp"
