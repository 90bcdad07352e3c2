"""The real `llamakv serve`, in a process of its own."""

import contextlib
import re
import signal
import subprocess
import sys

import httpx2

from tests.cli.command import COMMAND, PIPES, llamakv

BODY = {"prompt": "All work and no play. " * 30, "ignore_eos": True, "logit_bias": {"97": 100}}


@contextlib.contextmanager
def serving(*arguments):
    command = [*COMMAND, "serve", *arguments, "--port", "0", "--n-threads", "1"]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield process, http
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def stream_through_sigterm(process, http, **fields):
    with http.stream("POST", "/v1/completions", json=BODY | fields | {"stream": True}) as response:
        process.send_signal(signal.SIGTERM)
        return response.read().decode()


def test_sigterm_drains_and_the_next_server_finds_the_cache(tiny_model):
    with serving(tiny_model()) as (process, http):
        text = stream_through_sigterm(process, http, max_tokens=1200, n=4)
        assert (text.count('"text":"a"'), text.endswith("[DONE]\n\n")) == (4800, True)

    with serving(f"one={tiny_model()}", tiny_model(), "--drain-seconds", "0") as (process, http):
        reply = http.post("/v1/completions", json=BODY | {"model": "one", "max_tokens": 1}).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 256
        text = stream_through_sigterm(process, http, model="tiny", n=128)
        assert '"error"' in text.splitlines()[-2]


def test_keys_come_from_the_environment(tiny_model, monkeypatch):
    monkeypatch.setenv("LLAMAKV_API_KEY", "ann bob")
    with serving(tiny_model(), f"other={tiny_model()}") as (process, http):
        answers = [http.get("/v1/models", headers={"x-api-key": key}) for key in ("bob", "eve")]
        assert [answer.status_code for answer in answers] == [200, 401]
        process.send_signal(signal.SIGINT)


def test_a_port_in_use_is_reported_before_loading(tiny_model, url):
    status, _, error = llamakv("serve", tiny_model(), "--port", url.rpartition(":")[2])
    assert (status, "Change --host or --port." in error) == (2, True)


def test_a_missing_extra_names_the_install_command():
    code = "import sys, llamakv.cli; sys.modules['starlette'] = None; sys.exit(llamakv.cli.main())"
    done = subprocess.run([sys.executable, "-c", code, "serve", "x"], capture_output=True)
    assert (done.returncode, done.stderr.endswith(b"pip install '.[server]'\n")) == (1, True)
