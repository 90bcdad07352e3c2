"""Text completions' `echo`: each prompt as text, with its tokens' logprobs if they are wanted."""

from collections import defaultdict

from llamakv.api.engine import Engine, port_of
from llamakv.api.requests import settings_for
from llamakv.core.results import Logprob
from llamakv.protocol.completions import Echo
from llamakv.protocol.job import Job
from llamakv.server.answering import prompt_ids

_FOR_SCORING = (
    "top_logprobs",
    "adapter",
    "cache",
    "cache_salt",
    "max_context",
    "priority",
    "timeout",
)
_TOKENIZING = ("add_bos", "parse_special")
_PROMPTS_AT_ONCE = 16


async def echoes(engine: Engine, job: Job) -> list[Echo]:
    """One for each prompt. What is computed for the logprobs stays cached for the replies."""
    port = port_of(engine)
    settings_for(port, {k: v for k, v in job.options.items() if k not in _TOKENIZING})
    texts = [p if isinstance(p, str) else await engine.detokenize(p) for p in job.prompts]
    if not job.options.get("logprobs"):
        return [Echo(text) for text in texts]
    ids = [await prompt_ids(engine, job, prompt) for prompt in job.prompts]
    options = {name: job.options[name] for name in _FOR_SCORING if name in job.options}
    # Prompts that are scored together share the logits of their common start.
    alike = defaultdict(list)
    for n, tokens in enumerate(ids):
        if len(tokens) > 1:
            alike[tokens[0]].append(n)
    scored: dict[int, list[Logprob]] = {}
    for first, indices in alike.items():
        for start in range(0, len(indices), _PROMPTS_AT_ONCE):
            group = indices[start : start + _PROMPTS_AT_ONCE]
            scores = await engine.score([first], [ids[n][1:] for n in group], **options)
            scored |= {n: score.logprobs for n, score in zip(group, scores, strict=True)}
    found = []
    for n, text in enumerate(texts):
        heads = [Logprob(token, await engine.detokenize([token]), 0.0) for token in ids[n][:1]]
        found.append(Echo(text, heads + scored.get(n, [])))
    return found
