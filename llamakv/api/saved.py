"""What saved documents and conversations share: their options, and KV to and from the file."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from llamakv.api.handle import Handle
from llamakv.api.waiting import in_thread, result_of
from llamakv.cache.policies import BUILT_IN
from llamakv.cache.tiers.container import Container
from llamakv.cache.tiers.tier import Tier
from llamakv.errors import InvalidRequestError, StorageError
from llamakv.options import Settings, check_options
from llamakv.prompt.builder import Prompt
from llamakv.prompt.tokenizer import Tokenizer
from llamakv.prompt.window import Window
from llamakv.worker import report
from llamakv.worker.request import Request

_logger = logging.getLogger("llamakv")

PathName = str | os.PathLike[str]

_NOT_SAVED = ("logits_processor", "cancel_event", "overflow", "tools", "schema")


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
    request.keeps_window = True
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
    adapter = (await prefill(handle, settings, prompt)).adapter
    tiers, salt = handle.session.tiers, settings.cache_salt
    return await result_of(
        await handle.on_worker(lambda: tiers.export(tier, salt, adapter, prompt))
    )


def common_fields(
    options: Mapping[str, Any], now: datetime, prompt: Prompt | None
) -> dict[str, Any]:
    """Code is never saved. A built-in policy is, by its name."""
    policy: Any = options.get("overflow")
    name = type(policy).__name__
    built_in = BUILT_IN.get(name) is type(policy)
    kept = {key: value for key, value in options.items() if key not in _NOT_SAVED}
    if (tools := options.get("tools")) and not any(tool.call for tool in tools):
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
        "window": None if prompt is None or prompt.window is None else prompt.window.to_json(),
    }


def read_common_fields(
    manifest: Mapping[str, Any], tokenizer: Tokenizer, same_model: bool
) -> tuple[dict[str, Any], datetime, Window | None]:
    options, window = check_options(manifest["options"]), None
    if not isinstance(manifest.get("left_out") or [], list):
        raise TypeError("left_out is no list")
    if manifest["overflow"] is not None:
        name, fields = manifest["overflow"]
        options["overflow"] = BUILT_IN[name](**fields)
    if not same_model:
        options.pop("logit_bias", None)
    elif manifest["window"] is not None:
        window = Window.from_json(manifest["window"])
        tokenizer.check(window.tokens)
    return options, datetime.fromisoformat(manifest["date"]), window


def merged_options(
    handle: Handle, file: Container, kept: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A file's options, brought within what this engine holds, under those given now."""
    if file.manifest.get("own_policy") and "overflow" not in given:
        _logger.warning("%s was saved with a policy of your own. Pass overflow= again.", file.path)
    for name in ("tools", "schema"):
        if name in (file.manifest.get("left_out") or ()) and name not in given:
            _logger.warning("%s was saved without its code. Pass %s= again.", file.path, name)
    limit = handle.session.prompts.limit
    return {
        **kept,
        **({"max_context": limit} if kept.get("max_context", 0) > limit else {}),
        **given,
    }


@contextlib.contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """For reading a manifest, whose checksum does not say that llamakv wrote it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise StorageError(f"{path} is not laid out as llamakv saves it: {error}") from error


async def _tier(handle: Handle, file: Container, settings: Settings) -> Tier | None:
    loaded = handle.session.loaded
    if not (loaded.context.can_save and settings.cache):
        return None
    tier = Tier(file, await model_of(handle), checkpoints=loaded.model.recurrent, salted=False)
    tier.quiet = True  # Opening the file reports what came of it.
    return tier
