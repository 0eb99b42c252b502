import json

import pytest

from proxy.engines.failures import Fault, UpstreamFailure, from_error_event, from_response
from tests.support.engine import capture


@pytest.mark.parametrize("engine_name", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    ("mistake", "code"), [("context-overflow", "context_length_exceeded"), ("bad-json", "invalid_request")]
)
def test_a_recorded_mistake_is_the_callers(engine_name, mistake, code):
    error = from_response(*capture(f"{engine_name}-error-{mistake}"))
    assert (error.status, error.code, error.quotes_request) == (400, code, True)


@pytest.mark.parametrize("engine_name", ["vllm", "llamacpp"])
def test_a_refused_engine_key_is_not_passed_off_as_the_callers(engine_name):
    error = from_response(*capture(f"{engine_name}-error-bad-key"))
    assert (error.status, error.code) == (502, "upstream_unavailable")


@pytest.mark.parametrize("body", [b"", b"<html>secret", b"[1]", b'{"error": {"message": "secret"}}'])
def test_an_unknown_500_is_the_engines_and_its_words_are_kept_back(body):
    error = from_response(500, body)
    assert isinstance(error, UpstreamFailure)
    assert "secret" not in error.message


REQUIRED = {"loc": ["body", "tools", 0], "msg": "Field required", "input": "the whole prompt"}


@pytest.mark.parametrize(
    ("body", "message", "param"),
    [
        ({"detail": [REQUIRED]}, "tools.0: Field required", "tools.0"),
        ({"detail": [REQUIRED, {"msg": "Too many"}]}, "tools.0: Field required; Too many", "tools.0"),
        ({"detail": "No tools."}, "No tools.", None),
        ({"detail": {"message": "No tools."}}, "No tools.", None),
        ({"error": "No tools.", "error_type": "validation"}, "No tools.", None),
        ({"error": "Bad Request", "message": "No tools."}, "No tools.", None),
        ({"error": None, "message": "No tools."}, "No tools.", None),
        ({"object": "error", "message": "No tools.", "param": "tools"}, "No tools.", "tools"),
        (b"No tools.\n", "No tools.", None),
        (b"<html>422</html>", "The engine refused the request.", None),
    ],
)
def test_the_engines_reason_reaches_the_client_however_it_is_framed(body, message, param):
    error = from_response(422, body if isinstance(body, bytes) else json.dumps(body).encode())
    assert (error.status, error.message, error.param, error.quotes_request) == (422, message, param, True)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"code": 400}, "invalid_request"),
        ({"code": "400"}, "invalid_request"),
        ({"type": "BadRequestError"}, "invalid_request"),
        ({"type": "invalid_request_error", "code": "invalid_value"}, "invalid_request"),
        ({"type": "overloaded_error"}, "upstream_unavailable"),
        ({"code": 200}, "upstream_error"),
        ({"code": True}, "upstream_error"),
    ],
)
def test_an_error_that_came_with_status_200_is_classed_by_its_code_or_its_type(fields, code):
    assert from_error_event({"error": {"message": "No.", **fields}}).code == code


@pytest.mark.parametrize(
    ("status", "message", "fault"),
    [
        (404, "The model `smollm2` does not exist.", Fault.WRONG_MODEL),
        (400, "model 'smollm2' not found", Fault.WRONG_MODEL),
        (400, "Invalid role: model x not found", None),
        (404, "Not Found", None),
        (503, "The engine has reached its prefill token backlog limit.", Fault.BUSY),
        (503, "Loading model", Fault.UNAVAILABLE),
        (504, "", Fault.TIMEOUT),
        (500, "vector::_M_default_append", None),
        (500, "Failed to load image or audio file", None),
        (500, "Conversation roles must alternate user/assistant", None),
    ],
)
def test_only_a_fault_of_the_servers_is_worth_another_try(status, message, fault):
    error = from_response(status, json.dumps({"error": {"message": message}}).encode())
    assert getattr(error, "fault", None) is fault
