"""Batch extraction: every row is valid or has its own error, and the rules are read once."""

import asyncio
from typing import Literal

from pydantic import BaseModel, Field

from llamakv import Engine

RULES = (
    "Read the note, and write its invoice as JSON with the keys customer, amount and currency. "
    'For "Mia owes 40 euros." write {"customer": "Mia", "amount": 40, "currency": "euros"}.'
)
NOTES = ["Tom owes 120 dollars.", "Send Aiko a bill for 75 euros.", "Omar must pay 9 pounds."]


class Invoice(BaseModel):
    customer: str = Field(max_length=40)
    amount: int = Field(ge=0, le=1_000_000)
    currency: Literal["dollars", "euros", "pounds"]


async def main() -> None:
    async with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        async for row in engine.map(NOTES, system=RULES, schema=Invoice, temperature=0):
            print(row.input, "->", row.error or (row.result and row.result.parsed))
        stats = engine.stats()
        print(f"[{stats.cached_tokens} of {stats.prompt_tokens} tokens cached]")


asyncio.run(main())
