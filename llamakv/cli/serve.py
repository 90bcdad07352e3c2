"""The `serve` command."""

import ipaddress
import logging
import socket
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators
from pydantic import ByteSize, TypeAdapter

from llamakv.cli import streams
from llamakv.cli.bars import progress_bars
from llamakv.cli.flags import make_engine_config, with_option_flags
from llamakv.cli.log import show_log
from llamakv.cli.usage import UsageError
from llamakv.core.errors import InvalidRequestError

SWITCH = Parameter(negative=(), show_default=False)
_REPEATED = Parameter(negative=(), json_list=False, metavar="TEXT")
_SECONDS = Parameter(validator=validators.Number(gte=0, lte=1e9))
Repeated = Annotated[list[str] | None, _REPEATED]
ApiKeys = Annotated[Repeated, Parameter(env_var="LLAMAKV_API_KEY")]


@with_option_flags
def serve(
    models: Annotated[list[str], _REPEATED],
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    api_key: ApiKeys = None,
    strict: Annotated[bool, SWITCH] = False,
    lenient: Annotated[bool, SWITCH] = False,
    cors_origin: Repeated = None,
    allowed_host: Repeated = None,
    max_body_size: Annotated[str, Parameter(metavar="SIZE")] = "32MiB",
    idle_seconds: Annotated[float, _SECONDS] = 300,
    drain_seconds: Annotated[float, _SECONDS] = 25,
    verbose: Annotated[bool, SWITCH] = False,
    **flags: Any,
) -> int:
    """Serve OpenAI's and Anthropic's APIs over HTTP, with a chat page at /.

    Args:
        models: Each a .gguf file, a folder or a repository. NAME=MODEL serves it under that name.
        host: The address to listen on. 0.0.0.0 lets other machines in.
        port: The port to listen on. 0 picks a free one.
        api_key: A key that clients must send. Each has its own cache. May be repeated.
        strict: Refuse unknown fields, hints, hosted tools and other models' names.
        lenient: Has no effect, since it is the default.
        cors_origin: An origin whose web pages may call the server. May be repeated.
        allowed_host: A domain name to answer to when there is no key. May be repeated.
        max_body_size: The largest request.
        idle_seconds: With several models, unload one that is unused for this long. 0 is never.
        drain_seconds: How long running requests may go on after SIGTERM or Ctrl-C.
        verbose: Show the log, with a line for each request.
    """
    import asyncio

    from llamakv.server import ModelPool, create_app
    from llamakv.server.running import Server

    show_log(verbose)
    # uvicorn's warnings are about clients' mistakes, which they are told of.
    logging.getLogger("uvicorn").setLevel(logging.WARNING if verbose else logging.ERROR)
    try:
        pool = ModelPool(
            _named(models), config=make_engine_config(flags), idle_seconds=idle_seconds
        )
        app = create_app(
            pool,
            api_keys=api_key or (),
            strict=strict,
            cors_origins=cors_origin or (),
            allowed_hosts=[host, *(allowed_host or ())],
            max_body_size=_size(max_body_size),
        )
    except InvalidRequestError as error:
        raise UsageError(str(error)) from None
    bound = listen(host, port)

    def announce() -> None:
        address, chosen = bound.getsockname()[:2]
        warn_if_open(bound, api_key)
        shown = f"[{address}]" if ":" in address else address
        streams.note(f"Serving {', '.join(pool.served)} at http://{shown}:{chosen}")

    async def run() -> None:
        if pool.pinned is not None:
            with progress_bars() as draw:
                pool.pinned.listeners = [draw] if draw else []
                await pool.__aenter__()
                pool.pinned.listeners = []
        await Server(app, pool, drain_seconds, announce).serve([bound])

    with bound:
        asyncio.run(run())
    return 0


def listen(host: str, port: int) -> socket.socket:
    from llamakv.server.running import bind

    try:
        return bind(host, port)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error}. Change --host or --port."
        ) from None


def warn_if_open(bound: socket.socket, api_keys: list[str] | None) -> None:
    if not api_keys and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        streams.report("Anyone who can reach this machine can use it. Set --api-key.")


def _named(models: list[str]) -> dict[str, str]:
    from llamakv.models.info import name_of

    named: dict[str, str] = {}
    for model in models:
        name, _, source = model.partition("=")
        if not (name and source) or Path(model).exists():
            name = ""
            source = model
        default = name_of(source)  # It also finds a mistyped path now, and not at first use.
        if (name := name or default) in named:
            raise UsageError(f"Two models are called {name}. Give one as NAME=MODEL.")
        named[name] = source
    return named


def _size(text: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValueError:
        raise UsageError(
            f"--max-body-size {text!r:.40} is not a size. Write it as 32MiB."
        ) from None
