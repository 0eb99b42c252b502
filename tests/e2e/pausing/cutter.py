"""Stands between the gateway and a real engine, and breaks a stream off after a chosen event."""

import contextlib

import aiohttp
from aiohttp import web

from proxy.limits.tokenizer import ID_SUFFIX


class Cutter:
    def __init__(self, session, engine_url):
        self._session, self._engine_url = session, engine_url
        # The events of the last stream that it passed on for a client.
        self.recorded = []
        # If set, the next request gets these and then loses its connection. They were recorded from the same
        # request, so every cut is in the same answer, and the engine need only generate what follows.
        self.replay = None

    async def relay(self, request):
        body, request_id = await request.read(), request.headers.get("x-request-id", "probe_")
        is_for_client = not (request_id.startswith("probe_") or request_id.endswith(ID_SUFFIX))
        if is_for_client and self.replay is not None:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            events, self.replay = self.replay, None
            await response.write(b"".join(event + b"\n\n" for event in events))
            request.transport.close()
            return response
        headers = {name: request.headers.get(name, "") for name in ("authorization", "content-type")}
        url, pieces = self._engine_url + request.path_qs, []
        async with self._session.request(request.method, url, data=body or None, headers=headers) as answer:
            response = web.StreamResponse(status=answer.status, headers={"content-type": answer.content_type})
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    pieces.append(piece)
                    if is_for_client:
                        self.recorded = b"".join(pieces).split(b"\n\n")[:-1]
                    await response.write(piece)
        return response


@contextlib.asynccontextmanager
async def cutter_before(engine_url):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        cutter, app = Cutter(session, engine_url), web.Application()
        app.router.add_route("*", "/{path:.*}", cutter.relay)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        cutter.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield cutter
        finally:
            await runner.cleanup()
