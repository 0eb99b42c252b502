"""Reasoning and a tool call from a real llama-server, read by each SDK directly and through `serve`."""

import json

import anthropic
import openai
import pytest

from tests.e2e.clients import Clients
from tests.support.configuration import ENGINE_KEY, model, pool
from tests.support.real import SCRIPTS, engine_server
from tests.support.serve import serving

pytestmark = pytest.mark.long

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
# As in the template's examples, which are all that so small a model has to go by.
MESSAGES = [{"role": "user", "content": "Go."}]
ASKED = {"model": "chat", "extra_body": {"temperature": 0}}


class Direct:
    def __init__(self, url):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=ENGINE_KEY)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=ENGINE_KEY)


@pytest.fixture(scope="module")
def both_ways(tmp_path_factory, llama_server):
    folder, template = tmp_path_factory.mktemp("tools"), SCRIPTS / "tools-and-thinking.jinja"
    with (
        engine_server(
            "llama-server", folder / "llama.log", "--jinja", "--chat-template-file", template
        ) as url,
        serving(folder, pool(), model(url, engine="llamacpp")) as served,
    ):
        yield Direct(url), Clients(served)


def chat(clients, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    asked = {"messages": MESSAGES, "tools": tools, "tool_choice": "required", "max_tokens": 60, **ASKED}
    if stream:
        with clients.openai.chat.completions.stream(**asked) as events:
            completion = events.get_final_completion()
    else:
        completion = clients.openai.chat.completions.create(**asked)
    message = completion.choices[0].message
    call = message.tool_calls[0].function
    return message.reasoning_content, call.name, json.loads(call.arguments)


def responses(clients, stream):
    tools = [{"type": "function", **FUNCTION}]
    answer = clients.openai.responses.create(
        input=MESSAGES, tools=tools, tool_choice="required", max_output_tokens=60, stream=stream, **ASKED
    )
    if not stream:
        reasoning, call = answer.output
        return reasoning.content[0].text, call.name, json.loads(call.arguments)
    *events, last = answer
    reasoning, arguments = (
        "".join(event.delta for event in events if event.type == f"response.{kind}.delta")
        for kind in ("reasoning_text", "function_call_arguments")
    )
    return reasoning, last.response.output[-1].name, json.loads(arguments)


def messages(clients, stream):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    asked = {"messages": MESSAGES, "tools": tools, "tool_choice": {"type": "any"}, "max_tokens": 60, **ASKED}
    if stream:
        with clients.anthropic.messages.stream(**asked) as events:
            reasoning, call = events.get_final_message().content
    else:
        reasoning, call = clients.anthropic.messages.create(**asked).content
    return reasoning.thinking, call.name, call.input


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_reasoning_and_a_tool_call_arrive_as_the_engine_wrote_them(both_ways, ask, stream):
    direct, relayed = (ask(clients, stream) for clients in both_ways)
    assert relayed == direct == ("I call a tool.", "weather", {"city": "Paris"})
