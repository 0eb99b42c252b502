import pytest

from proxy.engines.failures import UpstreamFailure, from_response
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
