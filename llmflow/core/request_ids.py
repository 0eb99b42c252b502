"""The ID that ties together a request's response, record, audit entries and log lines."""

import os
import time


def new_request_id() -> str:
    # The time comes first so that new records are appended to the end of their index.
    return f"req_{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"
