"""The prompts that sentence-transformers puts before a query and before a document."""

from pathlib import Path

from llamakv.core.embedding import POOLS_PROMPT_KEY, PROMPT_KEY
from llamakv.models.convert.checkpoint import Damaged, read_json
from llamakv.models.convert.layout import Metadata
from llamakv.models.sources import POOLING, PROMPTS


def prompt_metadata(folder: Path) -> Metadata:
    config = read_json(folder / PROMPTS)
    prompts = config.get("prompts") or {}
    names: dict[str, list[str | None]] = {
        "query": ["query"],
        "document": ["document", "passage", "corpus"],
        "default": [config.get("default_prompt_name")],
    }
    chosen = {
        ours: next((prompts[name] for name in theirs if prompts.get(name)), "")
        for ours, theirs in names.items()
        if any(name in prompts for name in theirs)
    }
    if not all(isinstance(prompt, str) for prompt in chosen.values()):
        raise Damaged(f"a prompt in {PROMPTS} is not text")
    keys: Metadata = {PROMPT_KEY.format(name): prompt for name, prompt in chosen.items()}
    if read_json(folder / POOLING).get("include_prompt") is False:
        keys[POOLS_PROMPT_KEY] = False
    return keys
