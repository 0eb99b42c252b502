"""All that can be checked of the containers without a Docker engine."""

import json
import re
import shutil
from pathlib import Path

import pytest

from llmflow.core import config
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.db import settings as db_settings
from tests.deploy.programs import DEPLOY, adapted, output, program


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    output(tmp_path / "deploy/compose/make-secrets")
    return tmp_path / "deploy/compose"


@pytest.fixture
def project(folder):
    return json.loads(output(program("docker-compose"), "config", "--format=json", cwd=folder))


def test_every_file_that_is_mounted_or_built_exists(project):
    volumes = [volume for service in project["services"].values() for volume in service.get("volumes", [])]
    build = project["services"]["gateway"]["build"]
    paths = [
        *(volume["source"] for volume in volumes if volume["type"] == "bind"),
        *(secret["file"] for secret in project["secrets"].values()),
        Path(build["context"], build["dockerfile"]),
    ]
    assert [path for path in paths if not Path(path).exists()] == []


def test_each_service_gets_the_secrets_that_it_names_and_no_others(project, folder):
    files = {"gateway": folder / "config/gateway.hcl", "prometheus": folder / "prometheus.yml"}
    for name, service in project["services"].items():
        given = {secret["source"] for secret in service.pop("secrets")}
        text = files[name].read_text() if name in files else json.dumps(service)
        assert set(re.findall(r"/run/secrets/([\w.-]+)", text)) == given, name


def test_ports_are_published_on_loopback_only(project):
    ports = [port for service in project["services"].values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_gateway_accepts_its_configuration_and_trusts_the_host(project, folder):
    path = folder / "gateway.hcl"
    path.write_text(adapted("compose/config/gateway.hcl", {"/run/secrets": "secrets"}))
    (trusted,) = config.load(path, secret_problems).trusted_proxies
    assert str(trusted) == project["networks"]["default"]["ipam"]["config"][0]["gateway"] + "/32"
    database = db_settings.postgres((folder / "secrets/postgres.url").read_text().strip())
    assert database["PASSWORD"] == (folder / "secrets/postgres.password").read_text().strip()
    assert database["USER"] == project["services"][database["HOST"]]["environment"]["POSTGRES_USER"]


def test_secrets_are_private_and_made_once(folder):
    (folder / "secrets/engine.key").write_text("the operator's")
    output(folder / "make-secrets")
    assert (folder / "secrets/engine.key").read_text() == "the operator's"
    assert (folder / "secrets").stat().st_mode & 0o077 == 0


def test_no_advised_command_makes_docker_mark_the_gateway_as_stopped():
    for page in (DEPLOY.parent / "docs/guides/operator/containers.md", DEPLOY / "compose/config/gateway.hcl"):
        assert "docker compose exec gateway sh -c 'kill -HUP 1'" in page.read_text()
        assert "docker compose kill --signal" not in page.read_text()
