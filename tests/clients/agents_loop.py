"""An agent with a tool, as the OpenAI Agents SDK's users write it. It prints JSON.

The server and the model are named by OPENAI_BASE_URL and OPENAI_DEFAULT_MODEL.
"""

import asyncio
import json

from agents import Agent, Runner, function_tool
from agents.models.default_models import get_default_model_settings

sums = []


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    sums.append(a + b)
    return a + b


async def main():
    agent = Agent(name="Clerk", instructions="Use the tool.", tools=[add])
    whole = await Runner.run(agent, "What is 1 + 2?")
    streamed = Runner.run_streamed(agent, "What is 1 + 2?")
    async for _ in streamed.stream_events():
        pass
    # What it sends to its own default model, with the conversation kept by the server.
    agent = agent.clone(model_settings=get_default_model_settings("gpt-5.1"))
    chained = await Runner.run(agent, "Again?", previous_response_id=whole.last_response_id)
    runs = whole, streamed, chained
    first_prompts = [x.raw_responses[0].usage.input_tokens for x in runs]
    print(json.dumps([[x.final_output for x in runs], sums, first_prompts]))


asyncio.run(main())
