"""A setting with which `serve` would not start is named beforehand, and none ends in a traceback."""

import os
import socket

import pytest

from budgets.services import set_budget
from llmflow.core import config
from llmflow.core.config.secret_checks import secret_problems
from llmflow.doctor.dependencies import check_database, check_vault
from llmflow.doctor.listening import check_listen
from proxy.declared.apply import apply
from tests.support.accounts import OPERATOR
from tests.support.configuration import BASE, write_config
from tests.support.databases import migrate


def report(check, active):
    return "\n".join(map(str, check(active)))


@pytest.mark.parametrize(
    "block",
    [
        'address = "http://vault.example"\ntoken_file = "engine.key"',
        'token_file = "engine.key"',
        'address = "https://vault.example"',
        'address = "https://vault.example"\ntoken_file = "vault:secret/a#b"',
    ],
)
def test_a_secret_is_not_sought_in_a_vault_whose_block_is_wrong(tmp_path, block):
    path = write_config(tmp_path, f'vault {{\n{block}\n}}\nmetrics_token_file = "vault:secret/app#token"')
    with pytest.raises(config.ConfigError, match="the vault block is wrong"):
        config.load(path, secret_problems)


def test_a_mistyped_vault_is_not_blamed_on_the_tokens_policy(configure):
    found = report(
        check_vault, configure('vault {\naddress = "https://a..example"\ntoken_file = "engine.key"\n}')
    )
    assert ("malformed" in found, "policy" in found) == (True, False)


@pytest.mark.parametrize("address", ["postgres://u:hidden@db.example/x", "host=db.example password=hidden"])
def test_an_address_in_place_of_its_file_is_not_repeated(tmp_path, address):
    path = write_config(tmp_path, f'store {{\nkind = "postgres"\ndsn_file = "{address}"\n}}')
    with pytest.raises(config.ConfigError, match="must name a file") as refused:
        config.load(path, secret_problems)
    assert "hidden" not in str(refused.value)


@pytest.mark.parametrize("name", ["x" * 300, "master.key/data", "loop"], ids=["long", "in a file", "loop"])
def test_a_data_dir_that_cannot_be_made_fails(configure, tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    assert report(check_database, configure(f'data_dir = "{name}"')).startswith("FAILED     data_dir")


def test_a_spool_of_another_users_fails(configure, monkeypatch):
    (spool := (active := configure()).data_dir / "spool").mkdir(parents=True)
    # The tests may run as root, whom no mode stops.
    monkeypatch.setattr(os, "access", lambda path, mode: path != spool or mode == os.F_OK)
    assert f"cannot write {spool}" in report(check_database, active)


@pytest.mark.long
def test_a_file_that_does_not_fit_the_database_fails(install, configure):
    folder = install("sqlite")
    migrate()
    apply(config.current())
    set_budget(OPERATOR, kind="org", name="north", period="month", max_cost=5)
    assert "FAILED" not in report(check_database, config.current())
    renamed = configure(f'data_dir = "{folder}"', base=BASE.replace('org "north"', 'org "nord"'))
    assert "FAILED     renames" in report(check_database, renamed)


def test_the_address_to_listen_on_is_tried(configure):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        verdicts = {
            "127.0.0.1:0": "ok",
            f"127.0.0.1:{taken.getsockname()[1]}": "unchecked",
            "[:::]:0": "FAILED",
        }
        for address, verdict in verdicts.items():
            assert report(check_listen, configure(f'listen = "{address}"')).startswith(verdict)
