"""What `serve` writes while it is used well and badly."""

import asyncio
import json
import re
import signal

import httpx
import pytest

from tests.support.clock import eventually
from tests.support.configuration import SECRETS, model, pool
from tests.support.engine import answer, delta, error, event, hang_up, stream

pytestmark = pytest.mark.long

PROMPT = "the-patient-in-room-twelve"
WRONG_KEY = "sk-a-key-for-some-other-service-0123456789"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": PROMPT}]}
TEXT_LINE = re.compile(
    r"\d{4}-\S+ (?P<level>[A-Z]+) \S+ (?P<message>.*?)(?: request_id=(?P<request_id>\w+))?"
)
READERS = {"json": json.loads, "text": lambda line: TEXT_LINE.fullmatch(line).groupdict()}


async def use_badly(client, engine):
    """Engines quote a prompt in their errors, and so do parsers."""
    path, streamed = "/v1/chat/completions", CHAT | {"stream": True}
    wrong = {"authorization": f"Bearer {WRONG_KEY}"}
    answers = [
        await client.post(path, json=CHAT, headers=wrong),
        await client.get(f"/admin/keys?key={WRONG_KEY}", headers=wrong),
        await client.post(path, content=f'{{"messages": {PROMPT}'),
        await client.post(path, json=CHAT | {"model": f"{PROMPT}\nforged"}),
    ]
    for reply, body in [
        (error(400, PROMPT), CHAT),
        (stream(PROMPT.encode()), CHAT),
        (stream(event({"error": {"message": PROMPT}})), streamed),
        (hang_up(delta(PROMPT)), streamed),
        (error(500, PROMPT), CHAT),
    ]:
        engine.reply = reply
        answers.append(await client.post(path, json=body))
    assert all('"error"' in answer.text for answer in answers)
    return answers[-1]


@pytest.mark.parametrize("log_format", READERS)
async def test_each_event_is_one_line_with_no_secret_or_prompt(log_format, serve, engine):
    settings = f'log_format = "{log_format}"\nretries = 0'
    served = await asyncio.to_thread(serve, settings, pool(), model(engine.url))
    key = served.new_key()
    headers = {"authorization": f"Bearer {key}"}
    async with httpx.AsyncClient(base_url=served.url, headers=headers, trust_env=False, timeout=30) as client:
        engine.reply = answer()
        (await client.post("/v1/chat/completions", json=CHAT)).raise_for_status()
        failed = await use_badly(client, engine)
    # A key pasted where the name of its file belongs.
    served.config_path.write_text(served.config_path.read_text() + f'master_key = "{WRONG_KEY}"\nworkers = 0')
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "not reloaded" in served.log.read_text())
    assert await asyncio.to_thread(served.stop) == 0

    log = served.log.read_text()
    assert [secret for secret in (PROMPT, WRONG_KEY, key, *SECRETS.values()) if secret in log] == []
    events = [READERS[log_format](line) for line in log.splitlines()]
    (failure,) = (event for event in events if event.get("request_id") == failed.headers["x-request-id"])
    assert (failure["level"], "status 500" in failure["message"]) == ("WARNING", True)
