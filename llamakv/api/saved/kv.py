"""Move a prompt's KV between the pool and a saved file."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.api.handle import Handle
from llamakv.api.waiting import in_thread, result_of
from llamakv.cache.tiers.container import Container
from llamakv.cache.tiers.tier import Tier
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import Settings
from llamakv.prompt.builder import Prompt
from llamakv.worker import report
from llamakv.worker.request import Request

_logger = logging.getLogger("llamakv")

PathName = str | os.PathLike[str]


def checked_path(path: PathName) -> Path:
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise InvalidRequestError(f"The path is {path!r:.60}. Pass the name of a file.")
    return Path(name).expanduser().absolute()


async def model_of(handle: Handle) -> bytes:
    session = handle.session
    return await in_thread(lambda: session.stores.model_digest(session.loaded))


async def has_same_model(handle: Handle, file: Container) -> bool:
    return file.manifest.get("model") == (await model_of(handle)).hex()


@contextlib.asynccontextmanager
async def opened(path: Path, kind: str) -> AsyncIterator[Container]:
    with contextlib.closing(
        await in_thread(lambda: Container.open(path, kind), Container.close)
    ) as file:
        yield file


async def prefill(
    handle: Handle, settings: Settings, prompt: Prompt, source: Container | None = None
) -> Request:
    """Bring a prompt into the pool: from the pool, the file or the tiers, or by computing it."""
    settings = replace(settings, max_tokens=0, cancel_event=None, logit_bias={})
    request, tiers = Request(settings, chat=False), handle.session.tiers
    request.drops.handed_on = True
    if source is not None and (tier := await _tier(handle, source, settings)) is not None:
        request.source = link = tiers.link(tier)
        request.feed.outcome.add_done_callback(lambda _: link.close(0))
    step = handle.submit(
        request, functools.partial(handle.session.prompts.checked, prompt, settings)
    )
    try:
        await result_of(request.feed.outcome)
    except BaseException:
        step.cancel()
        raise
    return request


async def restore(
    handle: Handle, settings: Settings, prompt: Prompt, file: Container
) -> tuple[Request, str | None]:
    """Prefill from a file. Also returns why tokens had to be computed, if any had."""
    request = await prefill(handle, settings, prompt, file)
    usage = report.usage(request)
    if not (computed := usage.prompt_tokens - usage.cached_tokens):
        return request, None
    cause = "it was saved with another model, other KV settings or another llama.cpp"
    if await has_same_model(handle, file):
        cause = "its KV is damaged, or was made with another chat template or other options"
    message = "Rebuilt %d tokens of %s from its text, because %s. Save it again."
    _logger.warning(message, computed, file.path, cause)
    return request, cause


async def save(
    handle: Handle,
    path: Path,
    manifest: Mapping[str, Any],
    settings: Settings,
    prompt: Prompt | None,
) -> None:
    """Replace `path` in one step, with the manifest and the prompt's KV."""
    whole = {**manifest, "model": (await model_of(handle)).hex()}
    for is_last in (False, False, True):  # A busy pool may lose the tokens before they are copied.
        file = await in_thread(lambda: Container.create(path, whole), Container.close)
        with contextlib.closing(file):
            has_kv = prompt is None or await _export(handle, file, settings, prompt)
            if has_kv or is_last:
                await in_thread(file.commit)
                if not has_kv:
                    _logger.warning("%s has all of its text, but lacks KV. Save it again.", path)
                return


async def _export(handle: Handle, file: Container, settings: Settings, prompt: Prompt) -> bool:
    if (tier := await _tier(handle, file, settings)) is None:
        return True
    adapter_digest = (await prefill(handle, settings, prompt)).adapter_digest
    tiers, salt = handle.session.tiers, settings.cache_salt
    return await result_of(
        await handle.on_worker(lambda: tiers.export(tier, salt, adapter_digest, prompt))
    )


async def _tier(handle: Handle, file: Container, settings: Settings) -> Tier | None:
    loaded = handle.session.loaded
    if not (loaded.context.can_save and settings.cache):
        return None
    tier = Tier(file, await model_of(handle), checkpoints=loaded.model.recurrent, salted=False)
    tier.quiet = True  # Opening the file reports what came of it.
    return tier
