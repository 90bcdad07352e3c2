"""The manual's command, running a tiny model on a real Ray cluster with a real Valkey."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.valkey_server import Valkey

PAGE = Path(__file__).parents[2] / "docs/many-machines.md"
KEY = "a-key"


@dataclass
class Fleet:
    process: psutil.Popen
    http: httpx2.Client
    client: openai.OpenAI
    valkey: Valkey

    def metric(self, name, **labels):
        """Its value on each replica."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            sample.labels["replica"]: sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"llamakv_{name}" and labels.items() <= sample.labels.items()
        }

    def kill(self, replica):
        """A replica's process is the one that writes the log of that name."""
        children = self.process.children(recursive=True)
        replicas = [child for child in children if child.name().startswith("ray::ServeRep")]
        [victim] = [c for c in replicas if any(replica in file.path for file in c.open_files())]
        victim.kill()


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folder = tmp_path_factory.mktemp("fleet")
        valkey = stack.enter_context(Valkey(folder))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = shlex.split(re.search(r"^python (-m llamakv.ray .*)", PAGE.read_text(), re.M)[1])
        command[2] = tiny_model(context_length=1 << 17)
        command[command.index("--cache-url") + 1] = valkey.url
        command += f"--port {port} --n-threads 1 --n-ctx 0 --parallel 2 --max-queue 1".split()
        environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
        environment |= {"LLAMAKV_API_KEY": KEY, "LLAMAKV_CACHE_SECRET": "a secret for the tests"}
        # pytest's folders have names too long for Ray's sockets.
        environment["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        process = stack.enter_context(
            psutil.Popen([sys.executable, *command], env=environment, stdout=subprocess.PIPE)
        )
        stack.callback(_end, process)
        url = f"http://127.0.0.1:{port}"
        assert f"Serving on {url}\n".encode() in process.stdout
        headers = {"authorization": f"Bearer {KEY}"}
        http = stack.enter_context(
            httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        )
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http, max_retries=0)
        yield Fleet(process, http, client, valkey)


def _end(process):
    if process.poll() is None:
        children = process.children(recursive=True)
        process.terminate()
        for straggler in psutil.wait_procs([process, *children], timeout=60)[1]:
            straggler.kill()
