"""Imports 5,000 keys from LiteLLM's real schema, and compares each key's models with LiteLLM's own checks."""

import hashlib
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psycopg
from psycopg.types.json import Jsonb

from tests.benchmarks.rig.contenders import LITELLM, LITELLM_LOCAL, install_litellm
from tests.support.configuration import model, pool, write_config
from tests.support.databases import POSTGRES
from tests.support.processes import free_port
from tests.support.real import postgres_server
from tests.support.serve import MANAGE, serving

ORGS, TEAMS, PEOPLE, KEYS = 10, 200, 2000, 5000
# Each with its access groups.
MODELS = {"chat": ["general"], "chat-big": [], "code": ["general"], "embed": ["search"], "rerank": ["search"]}
ALIAS = {"gpt-4o": "chat-big"}
ENTRIES = [*MODELS, *ALIAS, "general", "search", "chat*", "*-big", "gpt-*", "gone", "*", "all-proxy-models"]


def secret(number):
    return f"sk-benchmark-{number}"


def digest(number):
    return hashlib.sha256(secret(number).encode()).hexdigest()


def create_schema(connection):
    for path in sorted(LITELLM.glob("lib/*/site-packages/litellm_proxy_extras/migrations/*/migration.sql")):
        connection.execute(path.read_text())


def fill(connection):
    chance = random.Random(1)

    def add(table, **row):
        marks = ", ".join(["%s"] * len(row))
        connection.execute(
            f'INSERT INTO "LiteLLM_{table}" ({", ".join(row)}) VALUES ({marks})', [*row.values()]
        )

    def some_models(*more):
        return chance.sample([*ENTRIES, *more], chance.choice([0, 0, 1, 2, 3]))

    def budget(most):
        duration = chance.choice(["1d", "7d", "30d", None])
        return {"max_budget": most, "budget_duration": duration, "spend": most * chance.random() / 2}

    authors = {"created_by": "admin", "updated_by": "admin"}
    add("BudgetTable", budget_id="org", max_budget=100_000, budget_duration="30d", **authors)
    add("BudgetTable", budget_id="each", max_budget=50, budget_duration="30d", **authors)
    add("BudgetTable", budget_id="narrow", max_budget=20, allowed_models=["general"], **authors)
    for org in range(ORGS):
        names = {"organization_id": f"o{org}", "organization_alias": f"University {org}"}
        add("OrganizationTable", **names, budget_id="org", models=[], **authors)
    for person in range(PEOPLE):
        names = {"user_id": f"u{person}", "user_email": f"user{person}@uni.example"}
        add("UserTable", **names, models=some_models("no-default-models"), **budget(30))
    for team in range(TEAMS):
        people = [f"u{person}" for person in range(team, PEOPLE, TEAMS)]
        members = [{"user_id": id_, "role": "admin" if id_ == people[0] else "user"} for id_ in people]
        add(
            "TeamTable",
            team_id=f"t{team}",
            team_alias=f"Lab {team}",
            organization_id=f"o{team % ORGS}",
            members_with_roles=Jsonb(members),
            metadata=Jsonb({"team_member_budget_id": "each"}),
            models=some_models(),
            blocked=chance.random() < 0.02,
            rpm_limit=1000,
            **budget(1000),
        )
        for id_ in people:
            own = "narrow" if chance.random() < 0.1 else None
            add("TeamMembership", team_id=f"t{team}", user_id=id_, budget_id=own, spend=chance.random())
    for key in range(KEYS):
        add(
            "VerificationToken",
            token=digest(key),
            key_alias=f"script {key}",
            user_id=f"u{key % PEOPLE}",
            team_id=f"t{key % TEAMS}" if chance.random() < 0.9 else None,
            models=some_models("all-team-models"),
            blocked=chance.random() < 0.03,
            expires=chance.choices([None, "2020-01-01", "2099-01-01"], [80, 3, 17])[0],
            rpm_limit=60,
            **budget(10),
        )


def write_litellm_config(path, engine):
    entries = [
        {
            "model_name": name,
            "litellm_params": {"model": f"hosted_vllm/{name}", "api_base": engine},
            "model_info": {"access_groups": groups},
        }
        for name, groups in MODELS.items()
    ]
    path.write_text(json.dumps({"model_list": entries, "router_settings": {"model_group_alias": ALIAS}}))


def timed(*arguments):
    started, cpu_before = time.monotonic(), sum(os.times()[2:4])
    done = subprocess.run([*MANAGE, *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return f"{time.monotonic() - started:.0f} s ({sum(os.times()[2:4]) - cpu_before:.0f} s of CPU)"


def models_here(served):
    with httpx.Client(base_url=served.url, trust_env=False) as client:
        for key in range(KEYS):
            answer = client.get("/models", headers={"authorization": f"Bearer {secret(key)}"})
            assert answer.status_code in (200, 401, 403), answer.text
            yield digest(key), {each["id"] for each in answer.json().get("data", ())} & MODELS.keys()


def compare(folder, url, parts):
    script = Path(__file__).parent / "rig/litellm_verdicts.py"
    command = [LITELLM / "bin/python", script, url, folder / "config.yaml", folder / "verdicts.json"]
    local = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_LOCAL}
    subprocess.run(command, check=True, env=os.environ | local, stdout=subprocess.DEVNULL, timeout=600)
    verdicts = json.loads((folder / "verdicts.json").read_text())
    # The alias reaches its model, so a key that may use only the alias has the model.
    theirs = {key: {ALIAS.get(name, name) for name in names} for key, names in verdicts.items()}
    with serving(folder / "SQLite", "auth_failures_per_minute = 0", *parts) as served:
        ours = dict(models_here(served))
    allowed = sum(map(len, theirs.values()))
    print(f"Of {KEYS * len(MODELS):,} pairs of a key and a model, LiteLLM allows {allowed:,}.")
    for name, one, other in (("llmflow", ours, theirs), ("LiteLLM", theirs, ours)):
        print(f"Allowed by {name} alone: {sum(len(one[key] - other[key]) for key in ours):,}")


def main():
    install_litellm()
    engine = f"http://127.0.0.1:{free_port()}"
    parts = [pool(), *(model(engine, name=name) for name in MODELS)]
    with postgres_server() as postgres, tempfile.TemporaryDirectory() as temporary:
        folder, url = Path(temporary), postgres.new_database()
        with psycopg.connect(url, autocommit=True) as connection:
            create_schema(connection)
            fill(connection)
        (folder / "url").write_text(url)
        write_litellm_config(folder / "config.yaml", engine)
        sources = ["--litellm-config", folder / "config.yaml", "--database-url-file", folder / "url"]
        print("| Into | Plan | Apply | Apply again |\n|---|---|---|---|")
        for store, block in (("SQLite", ""), ("PostgreSQL", POSTGRES)):
            path = write_config(folder / store, *parts, block)
            (path.parent / "dsn").write_text(postgres.new_database())
            timed("migrate", "-c", path)
            command = ["import-litellm", "-c", path, *sources, "--org=south", "--gpu-hours-per-dollar=0.5"]
            seconds = [timed(*command, *more) for more in ([], ["--apply"], ["--apply"])]
            print(f"| {store} | {' | '.join(seconds)} |", flush=True)
        compare(folder, url, parts)


if __name__ == "__main__":
    main()
