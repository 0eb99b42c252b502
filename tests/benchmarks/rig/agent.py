"""A request as a coding agent sends it in the middle of a task: tools, and a long history of their use."""

import json
import random

PROMPT_BYTES = 200_000
TOOLS = 16

_WORDS = ["value", "count", "path", "items", "name", "result", "index", "error", "config", "line"]


def agent_turn():
    """The fields for `chat_request`."""
    chance = random.Random(0)
    tools = [_tool(chance, f"tool_{number}") for number in range(TOOLS)]
    history = [
        {"role": "system", "content": _prose(chance, 1500)},
        {"role": "user", "content": _prose(chance, 80)},
    ]
    while len(json.dumps([tools, history])) < PROMPT_BYTES:
        id, arguments = f"call_{len(history)}", json.dumps({"path": f"src/{chance.choice(_WORDS)}.py"})
        call = {"id": id, "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
        history.append({"role": "assistant", "content": _prose(chance, 30), "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": id, "content": _code(chance, 60)})
    return {"tools": tools, "history": history, "prompt": _prose(chance, 100)}


def _tool(chance, name):
    properties = {word: {"type": "string", "description": _prose(chance, 20)} for word in _WORDS[:4]}
    parameters = {"type": "object", "properties": properties, "required": _WORDS[:2]}
    function = {"name": name, "description": _prose(chance, 120), "parameters": parameters}
    return {"type": "function", "function": function}


def _prose(chance, words):
    return " ".join(chance.choice(_WORDS) + "," * (chance.random() < 0.08) for _ in range(words))


def _code(chance, lines):
    return "".join(
        '    {} = {}.get("{}", {}[0])\n'.format(*chance.choices(_WORDS, k=4)) for _ in range(lines)
    )
