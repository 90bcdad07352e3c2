"""The gateway, the router and the replicas, put together as one application of Ray Serve."""

from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from llamakv.cache.tiers.secret import default_secret
from llamakv.core.config import EngineConfig
from llamakv.host.notes import home
from llamakv.ray.cluster import stay_on_loopback
from llamakv.ray.gateway import Gateway
from llamakv.ray.replica import Replica
from llamakv.ray.router import PrefixRouter
from llamakv.server.access import Access

_PARALLEL = 16
"""The most that an engine chooses by itself."""
_SPARE_CALLS = 64
_DRAIN_SECONDS = 20


@serve.ingress()
class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], access: Access) -> None:
        stay_on_loopback()
        self._gateway = Gateway(replicas, access)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway


def bind(
    model: str,
    config: EngineConfig,
    replicas: int,
    gpus: float,
    access: dict[str, Any],
    strict: bool,
) -> serve.Application:
    if config.cache_secret is None and (config.cache_url or config.cache_store):
        # Left alone, each machine would make up its own, and share nothing.
        config = config.model_copy(update={"cache_secret": default_secret(home())})
    parallel = config.parallel or _PARALLEL
    # More than an engine takes, so that a full queue gives its 429 and does not wait inside Ray.
    calls = parallel + config.max_queue + _SPARE_CALLS
    alone: dict[str, Any] = {} if config.n_threads or gpus else {"max_replicas_per_node": 1}
    engines = serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": config.n_threads or 1, "num_gpus": gpus},
        max_ongoing_requests=calls,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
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
        # It outlives the replicas, to end their last streams with an error event.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS + 5,
    )(Ingress)
    engine = engines.bind(model, config, {**access, "strict": strict})
    return gateway.bind(engine, Access(**access, stored_bytes=0))
