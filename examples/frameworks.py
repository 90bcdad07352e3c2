"""pydantic-ai and LangChain on one model inside this process: no server and no socket.

Needs: pip install '.[server]' 'pydantic-ai-slim[openai]' langchain-openai
"""

import asyncio

from langchain_openai import ChatOpenAI
from pydantic import SecretStr
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from llamakv import Engine

RULES = "You are a geography teacher. Answer every question in one short, plain sentence."


async def main() -> None:
    async with (
        Engine("HuggingFaceTB/SmolLM2-135M-Instruct", defaults={"max_tokens": 24}) as engine,
        engine.http_client() as http,
    ):
        provider = OpenAIProvider(api_key="unused", http_client=http)
        agent = Agent(OpenAIChatModel("local", provider=provider), instructions=RULES)
        print((await agent.run("What is the capital of France?")).output)

        model = ChatOpenAI(model="local", api_key=SecretStr("unused"), http_async_client=http)
        message = await model.ainvoke([("system", RULES), ("user", "What is the capital of Peru?")])
        print(message.text)

        usage = message.response_metadata["token_usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"[{cached} of {usage['prompt_tokens']} tokens cached]")


asyncio.run(main())
