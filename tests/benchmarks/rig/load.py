"""A load generator light enough to share two cores with what it measures. A wrong answer ends the run."""

import asyncio
import json
import re
import time

_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_SENT_AT = re.compile(rb'(\d+)token"')
TIMEOUT_SECONDS = 120


class WrongAnswer(Exception):
    pass


def chat_request(key, *, prompt="Say hello.", tokens=1, history=(), tools=(), **fields):
    # The long fields go in the middle, since the upstream reads only the ends.
    fields = {
        "model": "chat",
        "max_tokens": tokens,
        **fields,
        **({"tools": tools} if tools else {}),
        "messages": [*history, {"role": "user", "content": prompt}],
    }
    body = json.dumps(fields).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


class Answer:
    """Times are in seconds from the moment the request was written."""

    def __init__(self):
        self.data = bytearray()
        self.started = self.last_byte = time.perf_counter()
        self.first_token = self.total = None
        self.longest_gap = 0.0

    @property
    def tokens(self):
        return self.data.count(b'token"')

    def is_complete(self):
        if (end := self.data.find(b"\r\n\r\n")) < 0:
            return False
        if length := _LENGTH.search(self.data, 0, end):
            return len(self.data) >= end + 4 + int(length[1])
        return self.data.endswith(b"\r\n0\r\n\r\n")

    def is_right(self, tokens):
        finished = b"[DONE]" in self.data or b'"chat.completion"' in self.data
        return self.data.startswith(b"HTTP/1.1 200") and finished and self.tokens == tokens


class Client(asyncio.Protocol):
    """One keep-alive connection."""

    done = None

    @classmethod
    async def connect(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self.done and not self.done.done():
            self.done.set_exception(
                WrongAnswer(f"the connection closed after {bytes(self.answer.data[-300:])}")
            )

    def data_received(self, data):
        answer, now = self.answer, time.perf_counter()
        answer.data += data
        if answer.first_token is not None:
            answer.longest_gap = max(answer.longest_gap, now - answer.last_byte)
        elif answer.tokens:
            answer.first_token = now - answer.started
        answer.last_byte = now
        if answer.is_complete():
            answer.total = now - answer.started
            self.done.set_result(None)

    def send(self, request):
        self.done = asyncio.get_running_loop().create_future()
        self.answer = Answer()
        self.transport.write(request)

    async def call(self, request, tokens=1):
        self.send(request)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await self.done
        if not self.answer.is_right(tokens):
            raise WrongAnswer(f"{self.answer.tokens} of {tokens} tokens: {bytes(self.answer.data[:600])}")
        return self.answer

    def close(self):
        self.done = None
        self.transport.abort()


class TimingClient(Client):
    """For streams whose tokens say when they were sent. `delays` has how long each took to arrive."""

    def send(self, request):
        self.delays = []
        super().send(request)

    def data_received(self, data):
        now = time.monotonic()
        self.delays += [now - int(sent_at) / 1e6 for sent_at in _SENT_AT.findall(data)]
        super().data_received(data)
