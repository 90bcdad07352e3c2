"""Questions over a few texts. The saved set opens with nothing to compute."""

import asyncio
import tempfile
from pathlib import Path

from llamakv import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANDBOOK = {
    "office.md": "The office opens at 8:00 and closes at 18:00. The wifi password is tulip42.",
    "leave.md": "Everyone has 28 days of paid leave a year. Ask for it two weeks ahead.",
    "travel.md": "Take the train for trips under 600 km. Hotels may cost up to 120 euros a night.",
}
QUESTIONS = ["What is the wifi password?", "How many days of paid leave are there?"]


async def main(path: Path) -> None:
    for _ in range(2):  # The second engine stands for a restart.
        async with Engine(MODEL) as engine:
            docs = await engine.documents(path)
            await docs.sync(HANDBOOK)
            await docs.save()
            print(f"Computed {engine.stats().decoded_tokens} of {docs.token_count} tokens.")
            for result in await asyncio.gather(*(docs.ask(q, max_tokens=30) for q in QUESTIONS)):
                usage = result.usage
                print(
                    f"{result.text} [{usage.cached_tokens} of {usage.prompt_tokens} tokens cached]"
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "handbook.llamakv"))
