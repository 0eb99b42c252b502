"""Clients that do their worst to one gateway on loopback, and the engine that serves them.

`python -m … engine PORT`, or `python -m … clients PLAN`, where the plan is JSON from `hostile.py`.
"""

import asyncio
import contextlib
import functools
import gzip
import itertools
import json
import re
import secrets
import socket
import sys
from collections import Counter

import uvloop

from tests.benchmarks.rig import upstream

CHAT = "/v1/chat/completions"
UPLOAD_BYTES, PIECE_BYTES = 8_134_000, 256 << 10
PAGES = (
    "/admin/spend?from=2017-01-01T00:00:00%2B05:30&to=2027-01-01T00:00:00%2B05:30&group_by=day,team",
    "/admin/spend?from=2026-10-01&to=2026-11-01&group_by=day,key&format=csv",
    "/console/requests?hours=168",
    "/console/usage?from=2026-10-01&to=2026-10-31&group=key&then=day",
    "/console/keys?q=9",
    "/console/budgets",
    "/console/",
)


@functools.cache
def chat(answer="short", text_bytes=10, extra=b"0", stream=False):
    """The engine reads `user` to know how to answer."""
    start = b'{"model":"noisy","user":"%b","max_tokens":9,"stream":%b' % (
        answer.encode(),
        b"true" if stream else b"false",
    )
    return start + b',"messages":[{"role":"user","content":"%b"}],"extra":%b}' % (b"a" * text_bytes, extra)


@functools.cache
def awkward_json():
    def fields(count):
        return b'{%b,"\\u00e9":0}' % b",".join(b'"%x":0' % number for number in range(count))

    return [
        chat(extra=extra)
        for extra in (
            fields(790_000),
            fields(99_000),
            b"[" * 49_000 + b"]" * 49_000,
            b"[%b0]" % (b"1.2345," * 590_000),
            b"[%b0]" % ((b"123456," * 11 + b"1.2345,") * 49_000),
            b"[%b0]" % (b'{"a":[]},' * 24_000),
            b"[%b0]" % (b"{}," * 3900),
            b'"%b"' % (b"\\ud83d" * 1_300_000),
        )
    ]


@functools.cache
def packed_upload():
    return gzip.compress(chat(text_bytes=200 << 20))


class Clients:
    """A method that takes a link is one visit of one client, which repeats it on new connections."""

    def __init__(self, plan):
        self.plan, self.statuses, self._turn = plan, Counter(), itertools.count()

    async def refused_uploads(self, link):
        await link.send(chat(text_bytes=UPLOAD_BYTES), self.plan["one_a_minute"])
        await link.read()

    async def abandoned_uploads(self, link):
        await link.send(chat("silent", UPLOAD_BYTES), self.plan["key"])
        await asyncio.sleep(0.2)

    async def paused_uploads(self, link):
        path, key = self._next([(CHAT, self.plan["key"]), (CHAT, ""), ("/console/sign-in", "")])
        await link.send(bytes(UPLOAD_BYTES), key, path, length=8 << 20)
        await link.read()

    async def huge_uploads(self, link):
        body, header = self._next(
            [(chat("silent", UPLOAD_BYTES), "")] * 4
            + [(chat(text_bytes=64 << 20), ""), (packed_upload(), "content-encoding: gzip\r\n")]
        )
        await link.send(body, self.plan["key"], header=header)
        await link.read()

    async def unread_answers(self, link):
        await link.send(chat("huge", stream=self._next([False, True])), self.plan["key"])
        link.writer.transport.pause_reading()
        await asyncio.sleep(3)

    async def deep_json(self, link):
        await link.send(self._next(awkward_json()), self.plan["key"])
        await link.read()

    async def refusals(self, link):
        while True:
            await link.send(chat(), self.plan["one_a_minute"])
            await link.read()

    async def revoked_keys(self, link):
        while True:
            await link.send(chat(), self._next([self.plan["revoked"], f"llmf-{secrets.token_hex(16)}"]))
            await link.read()

    async def costly_pages(self, link):
        header = f"cookie: {self.plan['cookie']}\r\n"
        await link.send(b"", self.plan["token"], self._next(PAGES), method="GET", header=header)
        await link.read()

    def _next(self, choices):
        return choices[next(self._turn) % len(choices)]

    async def keep_visiting(self, name):
        while True:
            try:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.plan["port"])
                # Or this process would spend its time filling the kernel's buffers.
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE_BYTES)
                try:
                    await getattr(self, name)(Link(reader, writer, self.statuses))
                finally:
                    writer.transport.abort()
            except (OSError, EOFError, RuntimeError):
                self.statuses["cut"] += 1
                await asyncio.sleep(0.01)


class Link:
    def __init__(self, reader, writer, statuses):
        self.reader, self.writer, self._statuses = reader, writer, statuses

    async def send(self, body, key, path=CHAT, method="POST", length=None, header=""):
        header += f"authorization: Bearer {key}\r\n" if key else ""
        header += f"content-length: {length or len(body)}\r\n"
        head = f"{method} {path} HTTP/1.1\r\nhost: gateway\r\n{header}\r\n"
        self._statuses["begun"] += 1
        self.writer.write(head.encode() + body[:PIECE_BYTES])
        for start in range(PIECE_BYTES, len(body), PIECE_BYTES):
            await self.writer.drain()
            self.writer.write(body[start : start + PIECE_BYTES])

    async def read(self):
        head = await self.reader.readuntil(b"\r\n\r\n")
        self._statuses[head[9:12].decode()] += 1
        if length := re.search(rb"(?i)content-length: *(\d+)", head):
            await self.reader.readexactly(int(length[1]))
            return
        while size := int(await self.reader.readuntil(b"\r\n"), 16):
            await self.reader.readexactly(size + 2)


async def run_clients(plan):
    clients = Clients(plan)
    if prepare := {"deep_json": awkward_json, "huge_uploads": packed_upload}.get(plan["kind"]):
        prepare()
    input("ready\n")
    visits = [clients.keep_visiting(plan["kind"]) for _ in range(plan["count"])]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(plan["seconds"]):
            await asyncio.gather(*visits)
    print(json.dumps(clients.statuses), flush=True)


def response(body):
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


async def run_engine(port):
    huge_answer = memoryview(response(upstream.PLAIN.replace(b'"token"', b'"%b"' % (b"a" * (30 << 20)))))
    long_delta = upstream.DELTA % (b" ", 10**2000, b"null", b"null")
    long_event = upstream.frame(upstream.HEAD % b".chunk" + long_delta + b"}")

    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        start = (await reader.readexactly(int(length[1]) if length else 0))[:200]
        if b'"silent"' in start:
            await reader.read()
        elif b'"huge"' not in start:
            writer.write(upstream.MODELS_RESPONSE if b"/v1/models" in head else upstream.PLAIN_RESPONSE)
        elif b'"stream":true' not in start:
            writer.write(huge_answer)
        else:
            writer.write(upstream.STREAM_HEAD)
            while True:
                writer.write(long_event * 20)
                await writer.drain()
                await asyncio.sleep(0.01)

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, RuntimeError):
            while True:
                await answer(reader, writer)

    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    role, argument = sys.argv[1:]
    uvloop.run(run_engine(int(argument)) if role == "engine" else run_clients(json.loads(argument)))
