"""Serve replicas of a model on Ray, until Ctrl-C or SIGTERM."""

import argparse
import contextlib
import functools
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

from llamakv.config import EngineConfig, make_config
from llamakv.errors import InvalidRequestError, LlamaKVError
from llamakv.models import resolve, usable_cores
from llamakv.progress import LoadMonitor
from llamakv.ray import application, cluster

# A secret among the arguments could be read in the list of processes.
_OPTIONS = [n for n in EngineConfig.model_fields if n not in ("cache_secret", "cache_store")]
_JSON = ("defaults", "tensor_split", "adapters", "media_dirs", "media_hosts", "reply_format")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m llamakv.ray", usage="%(prog)s MODEL [options]", description=__doc__
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A Hub repository, or a path that every machine has.")
    add("--replicas", type=int, default=2, help="How many engines to run. Default: 2.")
    add("--address", help="A Ray cluster, or `auto`. Default: a private one on this machine.")
    add("--gpus", type=float, default=0, help="GPUs for each replica. Default: 0.")
    add("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    add("--port", type=int, default=8000, help="Default: 8000.")
    many = functools.partial(add, action="append", default=[])
    many("--api-key", help="A key that clients must send. Default: those in LLAMAKV_API_KEY.")
    many("--cors-origin", help="An origin whose web pages may call the server.")
    many("--allowed-host", help="A domain name to answer to when there is no key.")
    add("--lenient", action="store_true", help="Ignore unknown fields in requests.")
    group = parser.add_argument_group("engine options, for each replica")
    for name in _OPTIONS:
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=json.loads if name in _JSON else str,
            metavar="JSON" if name in _JSON else "VALUE",
            default=argparse.SUPPRESS,
            help=EngineConfig.model_fields[name].description,
        )
    return parser


def _serve(given: argparse.Namespace) -> None:
    options: dict[str, Any] = {n: value for n, value in vars(given).items() if n in _OPTIONS}
    # Under `uv run`, Ray would copy the project for its workers, and each would compile llama.cpp
    # for longer than Ray waits.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if not given.address:
        _check_port(given.host, given.port)
        os.environ.update(cluster.PRIVATE)
        options.setdefault("n_threads", max(1, usable_cores() // max(1, given.replicas)))
    if options.get("projector") == "none":
        options["projector"] = False
    config = make_config(None, options)
    model = str(Path(given.model).absolute()) if os.path.exists(given.model) else given.model  # noqa: PTH110
    app = application(
        model,
        replicas=given.replicas,
        gpus=given.gpus,
        api_keys=given.api_key or os.environ.get("LLAMAKV_API_KEY", "").split(),
        cors_origins=given.cors_origin,
        allowed_hosts=[given.host, *given.allowed_host],
        lenient=given.lenient,
        config=config,
    )
    if not given.address:
        resolve(model, LoadMonitor(model))
    import ray
    from ray import serve

    cpus = given.replicas * (config.n_threads or 1)
    with ray.init(given.address) if given.address else cluster.private_cluster(cpus):
        # Ray's own handler would end the process before the replicas have drained.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        http, log = {"host": given.host, "port": given.port}, {"log_level": "WARNING"}
        serve.start(http_options=http, logging_config=log)
        try:
            serve.run(app, name="llamakv", logging_config=log)
            print(f"Serving on http://{given.host}:{given.port}", flush=True)
            while True:
                time.sleep(3600)
        except RuntimeError as error:
            status = serve.status().applications.get("llamakv")
            engines = status.deployments.get("Replica") if status else None
            cause = ((engines and engines.message) or str(error)).strip().splitlines()[-1]
            raise LlamaKVError(f"The replicas did not start: {cause}") from None
        finally:
            serve.delete("llamakv")


def _check_port(host: str, port: int) -> None:
    """Ray would try for minutes."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not 0 < port < 1 << 16:
            raise OSError("ports run from 1 to 65535")
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot listen on {host}:{port}: {error}. Pass another --host or --port."
        ) from None


def main() -> int:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(_parser().parse_args())
    except (LlamaKVError, ConnectionError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InvalidRequestError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
