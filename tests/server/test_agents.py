"""The providers' own agent loops, with their defaults, on a server on loopback."""

import asyncio

import agents
import anthropic
import httpx2
import openai
import pytest

from tests.engines import saying
from tests.server.serving import call

QUESTION = "What is the weather in Oslo?"


@pytest.fixture
def weather(script):
    def weather(city: str) -> str:
        """Tell today's weather.

        Args:
            city: Where.
        """
        weather.cities.append(city)
        return "Snow"

    weather.cities = []
    script.processor = saying(call("Oslo"), "It snows.")
    return weather


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_agents_default_agent_calls_a_tool_and_answers(url, weather, streamed):
    async def run():
        async with httpx2.AsyncClient(trust_env=False) as http:
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=http)
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent(name="Guide", tools=[agents.function_tool(weather)])
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    result = asyncio.run(run())
    assert (result.final_output, weather.cities) == ("It snows.", ["Oslo"])
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens >= first.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropics_tool_runner_calls_a_tool_and_answers(claude, weather, streamed):
    runner = claude.beta.messages.tool_runner(
        model="claude-of-any-name",
        max_tokens=200,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        stream=streamed,
    )
    first, second = (step.get_final_message() if streamed else step for step in runner)
    assert (second.content[0].text, weather.cities) == ("It snows.", ["Oslo"])
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= prompt
