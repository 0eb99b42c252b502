"""What a response says of its model besides the answer: that it retires, or is under maintenance."""

from collections.abc import Sequence
from datetime import datetime
from email.utils import format_datetime

from llmflow.core.config.schema import Model
from proxy.errors import ApiError
from proxy.models import Notice

# These are about one request or one replica, so another try may work at once, whatever the notice.
_PASSING_CODES = ("reclaimed", "shutting_down", "memory_full", "gateway_overloaded")


def retirement_headers(model: Model) -> dict[bytes, bytes]:
    """RFC 9745 and RFC 8594. When the retirement was announced is not known, so both give its time."""
    if not model.retires_at:
        return {}
    return {
        b"deprecation": b"@%d" % model.retires_at.timestamp(),
        b"sunset": format_datetime(model.retires_at, usegmt=True).encode(),
    }


def add_notices(error: ApiError, notices: Sequence[Notice], now: datetime) -> None:
    begun = [notice for notice in notices if notice.starts_at <= now]
    if error.status != 503 or error.code in _PASSING_CODES or not begun:
        return
    told = [f"Maintenance until {notice.ends_at:%Y-%m-%d %H:%M} UTC: {notice.text}" for notice in begun]
    error.message = " ".join([error.message.replace(" Try again shortly.", ""), *told])
    error.retry_after = (max(notice.ends_at for notice in begun) - now).total_seconds()
