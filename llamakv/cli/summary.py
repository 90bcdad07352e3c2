"""Say in a line how a reply went."""

from llamakv.core.config import EngineConfig
from llamakv.core.results import Result


def turn_summary(result: Result) -> str:
    usage, speed = result.usage, result.timings.tokens_per_second
    line = (
        f"{usage.prompt_tokens:,} prompt tokens ({usage.cached_tokens:,} cached), "
        f"{usage.completion_tokens:,} generated"
    )
    return line if speed is None else f"{line}, {speed:,.1f} tokens/s"


def why_cut_off(
    result: Result, config: EngineConfig, fix: str = "Shorten the prompt"
) -> str | None:
    if result.finish_reason != "length":
        return None
    if result.usage.completion_tokens == (most := config.defaults.get("max_tokens")):
        return f"The answer was cut off at --max-tokens {most}."
    return (
        f"The answer was cut off: the context is full at {result.usage.total_tokens:,} tokens. "
        f"{fix}, or raise --n-ctx if the model allows it."
    )
