"""Record what llama-server drafts with the tiny MTP models, in `mtp_reference.json`.

It builds llama-server from the source that the engine runs on, which takes a while the first time.
"""

import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx2

from benchmarks.build import build
from llamakv.cache.tree import common_length
from tests.engines import random_tokens
from tests.tiny_drafters import LAYOUTS, write_with_drafter

REFERENCE = Path(__file__).with_name("mtp_reference.json")
PROMPT = random_tokens(150)
DRAFT_TOKENS = 3
_CANDIDATE = re.compile(r"draft candidate +0, pos +(\d+): +(\d+)")


def record(layout, folder):
    model, log = write_with_drafter(layout, folder), Path(folder) / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(build("native") / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", port),
        *("--spec-type", "draft-mtp", "--spec-draft-n-max", DRAFT_TOKENS, "--spec-draft-p-min", 0),
        *("--parallel", 1, "--threads", 1, "--verbose"),
        *(word for file in Path(folder).glob("mtp-*") for word in ("--model-draft", file)),
    ]
    with (
        log.open("w") as output,
        subprocess.Popen(map(str, command), stdout=output, stderr=output) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while "listening on" not in log.read_text(errors="replace") or not _is_ready(client):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                time.sleep(0.1)
            body = {"prompt": PROMPT, "n_predict": 90, "temperature": 0, "return_tokens": True}
            reply = client.post("/completion", json=body).json()["tokens"]
        finally:
            server.terminate()
    return {"reply": reply, "drafts": _by_position(log.read_text(errors="replace"), reply)}


def _is_ready(client):
    return client.get("/health").is_success


def _by_position(log, reply):
    """Each draft, by how much of the reply there was."""
    drafts = []
    for offset, token in _CANDIDATE.findall(log):
        if offset == "0":
            drafts.append([])
        drafts[-1].append(int(token))
    found, position = {}, 1
    for draft in drafts:
        found[position] = draft[: len(reply) - position - 1]
        position += 1 + common_length(draft, reply[position:])
    return found


if __name__ == "__main__":
    lines = []
    for name in LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f"{json.dumps(name)}: {json.dumps(record(name, scratch))}")
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
