"""The routes that concern every replica, and how their answers become one."""

from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.types import Message

from llamakv.protocol.failures import WireError
from llamakv.ray.call import REPLICA_HEADER, Forwarded

BROADCAST = ("/reset", "/metrics")


async def ask_all(replicas: DeploymentHandle[Any], call: Forwarded, route: str) -> list[Message]:
    """The worst of the answers, or all replicas' metrics together."""
    try:
        results = await replicas.broadcast("answer", call).results_async(return_exceptions=True)
    except DeploymentUnavailableError:
        results = []
    answers: list[list[Message]] = [r for r in results if not isinstance(r, BaseException)]
    missed = [r for r in results if isinstance(r, BaseException)]
    if not answers or (route == "/reset" and missed):
        raise WireError(503, "Not every replica answered. Send the request again.")
    worst = max(answers, key=lambda answer: answer[0]["status"])
    if route != "/metrics" or worst[0]["status"] != 200:
        return worst
    headers = [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")]
    return [{**worst[0], "headers": headers}, {**worst[-1], "body": _labelled(answers)}]


def _labelled(answers: list[list[Message]]) -> bytes:
    families: dict[str, Metric] = {}
    for start, *rest in answers:
        replica = dict(start["headers"])[REPLICA_HEADER].decode()
        text = b"".join(message.get("body", b"") for message in rest).decode()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                sample.labels["replica"] = replica
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
    collector: Any = SimpleNamespace(collect=families.values)
    return generate_latest(collector)
