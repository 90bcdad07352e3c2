"""What the manifests of saved documents and conversations share: options, date and drops."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from llamakv.cache.drops import TokenMap
from llamakv.cache.tiers.container import Container
from llamakv.core.errors import StorageError
from llamakv.core.options import check_options, merge
from llamakv.core.tools import Tool
from llamakv.prompt.prompt import Prompt
from llamakv.worker.port import Port

_logger = logging.getLogger("llamakv")

_NOT_SAVED = ("logits_processor", "cancel_event", "overflow", "tools", "schema")


def common_fields(
    options: Mapping[str, Any], now: datetime, prompt: Prompt | None
) -> dict[str, Any]:
    """Code is never saved. A built-in policy is, by its name."""
    policy: Any = options.get("overflow")
    name = type(policy).__name__
    built_in = _built_in_policies().get(name) is type(policy)
    kept = {key: value for key, value in options.items() if key not in _NOT_SAVED}
    if (tools := options.get("tools")) and all(
        isinstance(tool, Tool) and tool.call is None for tool in tools
    ):
        kept["tools"] = [tool.description for tool in tools]
    if (schema := options.get("schema")) is not None and schema.adapter is None:
        kept["schema"] = schema.json
    left_out = [key for key in ("tools", "schema") if options.get(key) and key not in kept]
    if "tools" in left_out:
        kept.pop("tool_choice", None)
    return {
        "options": kept,
        "left_out": left_out,
        "overflow": [name, dataclasses.asdict(policy)] if built_in else None,
        "own_policy": policy is not None and not built_in,
        "date": now.isoformat(),
        "window": None
        if prompt is None or prompt.token_map is None
        else prompt.token_map.to_json(),
    }


def read_common_fields(
    manifest: Mapping[str, Any], port: Port, same_model: bool
) -> tuple[dict[str, Any], datetime, TokenMap | None]:
    options = check_options(manifest["options"])
    token_map = None
    if not isinstance(manifest.get("left_out") or [], list):
        raise TypeError("left_out is no list")
    if manifest["overflow"] is not None:
        name, fields = manifest["overflow"]
        options["overflow"] = _built_in_policies()[name](**fields)
    if not same_model:
        options.pop("logit_bias", None)
    elif manifest["window"] is not None:
        token_map = TokenMap.from_json(manifest["window"])
        port.check_ids(token_map.tokens)
    return options, datetime.fromisoformat(manifest["date"]), token_map


def merged_options(
    port: Port, file: Container, kept: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A file's options, brought within what this engine holds, under those given now."""
    if file.manifest.get("own_policy") and "overflow" not in given:
        _logger.warning("%s was saved with a policy of your own. Pass overflow= again.", file.path)
    for name in ("tools", "schema"):
        if name in (file.manifest.get("left_out") or ()) and name not in given:
            _logger.warning("%s was saved without its code. Pass %s= again.", file.path, name)
    limit = port.facts.limit
    return merge(kept, {"max_context": limit} if kept.get("max_context", 0) > limit else {}, given)


def _built_in_policies() -> Mapping[str, Any]:
    from llamakv.cache.policies import BUILT_IN  # It imports numpy, which an open engine has done.

    return BUILT_IN


@contextlib.contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """For reading a manifest, whose checksum does not say that llamakv wrote it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise StorageError(f"{path} is not laid out as llamakv saves it: {error}") from error
