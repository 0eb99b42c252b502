"""Gateways in processes of their own, and the official SDK's side of a batch."""

import asyncio
import contextlib
import json
import sqlite3

import openai
import psycopg

from tests.support.clock import eventually
from tests.support.serve import serving
from tests.support.simulated import say

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")
# In every prompt and answer. It is one token to the simulated engine.
SECRET = "quokka"


def client_of(served, key):
    return openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0, timeout=120)


def as_file(bodies, url=CHAT):
    lines = ({"custom_id": name, "method": "POST", "url": url, "body": body} for name, body in bodies.items())
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def answer_to(custom_id):
    return f"The {SECRET} {custom_id} is here"


def questions(name, count):
    """Each line dictates an answer of its own, so that a result under the wrong ID shows."""
    custom_ids = (f"{name}n{number}" for number in range(count))
    return {each: {"model": "chat", "messages": say(answer_to(each))} for each in custom_ids}


async def submit(client, content, url=CHAT, filename="lines.jsonl", **fields):
    file = await client.files.create(file=(filename, content), purpose="batch")
    return await client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **fields)


async def until(client, batch, condition, timeout=180, pause=0.05):
    async def holds():
        if condition(latest := await client.batches.retrieve(batch.id)):
            return latest
        assert latest.status not in ENDED, latest
        return await asyncio.sleep(pause)

    return await eventually(holds, timeout)


def has_ended(batch):
    return batch.status in ENDED


async def lines_of(client, file_id):
    return [json.loads(line) for line in (await client.files.content(file_id)).content.splitlines()]


def files_holding(folder, *texts):
    found = []
    for path in folder.rglob("*"):
        # A running gateway deletes and renames its files.
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            content = path.read_bytes()
            found += [(path, text) for text in texts if text.encode() in content]
    return found


class Site:
    """One gateway on SQLite or, given PostgreSQL and Redis, replicas that share a folder for their files."""

    def __init__(self, folder, *parts, postgres=None, redis=None, **options):
        self.folder, self.replicas = folder, {}
        self._parts, self._options, self._stacks = list(parts), options, {}
        self._database = postgres and postgres.new_database()
        if postgres:
            (folder / "dsn").write_text(self._database)
            (folder / "secret.key").write_text("test-secret-key-0123456789abcdefghijk")
            self._parts += [
                f'secret_key_file = "../secret.key"\n{redis.hcl}',
                'store {\nkind = "postgres"\ndsn_file = "../dsn"\n}',
                'batches {\nfolder = "../files"\n}',
            ]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for stack in self._stacks.values():
            stack.close()

    async def start(self, name="only"):
        """On a thread, since the engine runs on this loop."""
        stack = self._stacks[name] = contextlib.ExitStack()
        replica = serving(self.folder / name, *self._parts, **self._options)
        self.replicas[name] = await asyncio.to_thread(stack.enter_context, replica)
        return self.replicas[name]

    def kill(self, name="only"):
        self.replicas.pop(name).process.kill()
        self._stacks.pop(name).close()

    def query(self, statement):
        if self._database:
            connection = psycopg.connect(self._database, autocommit=True)
        else:
            connection = sqlite3.connect(self.folder / "only/data/llmflow.sqlite3", timeout=30)
        with contextlib.closing(connection):
            return connection.execute(statement).fetchall()
