"""The command on real PostgreSQL, beside a running gateway, with the official SDK as the script."""

import asyncio
import json

import httpx
import openai
import psycopg
import pytest
from django.core.management import CommandError

from accounts.models import Key, RoleBinding
from tests.llmflow.importers.commands import CAPTURES, run
from tests.support.configuration import model, pool
from tests.support.processes import free_port, wait_until
from tests.support.serve import manage

pytestmark = pytest.mark.long

MODELS = ("chat", "chat-big", "embed")
MEMBER = "sk-example-member-0001"


def options(folder):
    (folder / "config.yaml").write_text(json.dumps({"model_list": [{"model_name": name} for name in MODELS]}))
    return [f"--litellm-config={folder}/config.yaml", "--org=south", "--gpu-hours-per-dollar=0.5", "--apply"]


def models(url):
    return [pool(), *(model(url, name=name) for name in MODELS)]


@pytest.fixture
def litellm(postgres, tmp_path):
    url = postgres.new_database()
    (tmp_path / "url").write_text(f"{url}?schema=public&connection_limit=10\r\n")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute((CAPTURES / "litellm-database.sql").read_text())
        yield connection


async def test_a_script_works_with_only_its_host_changed(litellm, serve, tmp_path, engine):
    served = await asyncio.to_thread(
        serve, *models(engine.url), 'budget_refresh = "1h"\nkey_cache_ttl = "1h"'
    )
    await asyncio.to_thread(use_as_a_script, served, litellm, tmp_path)


def use_as_a_script(served, litellm, tmp_path):
    def import_again():
        source = ["--database-url-file", tmp_path / "url", *options(tmp_path)]
        done = manage("import-litellm", "-c", served.config_path, *source)
        assert done.returncode == 0, done.stderr

    def outcome(key, model="chat"):
        with openai.OpenAI(base_url=served.url, api_key=key, max_retries=0) as client:
            try:
                client.chat.completions.create(
                    model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=2
                )
            except openai.APIStatusError as error:
                return error.code
        return "served"

    litellm.execute("""UPDATE "LiteLLM_VerificationToken" SET spend = 1 WHERE key_alias = 'no-org'""")
    import_again()
    expected = {
        # First, so that the gateway has had no other cause to read its budget.
        ("no-org-0004", "chat"): "insufficient_quota",
        ("member-0001", "chat"): "served",
        ("member-0001", "chat-big"): "model_not_found",
        ("service-0002", "chat"): "model_not_found",
        ("personal-0003", "chat-big"): "served",
        ("personal-0003", "embed"): "model_not_found",
        ("blocked-0005", "chat"): "key_suspended",
        ("expired-0006", "chat"): "invalid_api_key",
        ("team-blocked-0007", "chat"): "key_suspended",
        ("user-inactive-0008", "chat"): "key_suspended",
        ("management-0009", "chat"): "key_suspended",
        ("dashboard-0010", "chat"): "invalid_api_key",
    }
    assert {(key, name): outcome(f"sk-example-{key}", name) for key, name in expected} == expected
    headers = {"x-litellm-api-key": MEMBER, "authorization": "Bearer EMPTY"}
    info = httpx.get(f"{served.url}/key/info?key={MEMBER}", headers=headers, trust_env=False).json()["info"]
    assert (info["key_alias"], info["rpm_limit"]) == ("member", 60)
    assert outcome(MEMBER, model=MEMBER) != "served"

    litellm.execute("""UPDATE "LiteLLM_VerificationToken" SET blocked = true WHERE key_alias = 'member'""")
    import_again()
    wait_until(lambda: outcome(MEMBER) == "key_suspended", served.process, served.log)
    served.stop()
    kept = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"key.imported" in content for content in kept)
    assert not any(b"example-member" in content for content in kept)


def test_an_older_schema_is_read_and_a_wrong_database_gets_one_line(
    litellm, postgres, db, configure, tmp_path
):
    configure(*models("http://gpu.example"))

    def import_from(url):
        (tmp_path / "other").write_text(url)
        return run("import_litellm", "--database-url-file", tmp_path / "other", *options(tmp_path))

    for url, message in {
        "mysql://me:hunter2@127.0.0.1/litellm": "must hold a URL like",
        f"postgres://me:hunter2@127.0.0.1:{free_port()}/litellm": "cannot read .* Connection refused",
        f"{postgres.url}/absent": 'database "absent" does not exist',
        postgres.new_database(): "is not LiteLLM's",
    }.items():
        with pytest.raises(CommandError, match=f"^nothing was imported: .*{message}.*$") as refusal:
            import_from(url)
        assert "hunter2" not in str(refusal.value)
    litellm.execute('DROP TABLE "LiteLLM_OrganizationMembership", "LiteLLM_TeamMembership"')
    litellm.execute(
        'ALTER TABLE "LiteLLM_VerificationToken" DROP blocked, DROP budget_id, DROP allowed_routes'
    )
    import_from((tmp_path / "url").read_text())
    assert Key.objects.count() == 9
    assert {f"{each.user} {each.role} {each.scope}" for each in RoleBinding.objects.all()} == {
        "user1@uni-a.example team_admin Language Lab",
        "user2@uni-a.example member Language Lab",
        "user2@uni-a.example member Language Lab-Institute B",
        "user2@uni-a.example team_admin Équipe Génie",
    }
