"""The official SDKs, with their retries on, have a request to a real llama-server cancelled."""

import asyncio

import anthropic
import httpx
import openai
import pytest

from tests.support.clock import eventually
from tests.support.configuration import ENGINE_KEY, model, pool

pytestmark = pytest.mark.long

ENDLESS = {
    "model": "chat",
    "messages": [{"role": "user", "content": "Count from one to a thousand."}],
    "max_tokens": 900,
    "extra_body": {"ignore_eos": True},
}


async def test_a_cancel_stops_the_engine_bills_its_work_and_is_not_retried(serve, llama_server):
    served = serve(pool(capacity=1), model(llama_server, engine="llamacpp", upstream="max_active = 1"))
    key = served.new_key()

    async def listed(query=""):
        return (await asyncio.to_thread(served.admin, "GET", f"running{query}")).json()["data"]

    async def cancel(state):
        (seen,) = await eventually(lambda: listed(f"?state={state}"))
        assert (await asyncio.to_thread(served.admin, "DELETE", f"running/{seen['id']}")).status_code == 204
        return seen["id"]

    async with (
        openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=key) as chats,
        anthropic.AsyncAnthropic(base_url=served.url, api_key=key) as claude,
    ):
        stream = await chats.chat.completions.create(**ENDLESS, stream=True)
        for _ in range(5):
            await anext(stream)
        for create, refusal in (
            (chats.chat.completions.create, openai.BadRequestError),
            (claude.messages.create, anthropic.BadRequestError),
        ):
            waiting = asyncio.ensure_future(create(**ENDLESS))
            await cancel("waiting")
            with pytest.raises(refusal, match="cancelled by its owner or an admin"):
                await waiting
        request_id = await cancel("running")
        with pytest.raises(openai.APIError, match="cancelled by its owner or an admin"):
            async for _ in stream:
                pass

    def is_idle():
        headers = {"authorization": f"Bearer {ENGINE_KEY}"}
        slots = httpx.get(f"{llama_server}/slots", headers=headers, trust_env=False, timeout=30).json()
        return not any(slot["is_processing"] for slot in slots)

    await eventually(is_idle)
    assert await listed() == []
    await eventually(lambda: served.admin("GET", f"requests/{request_id}").is_success)
    billed = served.admin("GET", f"requests/{request_id}").json()
    assert billed["error_code"] == "request_cancelled" and billed["gpu_hours"] > 0
    assert 3 <= billed["completion_tokens"] < ENDLESS["max_tokens"]
