"""Run an app on real uvicorn, and steer the model behind it."""

import contextlib
import json
import threading

import httpx2
import uvicorn

from llamakv.server.running import bind
from tests.engines import saying, until

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


class Script:
    """A logits processor that each test may replace."""

    processor = None

    def __call__(self, tokens, logits):
        return self.processor(tokens, logits) if self.processor else logits

    def say(self, text):
        self.processor = saying(text)

    def fail_after(self, count):
        allowed = iter(range(count))

        def process(_, logits):
            if next(allowed, None) is None:
                raise RuntimeError("a private detail")
            return logits

        self.processor = process

    @contextlib.contextmanager
    def stalled(self, after=0):
        """Hold the worker at a token. Yields an event that is set once it is there."""
        allowed, reached, leave = iter(range(after)), threading.Event(), threading.Event()

        def process(_, logits):
            if next(allowed, None) is None:
                reached.set()
                leave.wait()
            return logits

        self.processor = process
        try:
            yield reached
        finally:
            leave.set()


@contextlib.contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", loop="asyncio"))
    with bind("127.0.0.1", 0) as bound:
        thread = threading.Thread(target=server.run, args=[[bound]])
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{bound.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def connected(app):
    with listening(app) as url, httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
        yield http


def events(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def requests_of(engine):
    return list(engine._inner._port._worker.intake._requests)
