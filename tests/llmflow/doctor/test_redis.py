"""What Redis's clients take is taken, and what `doctor` passes can serve. Against the real Redis."""

import asyncio
import contextlib
import re

import pytest

from llmflow.core.config.secret_checks import secret_problems
from llmflow.doctor.redis import ACL, check_redis
from proxy.redis import client, connection
from tests.support.certificates import self_signed
from tests.support.processes import free_port, running, wait_until
from tests.support.redis import PASSWORD, PROGRAM, running_redis

RIGHTS = ACL.removeprefix("its user needs ")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def config(configure):
    return configure('redis { url_file = "url" }')


@pytest.fixture
def report(config, server, tmp_path):
    """What `check-config` and `doctor` say of a URL."""

    def report(url=server.url, **more):
        (tmp_path / "url").write_text(url.format(password=PASSWORD, at=f"127.0.0.1:{server.port}", **more))
        problems = [problem.describe(config.path) for problem in secret_problems(config)]
        found = "\n".join(problems or map(str, check_redis(config)))
        assert PASSWORD not in found
        return found

    return report


@contextlib.contextmanager
def changed(server, settings):
    before = server.client.config_get(*settings)
    server.client.execute_command("CONFIG", "SET", *(word for pair in settings.items() for word in pair))
    try:
        yield
    finally:
        server.client.execute_command("CONFIG", "SET", *(word for pair in before.items() for word in pair))


def user_with(server, rights):
    server.client.execute_command("ACL", "SETUSER", "llmflow", "reset", "on", f">{PASSWORD}", *rights.split())
    return "redis://llmflow:{password}@{at}"


@contextlib.asynccontextmanager
async def replica(config, monkeypatch):
    monkeypatch.setattr(client, "RENEWAL_MS", 20)
    await (joined := client.RedisClient(config)).start()
    try:
        yield joined
    finally:
        await joined.close()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{password}@{at}/0?max_connections=10",
        "redis://:{password}@{at}/0?ssl=false",
        "redis://:{password}@{at}/3/?decode_responses=True&protocol=2&health_check_interval=1&timeout=1",
        "redis://{at}?password={password}&db=2&client_name=llmflow&socket_timeout=0.0001",
        "redis://{password}@{at}",
        "valkey://default:{password}@{at}/",
    ],
)
async def test_a_url_that_a_redis_client_takes_passes_and_serves(report, config, monkeypatch, url):
    assert (await asyncio.to_thread(report, url)).startswith("ok")
    async with replica(config, monkeypatch) as joined:
        assert joined.is_ready


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("redis://:{password}@{at}/prod", "the database as a number"),
        ("redis://:{password}@{at}/1/2", "the database as a number"),
        ("redis://:{password}@{at}?db=prod", 'a wrong value for "db"'),
        ("redis://:{password}@{at}/99", "out of range"),
        ("redis://:{password}@{at}?colour=red", 'the option "colour"'),
        ("redis://:{password}@{at}?ssl_cert_reqs=none", "needs rediss://"),
        ("rediss://:{password}@{at}?ssl=false", "does not fit its scheme"),
        ("rediss://:{password}@{at}?ssl_cert_reqs=maybe", "none, optional or required"),
        ("rediss://:{password}@{at}?ssl_ca_certs=/absent.pem", "does not exist"),
        ("redis://:1#{password}@{at}", "percent-encoded"),
        ("redis://:1/{password}@{at}", "percent-encoded"),
        ("redis://:1?{password}=@{at}", "percent-encoded"),
        ("redis+sentinel://:{password}@{at}/main", "must hold a URL"),
        ("redis://r.example?port=x", "must hold a URL"),
        ("redis://:{password}@{at}?connection_class=x", 'the option "connection_class"'),
        ("unix://", "must hold a URL"),
        ("unix:///absent.sock", "does not exist"),
        ("redis://nobody:{password}@{at}", "refuses the user name or the password"),
    ],
)
def test_one_that_cannot_work_is_refused_by_name(report, url, said):
    found = report(url)
    assert said in found and not found.startswith("ok"), found


def test_tls_is_verified_against_the_authority_that_the_url_names(report, server, tmp_path):
    pem, port = str(self_signed(tmp_path / "pem")), free_port()
    files = {"tls-cert-file": pem, "tls-key-file": pem, "tls-auth-clients": "no", "tls-port": port}
    with changed(server, files):
        place = f":{{password}}@localhost:{port}"
        assert "its certificate is not trusted" in report(f"rediss://{place}")
        for url in (
            f"redis://{place}?ssl=true&ssl_ca_certs={pem}",
            f"rediss://{place}?ssl_cert_reqs=CERT_NONE",
        ):
            assert report(url) == "ok         redis: it takes the script, its writes and its messages"


async def test_the_rights_that_doctor_asks_for_are_enough(report, server, config, monkeypatch):
    server.empty()
    found = await asyncio.to_thread(report, user_with(server, RIGHTS))
    assert (found.startswith("ok"), found.count("\n"), server.client.keys()) == (True, 0, [])
    async with replica(config, monkeypatch) as joined:
        assert joined.is_ready


@pytest.mark.parametrize(
    "denied", ["resetkeys ~other:*", "resetchannels", "-script", "-evalsha", "-@write", "-publish", "-time"]
)
def test_an_acl_that_would_stop_the_gateway_fails(report, server, denied):
    found = report(user_with(server, f"{RIGHTS} {denied}"))
    assert found.startswith("FAILED") and found.endswith(ACL), found


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"maxmemory": 1}, "FAILED .*raise maxmemory"),
        ({"min-replicas-to-write": 1}, "FAILED .*Not enough good replicas"),
        ({"maxmemory-policy": "allkeys-lru"}, "FAILED .*allkeys-lru.*noeviction"),
        ({"maxmemory-policy": "volatile-lru"}, "warning .*volatile-lru.*noeviction"),
    ],
)
def test_a_redis_that_refuses_or_forgets_writes_is_named(report, server, settings, said):
    with changed(server, settings):
        assert re.search(said, report())


def test_a_read_only_replica_fails(report, server):
    server.client.replicaof("127.0.0.1", free_port())
    try:
        assert re.match("FAILED .*read only.*name the primary", report())
    finally:
        server.client.replicaof("NO", "ONE")


async def test_a_database_fails_only_while_another_installation_uses_it(
    report, config, monkeypatch, settings
):
    await asyncio.to_thread(report)
    async with replica(config, monkeypatch):
        assert "another secret key" in await asyncio.to_thread(report)
        config.data_dir.mkdir()
        (config.data_dir / "secret.key").write_text(settings.SECRET_KEY)
        assert (await asyncio.to_thread(report)).startswith("ok")


def test_the_probe_tries_every_command_of_the_script():
    used, tried = (
        set(re.findall(r"redis\.call\('(\w+)'", lua)) for lua in (connection.SCRIPT, connection.PROBE)
    )
    assert used - tried == set(), "add them to proxy/redis/lua/probe.lua"


@pytest.mark.long
def test_a_server_that_does_not_know_the_greeting_cannot_quote_the_password(report, tmp_path):
    """As Redis 5 does not, and some proxies."""
    log, port = tmp_path / "old.log", free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", tmp_path, "--rename-command", "HELLO", ""]
    with running([PROGRAM, *options], log) as process:
        wait_until(lambda: "Ready to accept" in log.read_text(), process, log)
        assert "6.2 or later" in report("redis://:{password}@127.0.0.1:{port}", port=port)
