"""An agent inside FastAPI. Serve it with `uvicorn examples.agent:app`, or run it for a demo."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Annotated, Any, Literal

import httpx2
from fastapi import Body, FastAPI, Request

from llamakv import Engine

ORDERS = {"ann": {"kettle": "shipped", "lamp": "being packed"}}
customer: ContextVar[str] = ContextVar("customer")


async def order_status(item: Literal["kettle", "lamp"]) -> str:
    """Look up one of the customer's orders.

    Args:
        item: What was ordered.
    """
    # Who is asking comes from the request. The model cannot choose it.
    return f"The {item} is {ORDERS[customer.get()][item]}."


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as app.state.engine:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/customers/{name}/questions")
async def ask(name: str, question: Annotated[str, Body(embed=True)], request: Request) -> Any:
    customer.set(name)
    engine: Engine = request.app.state.engine
    result = await engine.chat(
        question,
        system="You answer questions about orders, in one sentence.",
        tools=[order_status],
        tool_choice="order_status",  # A model this small does not call a tool unless it must.
        max_steps=3,
        max_tokens=60,
        temperature=0,
        cache_salt=name,
    )
    return {"messages": result.messages, "usage": result.usage}


async def demo() -> None:
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://shop")
    async with lifespan(app), client:
        for question in ("Where is my kettle?", "Where is my lamp?"):
            response = await client.post("/customers/ann/questions", json={"question": question})
            messages, usage = response.json().values()
            for message in messages:
                print(f"{message['role']}: {message['content'] or message.get('tool_calls')}")
            print(f"[{usage['cached_tokens']} of {usage['prompt_tokens']} tokens cached]")


if __name__ == "__main__":
    asyncio.run(demo())
