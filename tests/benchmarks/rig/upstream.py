"""An upstream that costs almost nothing, so that a proxy's own work stands out.

It answers in vLLM's shapes: a plain request at once, a stream with its first token at once and
then one token each step. As in vLLM, all streams advance together.
"""

import asyncio
import random
import re
import sys

import uvloop

TOKENS_PER_SECOND = 40
# For a plain request with `"user": "slow"`.
SLOW_SECONDS = (0.04, 0.1)

HEAD = (
    b'{"id":"chatcmpl-9e502689bacc7483","object":"chat.completion%b","created":1798176318,"model":"smollm2",'
)
USAGE = (
    b'"usage":{"prompt_tokens":33,"total_tokens":%d,"completion_tokens":%d,"completion_tokens_details":null}'
)
MESSAGE = b'"choices":[{"index":0,"message":{"role":"assistant","content":"token"},"finish_reason":"stop"}],'
# Each token differs, since LiteLLM ends a stream that repeats itself.
DELTA = b'"choices":[{"index":0,"delta":{"content":"%d token"},"logprobs":null,"finish_reason":%b}]'
PLAIN = HEAD % b"" + MESSAGE + USAGE % (34, 1) + b"}"
MODELS = b'{"object":"list","data":[{"id":"smollm2","object":"model","owned_by":"vllm"}]}'
PLAIN_RESPONSE, MODELS_RESPONSE = (
    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    for body in (PLAIN, MODELS)
)
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"

streams, chance = set(), random.Random(0)


def frame(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def connection_lost(self, error):
        streams.discard(self)

    def data_received(self, data):
        self.buffer += data
        head, complete, body = self.buffer.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if complete and len(body) >= (int(length[1]) if length else 0):
            self.buffer = b""
            if head.startswith(b"GET /v1/models"):
                self.transport.write(MODELS_RESPONSE)
            else:
                self.answer(body[:400] + body[-400:])

    def answer(self, fields):
        if b'"slow"' in fields:
            seconds = chance.uniform(*SLOW_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self.answer_if_open)
            return
        if not re.search(rb'"stream": ?true', fields):
            self.transport.write(PLAIN_RESPONSE)
            return
        limit = re.search(rb'"max_tokens": ?(\d+)', fields)
        self.sent, self.wanted = 0, int(limit[1]) if limit else 1
        self.running_counts, self.final_count = (
            b"continuous_usage_stats" in fields,
            b"include_usage" in fields,
        )
        # `"user": "hold"` stands for a request that is silent after its first token.
        if b'"hold"' not in fields:
            streams.add(self)
        self.step(STREAM_HEAD)

    def answer_if_open(self):
        if not self.transport.is_closing():
            self.transport.write(PLAIN_RESPONSE)

    def step(self, before=b""):
        self.sent += 1
        usage, last = USAGE % (33 + self.sent, self.sent), self.sent == self.wanted
        delta = HEAD % b".chunk" + DELTA % (self.sent, b'"stop"' if last else b"null")
        data = before + frame(delta + (b"," + usage if self.running_counts else b"") + b"}")
        if last:
            streams.discard(self)
            data += frame(HEAD % b".chunk" + b'"choices":[],' + usage + b"}") if self.final_count else b""
            data += frame(b"[DONE]") + b"0\r\n\r\n"
        self.transport.write(data)


async def main(port):
    loop = asyncio.get_running_loop()
    await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    while True:
        await asyncio.sleep(1 / TOKENS_PER_SECOND)
        for stream in list(streams):
            stream.step()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
