"""LlamaIndex: a stream, and an agent that calls a tool."""

import asyncio
import os

from llama_index.core.agent.workflow import FunctionAgent


def weather(city: str) -> str:
    """The weather in a city."""
    print(f"Sunny in {city}.")
    return "Sunny."


async def ask(llm):
    print("".join(chunk.delta for chunk in llm.stream_complete("Say hello.")))
    print(await FunctionAgent(tools=[weather], llm=llm).run(os.environ["PROMPT"]))


def run(llm):
    asyncio.run(ask(llm))
