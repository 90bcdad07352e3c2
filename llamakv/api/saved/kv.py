"""Move a prompt's KV between the pool and a saved file."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.api.saved.order import SaveOrder
from llamakv.cache.tiers.container import Container
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.core.results import Result
from llamakv.core.waiting import in_thread
from llamakv.prompt.inputs import BuiltInput
from llamakv.prompt.prompt import Prompt
from llamakv.worker.port import Outcome, Port, RequestSpec

_logger = logging.getLogger("llamakv")

PathName = str | os.PathLike[str]


def checked_path(path: PathName) -> Path:
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise InvalidRequestError(f"The path is {path!r:.60}. Pass the name of a file.")
    return Path(name).expanduser().absolute()


async def has_same_model(port: Port, file: Container) -> bool:
    return file.manifest.get("model") == (await port.model_digest()).hex()


@contextlib.asynccontextmanager
async def opened(path: Path, kind: str) -> AsyncIterator[Container]:
    with contextlib.closing(
        await in_thread(lambda: Container.open(path, kind), Container.close)
    ) as file:
        yield file


async def prefill(
    port: Port, settings: Settings, prompt: Prompt, file: Container | None = None
) -> Outcome:
    """Bring a prompt into the pool: from the pool, the file or the tiers, or by computing it."""
    spec = RequestSpec(
        kind="prefill",
        prompt=BuiltInput(prompt),
        settings=replace(settings, max_tokens=0, cancel_event=None, logit_bias={}),
        hands_on_drops=True,
        source=await port.file_tier(file) if file is not None and settings.cache else None,
    )
    return await port.submit(spec).outcome()


async def restore(
    port: Port, settings: Settings, prompt: Prompt, file: Container
) -> tuple[Outcome, str | None]:
    """Prefill from a file. Also returns why tokens had to be computed, if any had."""
    outcome = await prefill(port, settings, prompt, file)
    assert isinstance(outcome.result, Result)
    usage = outcome.result.usage
    if not (computed := usage.prompt_tokens - usage.cached_tokens):
        return outcome, None
    cause = "it was saved with another model, other KV settings or another llama.cpp"
    if await has_same_model(port, file):
        cause = "its KV is damaged, or was made with another chat template, release or options"
    message = "Rebuilt %d tokens of %s from its text, because %s. Save it again."
    _logger.warning(message, computed, file.path, cause)
    return outcome, cause


async def save(
    port: Port,
    path: Path,
    manifest: Mapping[str, Any],
    settings: Settings,
    prompt: Prompt | None,
    order: SaveOrder | None = None,
) -> None:
    """Replace `path` in one step, with the manifest and the prompt's KV.

    A caller that has awaited anything since it took the contents passes its `order` from then.
    """
    order = order or SaveOrder()
    whole = {**manifest, "model": (await port.model_digest()).hex()}
    for is_last in (False, False, True):  # A busy pool may lose the tokens before they are copied.
        file = await in_thread(lambda: Container.create(path, whole), Container.close)
        with contextlib.closing(file):
            has_kv = prompt is None or await _export(port, file, settings, prompt)
            if has_kv or is_last:
                await in_thread(functools.partial(file.commit, order.replace))
                if not has_kv:
                    _logger.warning("%s has all of its text, but lacks KV. Save it again.", path)
                return


async def _export(port: Port, file: Container, settings: Settings, prompt: Prompt) -> bool:
    """Copy the prompt's KV into the file. False if the pool lost some of it first."""
    if not settings.cache or (tier := await port.file_tier(file)) is None:
        return True
    await prefill(port, settings, prompt)
    return await port.export(tier, prompt, settings)
