"""The routes that give a prompt to a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llamakv.api.engine import Engine, port_of, start_classify, start_score
from llamakv.api.reply import Reply
from llamakv.protocol.chat import read_chat
from llamakv.protocol.completions import EchoWriter, read_completion, read_tokenizing
from llamakv.protocol.embeddings import EmbeddingRequest, report_of
from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields
from llamakv.protocol.infill import read_infill
from llamakv.protocol.job import Job, Writer
from llamakv.protocol.messages import read_messages
from llamakv.protocol.rerank import RerankRequest
from llamakv.protocol.responses import read_response
from llamakv.protocol.scores import ScoreWriter, read_scoring
from llamakv.server.answering import answer, prompt_ids
from llamakv.server.echo import echoes
from llamakv.server.exchange import Exchange
from llamakv.server.foreign_ids import refuse_foreign_ids
from llamakv.server.long_chats import LongChats
from llamakv.server.metrics import Metrics
from llamakv.server.pool import ModelPool, Served

Read = Callable[[Fields, str], tuple[Job, Writer]]


@dataclass(frozen=True, slots=True)
class Inference:
    """The handlers of the routes that use a model."""

    pool: ModelPool
    metrics: Metrics
    long_chats: LongChats

    async def chat(self, exchange: Exchange) -> None:
        await self._generate(exchange, read_chat)

    async def completion(self, exchange: Exchange) -> None:
        await self._generate(exchange, read_completion)

    async def infill(self, exchange: Exchange) -> None:
        await self._generate(exchange, read_infill)

    async def message(self, exchange: Exchange) -> None:
        await self._generate(exchange, read_messages)

    async def response(self, exchange: Exchange) -> None:
        await self._generate(exchange, partial(read_response, stored=exchange.caller.stored))

    async def score(self, exchange: Exchange) -> None:
        await self._score(exchange, "continuations", start_score)

    async def classify(self, exchange: Exchange) -> None:
        await self._score(exchange, "labels", start_classify)

    async def input_tokens(self, exchange: Exchange) -> None:
        tokens = await self._tokens(exchange, partial(read_response, stored=exchange.caller.stored))
        await exchange.json({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def stored_response(self, exchange: Exchange) -> None:
        stored = exchange.caller.stored
        response_id = exchange.request.path_params["id"]
        if exchange.request.method == "DELETE":
            stored.delete(response_id)
            await exchange.json({"id": response_id, "object": "response", "deleted": True})
        elif exchange.request.query_params.get("stream", "").lower() == "true":
            raise WireError(400, "A stored response cannot be streamed. Leave stream out.")
        else:
            await exchange.json(stored.response(response_id))

    async def count_tokens(self, exchange: Exchange) -> None:
        await exchange.json({"input_tokens": len(await self._tokens(exchange, read_messages))})

    async def tokenize(self, exchange: Exchange) -> None:
        read = read_chat if "messages" in exchange.body.left else _read_text
        tokens = await self._tokens(exchange, read)
        await exchange.json({"tokens": tokens, "count": len(tokens)})

    async def detokenize(self, exchange: Exchange) -> None:
        body = exchange.body
        served = self.pool.find(body.take("model", str))
        tokens = body.need("tokens", list)
        skip = body.take("skip_special_tokens", bool, False)
        exchange.refuse_unknown()
        async with self.pool.use(served) as engine:
            text = await engine.detokenize(tokens, skip_special_tokens=skip)
        await exchange.json({"text": text})

    async def embeddings(self, exchange: Exchange) -> None:
        served = self.pool.find(exchange.body.take("model", str))
        request = EmbeddingRequest(exchange.body)
        normalize = exchange.body.take("normalize", bool, True)
        exchange.refuse_unknown()
        async with self.pool.use(served) as engine:
            await refuse_foreign_ids(request, engine)
            done = await engine.embed(
                request.inputs,
                normalize=normalize,
                truncate=request.truncate,
                dimensions=request.dimensions,
                input_type=request.input_type,
            )
        report = report_of(done.usage, done.truncated)
        await exchange.json(request.answer(done.vectors, report, served.name))

    async def rerank(self, exchange: Exchange) -> None:
        served = self.pool.find(exchange.body.take("model", str))
        request = RerankRequest(exchange.body)
        exchange.refuse_unknown()
        async with self.pool.use(served) as engine:
            done = await engine.rerank(request.query, request.texts, truncate=request.truncate)
        report = report_of(done.usage, done.truncated)
        await exchange.json(request.answer(done.scores, done.order, report, served.name))

    def _read(self, exchange: Exchange, read: Read) -> tuple[Served, Job, Writer]:
        served = self.pool.find(exchange.body.take("model", str))
        job, writer = read(exchange.body, served.name)
        exchange.refuse_unknown()
        if exchange.caller.key_salt is not None and job.options.get("priority", 0) > 0:
            raise exchange.body.error(
                "priority", "would put this key ahead of others. Use 0 or less."
            )
        job.options["cache_salt"] = exchange.caller.salt(job.options.get("cache_salt"))
        return served, job, writer

    async def _generate(self, exchange: Exchange, read: Read) -> None:
        served, job, writer = self._read(exchange, read)
        async with self.pool.use(served) as engine:
            _check_ends(engine, job)
            if isinstance(writer, EchoWriter):
                writer.echoes = await echoes(engine, job)
            for result in await answer(exchange, engine, job, writer, self.long_chats):
                self.metrics.observe(served.name, result)

    async def _score(
        self, exchange: Exchange, field: str, start: Callable[..., Reply[Any]]
    ) -> None:
        served, job, writer = self._read(exchange, partial(read_scoring, field=field))
        assert isinstance(writer, ScoreWriter)
        async with self.pool.use(served) as engine:
            result = await start(engine, job.prompts[0], writer.given, **job.options)
        self.metrics.observe(served.name, result)
        await exchange.json(writer.answer(result.parsed, result.usage))

    async def _tokens(self, exchange: Exchange, read: Read) -> list[int]:
        served, job, _ = self._read(exchange, read)
        async with self.pool.use(served) as engine:
            _check_ends(engine, job)
            return await prompt_ids(engine, job, job.prompts[0])


def _check_ends(engine: Engine, job: Job) -> None:
    """A model's own generation_config.json names the tokens that it ends on anyway."""
    own = port_of(engine).facts.end_of_generation
    if not all(
        type(token) is int and token in own for token in job.options.pop("eos_token_id", ())
    ):
        message = f"eos_token_id may hold only the model's own, {sorted(own)}. Use stop_strings."
        raise WireError(400, message, param="generation_config.eos_token_id")


def _read_text(body: Fields, _: str) -> tuple[Job, Writer]:
    """vLLM calls the text `prompt`, and llama-server `content`."""
    name = next((name for name in ("prompt", "content") if name in body.left), "text")
    return Job(prompts=[body.need(name, str)], options=read_tokenizing(body), chat=False), Writer()
