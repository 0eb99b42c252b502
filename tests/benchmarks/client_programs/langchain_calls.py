"""LangChain on each of its three APIs: plain, streamed, and a tool's round trip."""

import os

from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

ADDRESS, PROMPT = os.environ["ADDRESS"], os.environ["PROMPT"]
SETTINGS = {"model": os.environ["MODEL"], "api_key": os.environ["KEY"]}


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}."


for chat in (
    ChatOpenAI(base_url=f"{ADDRESS}/v1", **SETTINGS),
    ChatOpenAI(base_url=f"{ADDRESS}/v1", use_responses_api=True, **SETTINGS),
    ChatAnthropic(base_url=ADDRESS, max_tokens=100, **SETTINGS),
):
    print("".join(chunk.text for chunk in chat.stream("Say hello.")))
    agent = chat.bind_tools([weather])
    called = agent.invoke(PROMPT)
    result = weather.invoke(called.tool_calls[0])
    answer = agent.invoke([PROMPT, called, result])
    print(result.content, answer.text, answer.usage_metadata["total_tokens"])
