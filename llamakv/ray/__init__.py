"""Replicas of the server on Ray Serve, behind a router that knows who holds which prefix."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Unpack

from llamakv.core.config import EngineConfig, EngineOptions, make_config
from llamakv.core.errors import InvalidRequestError, LlamaKVError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["application"]


def application(
    model: str | os.PathLike[str],
    *,
    replicas: int = 2,
    gpus: float = 0,
    api_keys: Sequence[str] = (),
    lenient: bool = False,
    cors_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    strict: bool = False,
    config: EngineConfig | None = None,
    **options: Unpack[EngineOptions],
) -> "Application":
    """Replicas of the server, to give to `ray.serve.run`.

    Each replica reserves `gpus` GPUs and `n_threads` CPUs. With neither, each takes a machine of
    its own.

    Args:
        model: A GGUF file, a folder, or `repo[:quant][@revision]` on the Hugging Face Hub.
        replicas: How many engines to run.
        gpus: Each replica's share of a GPU, or whole number of them.
        api_keys: As for `create_app`.
        lenient: As for `create_app`.
        cors_origins: As for `create_app`.
        allowed_hosts: As for `create_app`.
        strict: As for `create_app`.
        config: Engine options, which the keywords override.
        **options: Engine options.

    Raises:
        InvalidRequestError: An argument is not valid.
        LlamaKVError: The `ray` extra is not installed.
    """
    config = make_config(config, options)
    if not isinstance(replicas, int) or replicas < 1:
        raise InvalidRequestError(f"replicas is {replicas!r}. Pass a whole number, 1 or more.")
    if not (0 <= gpus <= 1 or (gpus > 1 and float(gpus).is_integer())):
        raise InvalidRequestError(f"gpus is {gpus!r}. Pass a share from 0 to 1, or a whole number.")
    if not all(map(find_spec, ("ray", "starlette", "prometheus_client"))):
        raise LlamaKVError("Replicas need Ray. In llamakv's folder, run: pip install '.[ray]'")
    from llamakv.ray.deployment import bind

    access = {"api_keys": api_keys, "allowed_hosts": allowed_hosts, "cors_origins": cors_origins}
    return bind(os.fspath(model), config, replicas, gpus, access, strict)
