"""An upstream that costs almost nothing, so that a proxy's own work stands out.

It answers in vLLM's shapes: a plain request at once, a stream with its first token at once and
then one token each step. As in vLLM, all streams advance together.

Usage: upstream.py PORT [resumes]. With the second, it also sends token IDs when asked, and goes on from them.
"""

import asyncio
import functools
import random
import re
import sys
import time

import uvloop

TOKENS_PER_SECOND = 40
# For a plain request with `"user": "slow"`.
SLOW_SECONDS = (0.04, 0.1)

HEAD = (
    b'{"id":"chatcmpl-9e502689bacc7483","object":"chat.completion%b","created":1798176318,"model":"smollm2",'
)
USAGE = (
    b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"completion_tokens_details":null}'
)
MESSAGE = b'"choices":[{"index":0,"message":{"role":"assistant","content":"token"},"finish_reason":"stop"}],'
OPENING = (
    b'"choices":[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}]'
)
# Each token differs, since LiteLLM ends a stream that repeats itself.
DELTA = (
    b'"choices":[{"index":0,"delta":{"content":"%b%dtoken"},'
    b'"logprobs":null,"finish_reason":%b,"token_ids":%b}]'
)
# A prompt's tokens have lower IDs than this, and an answer's count up from it.
FIRST_ANSWER_ID = 100_000
BYTES_PER_TOKEN, MIN_PROMPT_TOKENS = 5, 33
# The IDs that a chat or a completion goes on from, and the last of them. Only a short request is searched.
RESUMED = re.compile(rb'"prompt(?:_token_ids)?":(\[(?:\d+,)*(\d+)\])')
MAX_RESUMED_BYTES = 20_000
PLAIN = HEAD % b"" + MESSAGE + USAGE % (MIN_PROMPT_TOKENS, MIN_PROMPT_TOKENS + 1, 1) + b"}"
MODELS = b'{"object":"list","data":[{"id":"smollm2","object":"model","owned_by":"vllm"}]}'
# Without a tokenizer, the gateway could not prove that a request with tools can be paused.
TOKENS = b'{"count":2,"tokens":[1000,1001]}'
PLAIN_RESPONSE, MODELS_RESPONSE, TOKENS_RESPONSE = (
    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    for body in (PLAIN, MODELS, TOKENS)
)
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"

streams, chance = set(), random.Random(0)


def frame(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


@functools.cache
def prompt_ids(tokens):
    return b",".join(b"%d" % (1000 + number * 7919 % 20_000) for number in range(tokens))


class Connection(asyncio.Protocol):
    resumes = False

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
            elif self.resumes and head.startswith(b"POST /tokenize"):
                self.transport.write(TOKENS_RESPONSE)
            else:
                self.answer(body)

    def answer(self, body):
        fields = body[:400] + body[-400:]
        # LiteLLM puts the short fields between the messages and the tools.
        if b'"stream"' not in fields and (tools := body.rfind(b'"tools":')) > 400:
            fields += body[tools - 400 : tools]
        if b'"slow"' in fields:
            seconds = chance.uniform(*SLOW_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self.answer_if_open)
            return
        if not re.search(rb'"stream": ?true', fields):
            self.transport.write(PLAIN_RESPONSE)
            return
        limit = re.search(rb'"max_tokens": ?(\d+)', fields)
        self.sent, self.wanted, self.resumed_at = 0, int(limit[1]) if limit else 1, 0
        # Rounded, so that few lists of IDs have to be made.
        tokens = len(body) // BYTES_PER_TOKEN // 100 * 100 if self.resumes else 0
        self.prompt_tokens = max(MIN_PROMPT_TOKENS, tokens)
        self.running_counts, self.final_count = (
            b"continuous_usage_stats" in fields,
            b"include_usage" in fields,
        )
        # With `"user": "timed"`, each token says when it was sent, in microseconds.
        self.is_timed, self.sends_ids = b'"timed"' in fields, self.resumes and b"return_token_ids" in fields
        # With `"user": "pausable"`, a request that does not ask for token IDs is refused.
        if b'"pausable"' in fields and not self.sends_ids:
            self.transport.write(b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n")
            return
        # With `"user": "prose"`, every fifth token is no word, and so no checkpoint.
        self.is_prose = b'"prose"' in fields
        # `"user": "hold"` stands for a request that is silent after its first token.
        if b'"hold"' not in fields:
            streams.add(self)
        self.step(STREAM_HEAD + (self.opening(body) if self.resumes else b""))

    def answer_if_open(self):
        if not self.transport.is_closing():
            self.transport.write(PLAIN_RESPONSE)

    def opening(self, body):
        ids = b"null"
        if self.sends_ids and len(body) < MAX_RESUMED_BYTES and (given := RESUMED.search(body)):
            ids, self.resumed_at = given[1], int(given[2]) - FIRST_ANSWER_ID
        elif self.sends_ids:
            ids = b"[%b]" % prompt_ids(self.prompt_tokens)
        usage = b"," + self.usage() if self.running_counts else b""
        return frame(HEAD % b".chunk" + OPENING + usage + b',"prompt_token_ids":%b,"prompt_text":null}' % ids)

    def usage(self):
        return USAGE % (self.prompt_tokens, self.prompt_tokens + self.sent, self.sent)

    def step(self, before=b""):
        self.sent += 1
        usage, last = self.usage(), self.sent == self.wanted
        number = self.resumed_at + self.sent
        ids = b"[%d]" % (FIRST_ANSWER_ID + number) if self.sends_ids else b"null"
        text = time.monotonic_ns() // 1000 if self.is_timed else number
        mark = b"." if self.is_prose and number % 5 == 0 else b" "
        delta = HEAD % b".chunk" + DELTA % (mark, text, b'"stop"' if last else b"null", ids)
        counts = b"," + usage if self.running_counts else b""
        data = before + frame(delta + counts + b',"kv_transfer_params":null}')
        if last:
            streams.discard(self)
            data += frame(HEAD % b".chunk" + b'"choices":[],' + usage + b"}") if self.final_count else b""
            data += frame(b"[DONE]") + b"0\r\n\r\n"
        self.transport.write(data)


async def main(port):
    loop = asyncio.get_running_loop()
    await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    due = time.monotonic()
    while True:
        due = max(due + 1 / TOKENS_PER_SECOND, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        for stream in list(streams):
            stream.step()


if __name__ == "__main__":
    Connection.resumes = "resumes" in sys.argv[2:]
    uvloop.run(main(int(sys.argv[1])))
