"""A chat app whose workers share one model and their users' chats. docs/apps.md explains it.

llamakv serve HuggingFaceTB/SmolLM2-135M-Instruct
uvicorn --app-dir examples/web app:app --workers 4 --port 8080
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import StreamingResponse

from llamakv import (
    ConversationProtocol,
    DropOldTurns,
    EngineProtocol,
    InvalidRequestError,
    LlamaKVError,
    RemoteEngine,
)

SERVER = os.environ.get("LLM_URL", "http://localhost:8000")
DATABASE = os.environ.get("CHATS_FILE", "chats.sqlite")
TURN_SECONDS = 120

# A proxy that has logged the user in sets this header. In your app, use your own sessions.
User = Annotated[str, Header(alias="x-user", min_length=1, max_length=200)]


async def sql(statement: str, *values: object) -> list[Any]:
    def run() -> list[Any]:
        with contextlib.closing(sqlite3.connect(DATABASE)) as database, database:
            return database.execute(statement, values).fetchall()

    return await anyio.to_thread.run_sync(run)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each worker."""
    await sql(
        "CREATE TABLE IF NOT EXISTS chats (user TEXT, name TEXT, messages TEXT DEFAULT '[]', "
        "held_until REAL, PRIMARY KEY (user, name))"
    )
    async with RemoteEngine(SERVER) as app.state.engine:
        yield


app = FastAPI(lifespan=lifespan)


def get_engine(request: Request) -> EngineProtocol:
    """A test overrides this with a FakeEngine."""
    engine: EngineProtocol = request.app.state.engine
    return engine


@contextlib.asynccontextmanager
async def held_chat(
    engine: EngineProtocol, user: str, name: str
) -> AsyncIterator[ConversationProtocol]:
    """The chat, which no other request gets until it has been saved.

    The hold outlasts the turn's timeout, and runs out by itself if this worker dies.
    """
    until = time.time() + TURN_SECONDS + 10
    found = await sql(
        "INSERT INTO chats (user, name, held_until) VALUES (?, ?, ?) ON CONFLICT DO "
        "UPDATE SET held_until = excluded.held_until WHERE held_until < ? RETURNING messages",
        *(user, name, until, time.time()),
    )
    if not found:
        raise HTTPException(409, "This chat is still replying.")
    chat = engine.conversation(json.loads(found[0][0]), cache_salt=user, overflow=DropOldTurns())
    try:
        yield chat
    finally:
        with anyio.CancelScope(shield=True):  # Also if the user has left.
            await sql(
                "UPDATE chats SET messages = ?, held_until = 0 "
                "WHERE user = ? AND name = ? AND held_until = ?",
                *(json.dumps(chat.messages), user, name, until),
            )


async def get_cleanup() -> AsyncIterator[contextlib.AsyncExitStack]:
    """It is closed after the response, however that has ended."""
    async with contextlib.AsyncExitStack() as cleanup:
        yield cleanup


@app.post("/chats/{name}")
async def send(
    name: str,
    text: Annotated[str, Body(embed=True)],
    user: User,
    engine: Annotated[EngineProtocol, Depends(get_engine)],
    cleanup: Annotated[contextlib.AsyncExitStack, Depends(get_cleanup)],
) -> StreamingResponse:
    """A user who leaves stops the reply, and the chat keeps as much as they were sent."""
    chat = await cleanup.enter_async_context(held_chat(engine, user, name))
    try:
        reply = chat.send(text, timeout=TURN_SECONDS)
        await cleanup.enter_async_context(reply)  # A refusal comes now, and can be a status.
    except InvalidRequestError as error:
        raise HTTPException(400, str(error)) from error
    except LlamaKVError as error:
        raise HTTPException(503, "The model is busy or down. Try again later.") from error

    async def pieces() -> AsyncIterator[str]:
        async for piece in reply:
            yield piece
        await cleanup.aclose()  # Before the stream ends, since the next message may follow at once.

    return StreamingResponse(pieces(), media_type="text/plain")


@app.get("/chats/{name}")
async def history(name: str, user: User) -> Any:
    found = await sql("SELECT messages FROM chats WHERE user = ? AND name = ?", user, name)
    return json.loads(found[0][0]) if found else []
