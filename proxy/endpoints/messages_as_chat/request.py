"""Turns a Messages request into a chat request."""

from proxy.endpoints.prepared import Body
from proxy.endpoints.rewriting.parsing import encode
from proxy.errors import ApiError, invalid

# Any other field is left out: on chat it could mean something that was never checked.
_COPIED = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k", "chat_template_kwargs")
# Blocks that hold nothing that a model could read.
_SKIPPED = ("redacted_thinking", "tool_reference")
_ROLES = ("user", "assistant", "system")


def chat_request(body: Body) -> Body:
    try:
        chat = {field: body[field] for field in _COPIED if body.get(field) is not None}
        system = [{"role": "system", "content": _text_of(body["system"])}] if body.get("system") else []
        chat["messages"] = system + [turn for message in body["messages"] for turn in _turns(message)]
        if prefill := prefill_of(body):
            # llama.cpp would put blank lines between its parts.
            chat["messages"][-1]["content"] = prefill
        return chat | _tools(body) | _options(body)
    except KeyError as error:
        raise invalid(None, f"A message, block, tool or option lacks its {error} field.") from None
    except (TypeError, AttributeError):
        raise invalid(None, "A message, block, tool or option has a value of the wrong type.") from None


def prefill_of(body: Body) -> str:
    """The start of the answer, if the conversation ends with one."""
    if (last := body["messages"][-1])["role"] != "assistant":
        return ""
    if isinstance(content := last["content"], str):
        return content
    return _text_of([block for block in content if block["type"] in ("text", "document", "image")])


def _turns(message: Body) -> list[Body]:
    """In a chat each tool result is a turn of its own, before the rest of what the user said."""
    if message["role"] not in _ROLES or not isinstance(message["content"], str | list):
        raise invalid("messages", 'A message needs the role "user" or "assistant", and text or blocks.')
    if isinstance(content := message["content"], str):
        return [{"role": message["role"], "content": content}]
    parts: list[Body] = []
    results, calls, thoughts = [], [], []
    for block in content:
        if block["type"] == "tool_result":
            given = block.get("content") or []
            blocks = [{"type": "text", "text": given}] if isinstance(given, str) else given
            text = _text_of([part for part in blocks if part["type"] != "image"], between="\n")
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
            parts += [_part(part) for part in blocks if part["type"] == "image"]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": encode(block.get("input") or {}).decode()}
            calls.append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"])
        elif block["type"] not in _SKIPPED:
            parts.append(_part(block))
    turn = {"role": message["role"], "content": parts or ""}
    if calls:
        turn["tool_calls"] = calls
    if thoughts:
        # llama.cpp reads the first name, and vLLM the second.
        turn["reasoning_content"] = turn["reasoning"] = "".join(thoughts)
    return [*results, turn] if parts or calls or thoughts or not results else results


def _part(block: Body) -> Body:
    if block["type"] != "image":
        return {"type": "text", "text": _text_of([block])}
    source = block["source"]
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": str(url)}}


def _text_of(content: str | list[Body], between: str = "") -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content:
        if block["type"] == "text":
            texts.append(block["text"])
        elif block["type"] == "document" and block["source"]["type"] == "text":
            texts.append(block["source"]["data"])
        elif block["type"] == "document" and block["source"]["type"] == "content":
            texts.append(_text_of(block["source"]["content"], between="\n"))
        elif block["type"] == "search_result":
            found = _text_of(block["content"], between="\n")
            texts.append("\n".join([block["title"], block["source"], found]))
        elif block["type"] not in _SKIPPED:
            message = f"This model cannot read a block of type {str(block['type'])[:40]!r} here."
            raise ApiError(400, "invalid_request", message, param="messages", quotes_request=True)
    return between.join(texts)


def _tools(body: Body) -> Body:
    choice, tools = body.get("tool_choice") or {"type": "auto"}, body.get("tools") or []
    if choice["type"] == "tool":
        # llama.cpp cannot be told which tool to call, so it is offered no other.
        tools = [tool for tool in tools if tool["name"] == choice["name"]]
        if not tools:
            raise invalid("tool_choice", '"tool_choice" names a tool that is not in "tools".')
    if not tools:
        return {}
    single = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    mode = "required" if choice["type"] in ("any", "tool") else choice["type"]
    return {"tools": list(map(_function, tools)), "tool_choice": mode, **single}


def _function(tool: Body) -> Body:
    if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
        message = (
            f'No model here has the built-in tool {str(tool["type"])[:40]!r}. Give it an "input_schema".'
        )
        raise ApiError(400, "invalid_request", message, param="tools", quotes_request=True)
    described = {"name": tool["name"], "description": tool.get("description") or ""}
    return {"type": "function", "function": described | {"parameters": tool.get("input_schema") or {}}}


def _options(body: Body) -> Body:
    stops = body.get("stop_sequences") or []
    if not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
        raise invalid("stop_sequences", '"stop_sequences" must be a list of strings.')
    options: Body = {"stop": stops} if stops else {}
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "disabled":
        options["chat_template_kwargs"] = {"enable_thinking": False} | (
            body.get("chat_template_kwargs") or {}
        )
    elif "budget_tokens" in thinking:
        options["thinking_budget_tokens"] = thinking["budget_tokens"]
    if output := (body.get("output_config") or {}).get("format"):
        schema = {"name": "answer", "schema": output["schema"]}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return options
