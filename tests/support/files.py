"""Stored files, as tests make them."""

import json

import httpx

from llmflow.core import config
from tests.support.gateway import CHAT


def form(content, filename="requests.jsonl", **fields):
    """The body and the headers of an upload."""
    files = {"file": (filename, content)}
    request = httpx.Request("POST", "http://gateway.example", data={"purpose": "batch"} | fields, files=files)
    return request.read(), {"content-type": request.headers["content-type"]}


def upload(gateway, content, *, key=None, headers=None, **fields):
    body, form_headers = form(content, **fields)
    return gateway.post("/v1/files", body, key=key, headers=form_headers | (headers or {}))


async def uploaded(gateway, content, **options):
    """The new file's ID."""
    reply = await upload(gateway, content, **options)
    assert reply.status == 200, reply.body
    return reply.json()["id"]


def line(custom_id="a", url="/v1/chat/completions", **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": CHAT | body}
    return json.dumps(fields, ensure_ascii=False).encode()


def batches(settings=""):
    """The block, with a folder of the test's own."""
    return f'batches {{\nfolder = "files"\n{settings}\n}}\n'


def stored_parts():
    return sorted(config.current().batches.folder.glob("file-*/*"))
