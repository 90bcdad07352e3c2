"""Several callers at once behind one long system prompt, which is computed a single time."""

import asyncio
from pydoc_data.topics import topics

from llamakv import Engine

SYSTEM = f"Answer in one sentence, from this text:\n\n{topics['with']}"
QUESTIONS = ["What is a context manager?", "When is __exit__ called?", "What does __enter__ do?"]


async def main() -> None:
    async with Engine("HuggingFaceTB/SmolLM2-135M-Instruct", defaults={"max_tokens": 40}) as engine:
        results = await asyncio.gather(*(engine.chat(q, system=SYSTEM) for q in QUESTIONS))
        for question, result in zip(QUESTIONS, results, strict=True):
            print(question, result.text)
        stats = engine.stats()
        print(f"[{stats.cached_tokens} of {stats.prompt_tokens} tokens cached]")


asyncio.run(main())
