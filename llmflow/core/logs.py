"""One line for each event. Pass `extra={"request_id": ...}` to tie a line to a request."""

import logging
from datetime import UTC, datetime

import orjson


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return orjson.dumps(_fields(record, self)).decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _fields(record, self)
        head = [fields.pop(name) for name in ("time", "level", "logger", "message")]
        line = " ".join(head + [f"{name}={value}" for name, value in fields.items()])
        return line if line.isprintable() else _escape(line)


def _fields(record: logging.LogRecord, formatter: logging.Formatter) -> dict[str, str]:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "logger": record.name,
        "message": record.getMessage().encode(errors="backslashreplace").decode(),
    }
    # Django attaches the request to what it logs about one.
    if request_id := getattr(getattr(record, "request", record), "request_id", None):
        fields["request_id"] = request_id
    if record.exc_info:
        fields["exception"] = formatter.formatException(record.exc_info)
    return fields


def _escape(line: str) -> str:
    """Keeps a line break in somebody's text from forging a second line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)
