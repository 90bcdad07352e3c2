"""A conversation: the history is an ordinary list, and each turn computes only what is new."""

import asyncio
from typing import Any

from llamakv import Engine


async def main() -> None:
    async with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        messages: list[dict[str, Any]] = []
        for question in ("What is the capital of France?", "What is the capital of Italy?"):
            messages.append({"role": "user", "content": question})
            reply = engine.chat(messages, max_tokens=60, temperature=0)
            async for text in reply:
                print(text, end="", flush=True)
            result = await reply
            messages += result.messages
            print(f"\n[{result.usage.cached_tokens} of {result.usage.prompt_tokens} tokens cached]")


asyncio.run(main())
