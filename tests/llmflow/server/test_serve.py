"""`serve` as a whole: starting, draining, and what it leaves in the database."""

import asyncio
import json
import os
import signal
import socket

import httpx
import pytest

from llmflow.core.config.values import Address
from llmflow.management.commands.serve import Command
from tests.support.clock import eventually
from tests.support.configuration import model, pool, write_config
from tests.support.engine import DONE, delta, stream, usage
from tests.support.gateway import CHAT
from tests.support.processes import free_port, running, wait_until
from tests.support.serve import MANAGE, manage

pytestmark = pytest.mark.long


def open_stream(client, served, key):
    headers = {"authorization": f"Bearer {key}"}
    request = client.build_request(
        "POST", f"{served.url}/v1/chat/completions", json=CHAT | {"stream": True}, headers=headers
    )
    return client.send(request, stream=True)


def gated_stream(gate):
    return stream(delta("a", counts=usage(10, 1)), gate, delta("b", counts=usage(10, 2), finish="stop"), DONE)


@pytest.fixture
async def client():
    async with httpx.AsyncClient(
        trust_env=False, timeout=60, limits=httpx.Limits(max_connections=None)
    ) as client:
        yield client


async def test_sigterm_lets_a_running_stream_finish_and_records_it(serve, engine, client):
    engine.reply = gated_stream(gate := asyncio.Event())
    served = serve(pool(), model(engine.url))
    response = await open_stream(client, served, served.new_key())
    with socket.create_connection(("127.0.0.1", served.port)) as half_sent:
        half_sent.sendall(b"POST /v1/chat/completions HTTP/1.1\r\n")
        served.process.terminate()
        await eventually(lambda: "stopping" in served.log.read_text())
        assert (await client.get(f"{served.url}/healthz")).status_code == 503
        late = await client.post(f"{served.url}/v1/chat/completions", json=CHAT)
        assert (late.json()["error"]["code"], late.headers["retry-after"]) == ("shutting_down", "5")
        gate.set()
        assert (await response.aread()).endswith(DONE)
    assert served.process.wait(60) == 0
    assert [row["completion_tokens"] for row in served.export()] == ["2"]
    assert "ERROR" not in served.log.read_text()


async def test_a_stream_that_outlasts_the_grace_period_ends_in_an_error_and_is_billed(serve, engine, client):
    engine.reply = gated_stream(asyncio.Event())
    served = serve('shutdown_grace = "100ms"', pool(), model(engine.url))
    response = await open_stream(client, served, served.new_key())
    served.process.terminate()
    last_event = (await response.aread()).strip().rpartition(b"data: ")[2]
    assert json.loads(last_event)["error"]["code"] == "shutting_down"
    assert served.process.wait(60) == 0
    assert [row["completion_tokens"] for row in served.export()] == ["1"]


async def test_sighup_reloads_without_dropping_a_stream(serve, engine, client):
    engine.reply = gated_stream(gate := asyncio.Event())
    served = serve(pool(), model(engine.url))
    key = served.new_key()
    response = await open_stream(client, served, key)
    served.config_path.write_text(served.config_path.read_text() + model(engine.url, name="added"))
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "reloaded" in served.log.read_text())
    listed = await client.get(f"{served.url}/v1/models/added", headers={"authorization": f"Bearer {key}"})
    gate.set()
    assert (listed.status_code, (await response.aread()).endswith(DONE)) == (200, True)


def test_a_sighup_during_start_up_becomes_a_reload(tmp_path):
    text = write_config(tmp_path, 'listen = "127.0.0.1:0"').read_text()
    path, log = tmp_path / "pipe.hcl", tmp_path / "log"
    # Reading its configuration from a named pipe holds `serve` early in its start-up.
    os.mkfifo(path)
    with running([*MANAGE, "serve", "-c", path], log) as process:
        with path.open("w") as pipe:
            process.send_signal(signal.SIGHUP)
            (tmp_path / "gateway.hcl").replace(path)
            pipe.write(text)
        wait_until(lambda: f"reloaded {path}" in log.read_text(), process, log)


async def test_on_postgres_open_streams_hold_no_connection(serve, engine, client, postgres, tmp_path):
    (tmp_path / "dsn").write_text(postgres.new_database() + "?sslmode=disable")
    engine.reply = gated_stream(gate := asyncio.Event())
    served = serve('store {\nkind = "postgres"\ndsn_file = "dsn"\n}', pool(capacity=50), model(engine.url))
    # Far more streams than the pool has connections, each with a key that must be looked up.
    # The engine is on this loop, and has to answer its checks meanwhile.
    keys = [await asyncio.to_thread(served.new_key) for _ in range(50)]
    responses = await asyncio.gather(*(open_stream(client, served, key) for key in keys))
    assert len(served.admin("GET", "keys").json()["data"]) == 50
    gate.set()
    assert all([(await response.aread()).endswith(DONE) for response in responses])
    assert served.stop() == 0
    assert [(row["requests"], row["completion_tokens"]) for row in served.export()] == [("50", "100")]


def test_a_port_in_use_gets_one_line(serve, tmp_path):
    served = serve()
    assert httpx.get(f"{served.url}/healthz", trust_env=False, timeout=60).json() == {"status": "ok"}
    assert "django_http_requests" in httpx.get(f"{served.url}/metrics", trust_env=False, timeout=60).text
    served.config_path.write_text(served.config_path.read_text().replace(":0", f":{served.port}"))
    done = manage("serve", "-c", served.config_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot listen" in done.stderr


def test_a_second_gateway_on_the_same_folder_or_database_is_refused_until_the_first_has_died(serve, tmp_path):
    served, other = serve(), tmp_path / "other"
    (other / "data").mkdir(parents=True)
    (other / "data" / "llmflow.sqlite3").symlink_to(tmp_path / "data" / "llmflow.sqlite3")
    for path in (served.config_path, write_config(other, 'listen = "127.0.0.1:0"')):
        done = manage("serve", "-c", path)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert f"another gateway is using {tmp_path / 'data'}" in done.stderr
    served.process.kill()
    served.process.wait()
    assert serve().admin("GET", "keys").is_success


def test_systemd_hears_when_it_listens(tmp_path):
    port, notices = free_port(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    command = [*MANAGE, "serve", "-c", write_config(tmp_path, f'listen = "127.0.0.1:{port}"')]
    with (
        notices,
        running(command, log := tmp_path / "log", env=os.environ | {"NOTIFY_SOCKET": f"@llmflow-{port}"}),
    ):
        notices.bind(f"\0llmflow-{port}")
        notices.settimeout(90)
        assert notices.recv(100) == b"READY=1"
        assert "listening on" in log.read_text()


def test_an_ipv6_listener_takes_ipv4_too():
    # Only a socket for both can bind this address, which unlike `::` keeps the test on loopback.
    with Command()._listen(Address("::ffff:127.0.0.1", 0)) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()
