"""Forms of the APIs that llama.cpp would ignore without a word, or answer with a 500."""

from proxy.endpoints import fields, tools
from proxy.endpoints.prepared import Body
from proxy.errors import invalid


def fit_to_llamacpp(body: Body, endpoint: str) -> None:
    """Rewrites those that it has another form for, and refuses the rest."""
    if endpoint == "embeddings":
        raise invalid("input", 'This model embeds text, and no conversations. Send strings as "input".')
    if endpoint == "completions":
        for field in ("echo", "suffix", "best_of"):
            if body.get(field):
                raise invalid(field, f'This model runs on llama.cpp, which has no "{field}". Leave it out.')
    if isinstance(choice := body.get("tool_choice"), dict):
        _fit_tool_choice(body, choice, endpoint)
    if endpoint == "responses":
        _fit_response(body)


def is_sealed_reasoning(item: object) -> bool:
    """Clients send earlier reasoning back as a summary or in cipher, which llama.cpp refuses."""
    return isinstance(item, dict) and item.get("type") == "reasoning" and not item.get("content")


def _fit_response(body: Body) -> None:
    if isinstance(body["input"], list):
        body["input"] = [item for item in body["input"] if not is_sealed_reasoning(item)]
    if isinstance(wanted := fields.options(body, "text").get("format"), dict):
        has_schema = wanted.get("type") == "json_schema"
        body["response_format"] = {"type": "json_schema", "json_schema": wanted} if has_schema else wanted


def _fit_tool_choice(body: Body, choice: Body, endpoint: str) -> None:
    """It cannot be told which tool to call, so it is offered no other."""
    if endpoint != "messages":
        tools.keep_only(body, [choice])
        body["tool_choice"] = "required"
    elif choice.get("type") == "tool":
        tools.keep_only(body, [choice])
    elif choice.get("type") == "none":
        body.pop("tools", None)
