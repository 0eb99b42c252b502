import json
import logging

from llmflow.core.logs import JsonFormatter, TextFormatter

FORGERY = logging.makeLogRecord(
    {"msg": "team %s", "args": ("a\nERROR forged",), "levelname": "INFO", "name": "proxy"}
)
FORGERY.request_id = "req_1"


def test_a_line_break_in_a_name_cannot_forge_a_line():
    assert TextFormatter().format(FORGERY).endswith(r" INFO proxy team a\nERROR forged request_id=req_1")


def test_json_lines_carry_the_request_id():
    fields = json.loads(JsonFormatter().format(FORGERY))
    assert (fields["message"], fields["request_id"]) == ("team a\nERROR forged", "req_1")
