"""An inspect-ai task in which the model calls a tool."""

import os

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool


@tool
def weather():
    async def execute(city: str):
        """The weather in a city.

        Args:
            city: Its name.
        """
        return f"Sunny in {city}."

    return execute


@task
def greeting():
    samples = [Sample(input=text, target="scripted model") for text in ("Say hello.", os.environ["PROMPT"])]
    return Task(dataset=samples, solver=[use_tools(weather()), generate()], scorer=includes())
