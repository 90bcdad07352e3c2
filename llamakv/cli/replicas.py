"""The `python -m llamakv.ray` command."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from llamakv.cli import streams
from llamakv.cli.bars import progress_bars
from llamakv.cli.flags import make_engine_config, with_option_flags
from llamakv.cli.serve import SWITCH, ApiKeys, Repeated, listen, warn_if_open
from llamakv.cli.usage import UsageError, make_app
from llamakv.core.errors import InvalidRequestError, LlamaKVError
from llamakv.core.progress import LoadMonitor
from llamakv.host import usable_cores
from llamakv.models import resolve
from llamakv.ray import application, cluster

app = make_app("python -m llamakv.ray")


@app.default
@with_option_flags
def deploy(
    model: str,
    /,
    *,
    replicas: int = 2,
    address: str | None = None,
    gpus: float = 0,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8000,
    api_key: ApiKeys = None,
    strict: Annotated[bool, SWITCH] = False,
    lenient: Annotated[bool, SWITCH] = False,
    cors_origin: Repeated = None,
    allowed_host: Repeated = None,
    **flags: Any,
) -> int:
    """Serve replicas of a model on Ray, until Ctrl-C or SIGTERM.

    Args:
        model: A Hub repository, or a path that every machine has.
        replicas: How many engines to run.
        address: A Ray cluster, or `auto`. Default: a private one on this machine.
        gpus: GPUs for each replica.
        host: The address to listen on. 0.0.0.0 lets other machines in.
        port: The port to listen on.
        api_key: A key that clients must send. Each has its own cache. May be repeated.
        strict: Refuse unknown fields, hints, hosted tools and other models' names.
        lenient: Has no effect, since it is the default.
        cors_origin: An origin whose web pages may call the server. May be repeated.
        allowed_host: A domain name to answer to when there is no key. May be repeated.
    """
    # Under `uv run`, Ray would copy the project for its workers, and each would compile llama.cpp
    # for longer than Ray waits.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if address is None:
        os.environ.update(cluster.PRIVATE)
        if flags.get("n_threads") is None:
            flags["n_threads"] = max(1, usable_cores() // max(1, replicas))
    config = make_engine_config(flags, on_disk=False)  # This user's folder is not on every machine.
    model = str(Path(model).absolute()) if os.path.exists(model) else model  # noqa: PTH110
    try:
        deployment = application(
            model,
            replicas=replicas,
            gpus=gpus,
            api_keys=api_key or (),
            cors_origins=cors_origin or (),
            allowed_hosts=[host, *(allowed_host or ())],
            strict=strict,
            config=config,
        )
    except InvalidRequestError as error:
        raise UsageError(str(error)) from None
    import ray

    from llamakv.ray.running import serve_until_stopped

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if address is None:
            with listen(host, port) as bound:  # Ray would try a taken port for minutes.
                warn_if_open(bound, api_key)
            with progress_bars() as draw:
                resolve(model, LoadMonitor(model, draw))
            stack.enter_context(cluster.private_cluster(replicas * flags["n_threads"]))
        else:
            try:
                stack.enter_context(ray.init(address))
            except ConnectionError as error:
                raise LlamaKVError(str(error)) from None
        url = f"http://{host}:{port}"
        serve_until_stopped(deployment, host, port, lambda: streams.write(f"Serving on {url}\n"))
    return 0
