"""Write media_reference.json: what llama.cpp's own server says, given the tiny media and adapters.

Run `python -m tests.make_media_reference PATH_TO_LLAMA_SERVER`.
"""

import base64
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from tests.tiny_adapters import write_adapter
from tests.tiny_projectors import film, picture, recording, write_pair

REFERENCE = Path(__file__).with_name("media_reference.json")
TOKENS = 4
ADAPTER_SCALE = 0.75
CASES = {
    "plain": ("plain", lambda: [image_part(picture(1)), text_part("What is it?")]),
    "mrope": ("mrope", lambda: _two_pictures()),
    "hybrid": ("hybrid", lambda: _two_pictures()),
    "noncausal": ("noncausal", lambda: _two_pictures()),
    "audio": ("audio", lambda: [audio_part(recording(1)), text_part("Who is it?")]),
    "video": ("mrope", lambda: [video_part(film(1)), text_part("What happens?")]),
    "adapter": ("plain", lambda: [image_part(picture(1)), text_part("What is it?")]),
}
"""A model and its projector, and the parts of a user's message."""


def text_part(text):
    return {"type": "text", "text": text}


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def audio_part(data):
    content = {"data": base64.b64encode(data).decode(), "format": "wav"}
    return {"type": "input_audio", "input_audio": content}


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/x-matroska")}}


def _two_pictures():
    first, second = image_part(picture(1, 48, 32)), image_part(picture(2, 24, 56))
    return [text_part("Is"), first, text_part("like"), second, text_part("or not?")]


@contextlib.contextmanager
def _serving(program, model, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--mmproj", model.with_name("mmproj-F16.gguf"), *options]
    command += ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "--video-fps", "2"]
    with (
        subprocess.Popen([*command, "--log-disable"]) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            for _ in range(600):
                with contextlib.suppress(httpx2.TransportError):
                    if client.get("/health").status_code == 200:
                        break
                time.sleep(0.05)
            yield client
        finally:
            server.kill()


def _record(program, name):
    pair, parts = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        model, options = write_pair(pair, folder), []
        if name == "adapter":
            adapter = write_adapter(model, Path(folder, "lora.gguf"))
            options = ["--lora-scaled", f"{adapter}:{ADAPTER_SCALE}"]
        # The bias keeps the reply to letters: the server reports whole characters only.
        bias = {str(token): 100 for token in b"abcdefghijklmnopqrstuvwxyz"}
        body = {"messages": [{"role": "user", "content": parts()}], "max_tokens": TOKENS}
        body |= {"temperature": 0, "logprobs": True, "top_logprobs": 5, "logit_bias": bias}
        with _serving(program, model, *options) as client:
            reply = client.post("/v1/chat/completions", json=body).json()
    assert "choices" in reply, reply
    steps = reply["choices"][0]["logprobs"]["content"]
    return {
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "ids": [step["id"] for step in steps],
        "top": [{t["id"]: round(t["logprob"], 4) for t in step["top_logprobs"]} for step in steps],
    }


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(_record(sys.argv[1], name))}' for name in CASES)
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
