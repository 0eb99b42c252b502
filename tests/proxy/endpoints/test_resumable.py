import pytest

from proxy.endpoints.resumable import engines_that_resume

ASKED = [{"role": "user", "content": "Say hello."}]
TOOL = {"type": "function", "function": {"name": "f"}}
BOTH, LLAMACPP, NEITHER = ["vllm", "llamacpp"], ["llamacpp"], []


@pytest.mark.parametrize(
    ("fields", "engines"),
    [
        ({"temperature": 1, "top_p": 0.9, "max_tokens": 5, "reasoning_effort": "low"}, BOTH),
        ({"tools": [TOOL], "tool_choice": "auto"}, BOTH),
        ({"n": 1, "presence_penalty": 0.0, "logprobs": False, "stop": []}, BOTH),
        ({"chat_template_kwargs": {"enable_thinking": False}}, BOTH),
        ({"stop": ["\n"]}, LLAMACPP),
        ({"frequency_penalty": 0.5}, LLAMACPP),
        ({"n": 2}, NEITHER),
        ({"seed": 1}, NEITHER),
        ({"logprobs": True}, NEITHER),
        ({"logprobs": 0}, NEITHER),
        ({"min_tokens": 3}, NEITHER),
        ({"return_token_ids": True}, NEITHER),
        ({"response_format": {"type": "json_object"}}, NEITHER),
        ({"tools": [TOOL], "tool_choice": "required"}, NEITHER),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, NEITHER),
        ({"chat_template_kwargs": {"continue_final_message": True}}, NEITHER),
        ({"messages": [*ASKED, {"role": "assistant", "content": "Hel"}]}, NEITHER),
        ({"a_field_of_next_year": 1}, NEITHER),
    ],
)
def test_a_chat_may_be_paused_only_if_every_field_is_known_to_be_safe(fields, engines):
    body = {"model": "chat", "messages": ASKED} | fields
    assert [engine.name for engine in engines_that_resume("chat", body)] == engines


@pytest.mark.parametrize(
    ("endpoint", "fields", "engines"),
    [
        ("completions", {"prompt": "Once"}, BOTH),
        ("completions", {"prompt": ["Once"], "echo": False}, BOTH),
        ("completions", {"prompt": ["Once", "Twice"]}, NEITHER),
        ("completions", {"prompt": [1, 2]}, NEITHER),
        ("completions", {"prompt": "Once", "echo": True}, NEITHER),
        ("messages", {"messages": ASKED}, NEITHER),
    ],
)
def test_of_the_other_requests_only_the_completion_of_one_text_may(endpoint, fields, engines):
    assert [engine.name for engine in engines_that_resume(endpoint, {"model": "chat"} | fields)] == engines
