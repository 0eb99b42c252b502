"""deploy/nginx.conf in the real nginx, in front of `serve`."""

import asyncio
import contextlib
import json
import random
import re
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.deploy.programs import adapted, output, program
from tests.support.clock import eventually
from tests.support.configuration import MASTER_KEY, model, pool
from tests.support.engine import DONE, FakeEngine, delta, never, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.serve import serving

PATH = "/v1/chat/completions"
CAMPUS, OUTSIDE = "127.0.0.2", "127.0.0.3"
GATEWAY = f"""
trusted_proxies = ["127.0.0.1"]
routes {{
  inference {{ allow = ["{CAMPUS}"] }}
}}
# The engine runs only during a test.
health {{ interval = "1h" }}
"""
MAIN = """
daemon off;
master_process off;
pid nginx.pid;
# At this level it says when it uses a temporary file.
error_log stderr warn;
include advised.conf;
http {
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path unused;
    uwsgi_temp_path unused;
    scgi_temp_path unused;
    include site.conf;
}
"""


@contextlib.contextmanager
def nginx(folder, gateway_port, plain_port, tls_port, further_changes=()):
    output(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", "/CN=llm.example", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", "privkey.pem", "-out", "fullchain.pem"),
        cwd=folder,
    )
    changes = {
        "127.0.0.1:8080": f"127.0.0.1:{gateway_port}",
        "listen 80": f"listen 127.0.0.1:{plain_port}",
        "listen 443": f"listen 127.0.0.1:{tls_port}",
        "listen [::]": "# listen [::]",
        "/etc/ssl/llm.example": folder,
        "/var/log/nginx": folder,
        **dict(further_changes),
    }
    (folder / "site.conf").write_text(adapted("nginx.conf", changes))
    advised = re.findall(r"^#     (.*)", (folder / "site.conf").read_text(), re.MULTILINE)
    (folder / "advised.conf").write_text("\n".join(advised))
    (folder / "nginx.conf").write_text(MAIN)
    log = folder / "nginx.log"
    with running([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], log) as process:
        wait_until(lambda: answers(f"https://127.0.0.1:{tls_port}/healthz"), process, log)
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    program("nginx")
    folder, (engine_port, plain_port, tls_port) = (
        tmp_path_factory.mktemp("nginx"),
        (free_port() for _ in range(3)),
    )
    url = f"https://127.0.0.1:{tls_port}"
    parts = GATEWAY, f'public_url = "{url}"', pool(), model(f"http://127.0.0.1:{engine_port}")
    with serving(folder, *parts) as served, nginx(folder, served.port, plain_port, tls_port):
        yield SimpleNamespace(
            folder=folder, url=url, plain_port=plain_port, engine_port=engine_port, key=served.new_key()
        )


@pytest.fixture
async def engine(site):
    engine = await FakeEngine().start(site.engine_port)
    yield engine
    await engine.stop()


def connect(site, address):
    trust = ssl.create_default_context(cafile=site.folder / "fullchain.pem")
    return aiohttp.ClientSession(
        site.url,
        connector=aiohttp.TCPConnector(ssl=trust, local_addr=(address, 0)),
        headers={"authorization": f"Bearer {site.key}"},
        timeout=aiohttp.ClientTimeout(total=30),
    )


@pytest.fixture
async def client(site):
    async with connect(site, CAMPUS) as client:
        yield client


def curl(site, *options, path=PATH):
    """For HTTP/2, which aiohttp does not speak."""
    route = "--noproxy", "*", "--interface", CAMPUS, "--cacert", site.folder / "fullchain.pem"
    return [program("curl"), "-sSf", *route, "--oauth2-bearer", site.key, *options, site.url + path]


def saying(text):
    return CHAT | {"messages": [{"role": "user", "content": text}]}


@pytest.mark.long
async def test_one_worker_with_the_advised_settings_drops_none_of_500_requests_at_once(tmp_path):
    arrived, everyone, tls_port = [], asyncio.Event(), free_port()

    async def hold(request):
        if request.path != "/healthz":
            arrived.append(request)
            if len(arrived) == 500:
                everyone.set()
            await everyone.wait()
        return web.Response()

    async with RawTestServer(hold, host="127.0.0.1") as gateway:
        with contextlib.ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, nginx(tmp_path, gateway.port, free_port(), tls_port))
            connector, timeout = aiohttp.TCPConnector(ssl=False, limit=0), aiohttp.ClientTimeout(total=60)
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
                sent = (client.get(f"https://127.0.0.1:{tls_port}/") for _ in range(500))
                assert {response.status for response in await asyncio.gather(*sent)} == {200}


async def test_a_token_arrives_before_the_next_is_made(client, engine):
    gate = asyncio.Event()
    engine.reply = stream(delta("first"), gate, delta("last", counts=usage(), finish="stop"), DONE)
    response = await client.post(PATH, json=CHAT | {"stream": True})
    assert b"first" in await response.content.readline()
    gate.set()
    assert (await response.read()).endswith(DONE)


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2"])
async def test_a_client_that_leaves_frees_the_engine(protocol, site, engine):
    engine.reply = never()
    with running(curl(site, protocol, "--data", json.dumps(CHAT)), site.folder / "curl.log"):
        await eventually(lambda: engine.running)
    assert await eventually(lambda: engine.cancelled) == 1


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2"])
async def test_large_prompts_and_answers_stay_off_the_disk(protocol, site, engine, tmp_path):
    async def reply(request):
        return web.json_response({"choices": [{"message": {"content": "a" * (16 << 20)}}], "usage": usage()})

    engine.reply = reply
    (tmp_path / "prompt").write_text(json.dumps(saying("p" * (2 << 20))))
    # A reader slower than the gateway is what would make nginx spill.
    command = curl(site, protocol, "--data-binary", "@prompt", "--limit-rate", "40M")
    assert len(await asyncio.to_thread(output, *command, cwd=tmp_path)) > 16 << 20
    assert "temporary file" not in (site.folder / "nginx.log").read_text()


async def test_a_body_over_the_limit_gets_the_gateways_own_refusal(client):
    response = await client.post(PATH, json=saying("p" * (9 << 20)))
    assert response.status == 413
    assert "error" in json.loads(await response.read())


async def test_the_gateway_sees_the_clients_address_whatever_it_claims(site, client):
    assert (await client.get("/v1/models")).status == 200
    async with connect(site, OUTSIDE) as outsider:
        assert (await outsider.get("/v1/models", headers={"x-forwarded-for": CAMPUS})).status == 403


async def test_metrics_are_not_passed_on_even_from_loopback(site):
    async with connect(site, "127.0.0.1") as local:
        assert [(await local.get(path)).status for path in ("/healthz", "/metrics")] == [200, 404]


async def test_browsers_are_sent_to_https_and_told_to_stay(site, client):
    async with aiohttp.ClientSession() as plain:
        response = await plain.get(f"http://127.0.0.1:{site.plain_port}/console/", allow_redirects=False)
    assert (response.status, response.headers["location"]) == (308, "https://llm.example/console/")
    assert "max-age" in (await client.get("/v1/nothing")).headers["strict-transport-security"]


async def test_the_access_log_has_the_request_id_and_no_sign_in_secret(site, client):
    await client.get("/console/link/SECRET")
    response = await client.get("/admin/callback?code=SECRET")
    log = site.folder / "llmflow.log"
    await eventually(lambda: response.headers["x-request-id"] in log.read_text())
    assert ('"/admin/callback"' in log.read_text(), "SECRET" in log.read_text()) == (True, False)


async def test_the_consoles_websocket_passes(site, client):
    signed_in = await client.post("/console/sign-in", data={"secret": MASTER_KEY}, allow_redirects=False)
    cookie = signed_in.headers["set-cookie"].partition(";")[0]
    async with client.ws_connect(
        "/console/fair-share/live", origin=site.url, headers={"cookie": cookie}
    ) as live:
        await live.send_str("next")
        assert "north" in await live.receive_str(timeout=30)


@pytest.mark.long
@pytest.mark.parametrize("protocol", ["--http1.1", "--http2"])
def test_a_file_of_the_largest_size_passes_both_ways_and_stays_off_the_disk(protocol, site, tmp_path):
    content = random.Random(0).randbytes(1 << 20) * 200
    (tmp_path / "file").write_bytes(content)
    upload = curl(site, protocol, "-F", "purpose=batch", "-F", "file=@file", path="/v1/files")
    path = f"/v1/files/{json.loads(output(*upload, cwd=tmp_path))['id']}"
    output(*curl(site, protocol, "-o", "copy", path=f"{path}/content"), cwd=tmp_path)
    assert (tmp_path / "copy").read_bytes() == content
    assert "temporary file" not in (site.folder / "nginx.log").read_text()

    output(*curl(site, "-X", "DELETE", path=path))
    (tmp_path / "copy").unlink()
    (tmp_path / "file").write_bytes(content + bytes(1 << 20))
    refusal = output(*upload, "--no-fail", cwd=tmp_path)
    (tmp_path / "file").unlink()
    assert json.loads(refusal)["error"]["code"] == "request_too_large"
