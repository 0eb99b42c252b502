import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer

from llmflow.doctor.dependencies import check_database, check_identity
from llmflow.doctor.engines import check_engines
from tests.support.configuration import model, pool, write_config
from tests.support.engine import answer, replay
from tests.support.oidc import public_jwk, rsa_key
from tests.support.serve import manage


def report(check, config):
    return "\n".join(map(str, check(config)))


def test_each_fault_of_a_real_engine_is_named_with_its_fix(tmp_path, llama_server):
    def llama(name, **options):
        return model(llama_server, name=name, engine="llamacpp", **options)

    (tmp_path / "wrong.key").write_text("not-the-key")
    path = write_config(
        tmp_path,
        pool(capacity=3),
        llama("chat"),
        llama("misnamed").replace("smollm2", "absent"),
        llama("locked", upstream='key_file = "wrong.key"'),
        llama("keyless", upstream='key_file = "missing.key"'),
    )
    done = manage("doctor", "-c", path)
    assert done.returncode == 1
    for expected in [
        "missing.key: No such file",
        "`serve` will create",
        "chat on gpu1: it is llamacpp b",
        "its context is 1024 tokens",
        "keeps cache scopes apart on embeddings, chat, completions, responses",
        "Messages requests go to it as chat",
        "each cache scope can reuse its own cache",
        "it resumes chat and completions",
        "set upstream_model to one of: smollm2",
        "refused the key",
        "set capacity = 2",
    ]:
        assert expected in done.stdout
    assert "not-the-key" not in done.stdout + done.stderr
    assert not (tmp_path / "data").exists()


async def test_a_vllm_is_told_its_flags_and_a_provider_its_exact_issuer(configure):
    async def document(request):
        keys = [public_jwk(rsa_key("first"), "first")]
        return web.json_response({"issuer": f"{url}/", "jwks_uri": f"{url}/keys", "keys": keys})

    def jwt(issuer):
        return f'jwt {{\nissuer = "{issuer}"\naudience = "a"\nmap {{\nvalue = "a"\nteam = "nlp"\n}}\n}}'

    app = web.Application()
    app.router.add_get("/v1/models", replay("vllm-models"))
    app.router.add_post("/v1/chat/completions", answer(cached=None))
    app.router.add_get("/{path:.*}", document)
    async with TestServer(app, host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.port}"
        engines = await asyncio.to_thread(report, check_engines, configure(pool(), model(url)))
        wrong = await asyncio.to_thread(report, check_identity, configure(jwt(url)))
        right = await asyncio.to_thread(report, check_identity, configure(jwt(f"{url}/")))
    assert "FAILED" not in engines
    assert "--enable-prompt-tokens-details" in engines
    assert "unchecked  chat on gpu1: its policy" in engines
    assert wrong.startswith(f"FAILED     jwt: it calls itself '{url}/'")
    assert right.startswith("ok")
    assert "is the engine running?" in await asyncio.to_thread(
        report, check_engines, configure(pool(), model(url))
    )
    assert "no model uses it" in report(check_engines, configure(pool()))
    assert "check issuer" in report(check_identity, configure(jwt(url)))


def test_a_database_is_tried_without_showing_its_password(configure, tmp_path, postgres, django_db_blocker):
    config = configure('store {\nkind = "postgres"\ndsn_file = "dsn"\n}')
    with django_db_blocker.unblock():
        (tmp_path / "dsn").write_text(postgres.new_database())
        assert "PostgreSQL answers; `serve` will apply" in report(check_database, config)
        (tmp_path / "dsn").write_text(postgres.url.replace("@", ":hidden@") + "/absent")
        failure = report(check_database, config)
    assert '"absent" does not exist; start it, or correct store.dsn_file' in failure
    assert "hidden" not in failure


def test_a_database_in_use_is_found_up_to_date(tmp_path):
    path = write_config(tmp_path)
    assert manage("migrate", "-c", path).returncode == 0
    done = manage("doctor", "-c", path)
    assert (done.returncode, "SQLite answers; up to date" in done.stdout) == (0, True), done.stdout
