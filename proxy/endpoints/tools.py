"""The tools that a request offers, and its choice among them."""

from typing import Any

from proxy.endpoints import fields
from proxy.endpoints.prepared import Body
from proxy.engines.facts import dig
from proxy.errors import invalid

# Given a tool server, vLLM runs these itself, and each turn that follows goes ahead in its queue.
HOSTED_TOOLS = ("web_search", "code_interpreter", "container", "mcp")


def remove_hosted_tools(holder: Body) -> None:
    """`holder` has a list of tools: a request, one of its input items, or a namespace."""
    if isinstance(tools := holder.get("tools"), list):
        holder["tools"] = [tool for tool in tools if not _is_hosted(tool)]
        for tool in holder["tools"]:
            if isinstance(tool, dict) and "tools" in tool:
                remove_hosted_tools(tool)


def normalise_choice(body: Body) -> None:
    """No engine obeys "allowed_tools", so the other tools are taken away instead."""
    if not isinstance(choice := body.get("tool_choice"), dict):
        return
    if _is_hosted(choice):
        raise invalid("tool_choice", "The gateway runs no hosted tools. Choose one that the client runs.")
    if choice.get("type") in ("auto", "none", "required"):
        # Some clients write the mode as Anthropic's API has it.
        body["tool_choice"] = choice["type"]
    if choice.get("type") != "allowed_tools":
        return
    # Chat nests what Responses has flat.
    allowed = fields.options(choice, "allowed_tools") or choice
    if allowed.get("mode") not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
        raise invalid(
            "tool_choice", '"allowed_tools" needs a list of "tools", and the "mode" auto or required.'
        )
    keep_only(body, [tool for tool in allowed["tools"] if not _is_hosted(tool)])
    body["tool_choice"] = allowed["mode"]


def keep_only(body: Body, chosen: list[Any]) -> None:
    names = set(map(name_of, chosen)) - {None}
    offered = body["tools"] if isinstance(body.get("tools"), list) else []
    body["tools"] = [tool for tool in offered if name_of(tool) in names]
    if not body["tools"]:
        raise invalid("tool_choice", '"tool_choice" names no tool that is in "tools".')


def name_of(tool: object) -> str | None:
    name = dig(tool, "name") or dig(tool, "function", "name") or dig(tool, "custom", "name")
    return name if isinstance(name, str) else None


def _is_hosted(tool: object) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith(HOSTED_TOOLS)
