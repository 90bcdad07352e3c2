"""Operations over HTTP: whole and streamed answers, and clients that stall or leave."""

import asyncio
import json

from tests.soak.scene import SALTS, expect, perhaps_cancelled


async def _post(scene, dice, route, body):
    """The JSON objects of an answer. None if the queue was full or the client left."""
    objects = []

    async def exchange():
        async with scene.http.stream("POST", route, json=body) as response:
            if dice.chance(0.1):
                await asyncio.sleep(dice.moment())
            text = (await response.aread()).decode()
        if response.status_code == 429 or "The queue is full" in text:  # A stream may have begun.
            scene.seen["busy"] += 1
            return
        expect(response.status_code == 200, "A good request is served", body, text)
        lines = (line[6:] for line in text.split("\n") if line.startswith("data: {"))
        objects.extend(map(json.loads, lines if body.get("stream") else [text]))
        expect(objects and not any(o.get("error") for o in objects), "It ends well", body, text)

    await perhaps_cancelled(scene, dice, exchange(), 0.1)
    return objects or None


def _body(dice):
    body = dice.sampling() | {"cache_salt": dice.choice(SALTS)}
    return body | {"stream": dice.chance(0.6)}


async def openai(scene, dice):
    body = _body(dice) | {"return_token_ids": True, "n": dice.choice((1, 1, 1, 2))}
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if dice.chance(0.6):
        route, messages = "/v1/chat/completions", [{"role": "user", "content": scene.prompt(dice)}]
        body |= {"messages": messages, "logprobs": dice.chance(0.7)}
    else:
        route, body = "/v1/completions", body | {"prompt": scene.prompt(dice), "logprobs": 0}
    if objects := await _post(scene, dice, route, body):
        choices, usage = [c for o in objects for c in o["choices"]], objects[-1]["usage"]
        ended = sorted(choice["index"] for choice in choices if choice["finish_reason"])
        expect(ended == [*range(body["n"])], "Each choice ends once", objects)
        count = sum(len(choice.get("token_ids") or ()) for choice in choices)
        expect(0 < usage["completion_tokens"] == count, "Usage adds up", body, objects)


async def anthropic(scene, dice):
    body = _body(dice) | {"messages": [{"role": "user", "content": scene.prompt(dice)}]}
    body.pop("stop", None)
    if objects := await _post(scene, dice, "/v1/messages", body):
        expect(objects[-1]["type"] in ("message", "message_stop"), "A message ends", objects)


async def responses(scene, dice):
    body = _body(dice) | {"input": scene.prompt(dice), "stream": True}
    body["max_output_tokens"] = body.pop("max_tokens")
    if objects := await _post(scene, dice, "/v1/responses", body):
        streamed = [o["delta"] for o in objects if o["type"] == "response.output_text.delta"]
        parts = [p for item in objects[-1]["response"]["output"] for p in item.get("content", ())]
        whole = [part["text"] for part in parts if part["type"] == "output_text"]
        expect("".join(streamed) == "".join(whole), "Streamed text is the whole text", objects)


async def disconnect(scene, dice):
    """Send all or part of a request that has no limit, and hang up."""
    body = json.dumps(_body(dice) | {"prompt": scene.prompt(dice), "max_tokens": None})
    host, port = scene.http.base_url.host, scene.http.base_url.port
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {host}:{port}\r\ncontent-length: {len(body)}"
    request = f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode()
    _, writer = await asyncio.open_connection(host, port)
    writer.write(request[: dice.randrange(len(request))] if dice.chance(0.2) else request)
    await asyncio.sleep(dice.moment() / 2)
    writer.transport.abort()


async def monitor(scene, dice):
    response = await scene.http.get(dice.choice(("/health", "/metrics", "/cache")))
    expect(response.status_code == 200, "The server reports", response.text)


WEIGHTS = {openai: 6, anthropic: 1, responses: 1, disconnect: 2, monitor: 1}
