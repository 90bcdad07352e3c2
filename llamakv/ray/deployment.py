"""The gateway, the router and the replicas, put together as one application of Ray Serve."""

import os
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from llamakv.cache.tiers.secret import _kept
from llamakv.config import EngineConfig
from llamakv.models.store import home
from llamakv.ray.cluster import stay_on_loopback
from llamakv.ray.gateway import Gateway
from llamakv.ray.replica import Replica
from llamakv.ray.router import PrefixRouter

_PARALLEL = 16
_SPARE_CALLS = 64


@serve.ingress()
class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        stay_on_loopback()
        self._gateway = Gateway(replicas)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway


def bind(
    model: str, config: EngineConfig, replicas: int, gpus: float, server: dict[str, Any]
) -> serve.Application:
    if config.cache_secret is None and (config.cache_url or config.cache_store):
        # Left alone, each machine would make up its own, and share nothing.
        secret = os.environ.get("LLAMAKV_CACHE_SECRET") or _kept(home() / "cache-secret")
        config = config.model_copy(update={"cache_secret": secret})
    parallel = config.parallel or _PARALLEL
    # More than an engine takes, so that a full queue gives its 429 and does not wait inside Ray.
    calls = parallel + config.max_queue + _SPARE_CALLS
    alone: dict[str, Any] = {} if config.n_threads or gpus else {"max_replicas_per_node": 1}
    engines = serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": config.n_threads or 1, "num_gpus": gpus},
        max_ongoing_requests=calls,
        max_constructor_retry_count=1,
        request_router_config={
            "request_router_class": PrefixRouter,
            "request_router_kwargs": {"parallel": parallel},
        },
        **alone,
    )(Replica)
    gateway = serve.deployment(
        name="Gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=replicas * calls,
    )(Ingress)
    return gateway.bind(engines.bind(model, config, server))
