from xml.etree import ElementTree

import pytest
from django.core.management import CommandError, call_command

from tests.support.configuration import model, pool, write_config


@pytest.fixture(autouse=True)
def _file(tmp_path, monkeypatch):
    served = model("http://gpu.example:8080", engine="llamacpp")
    monkeypatch.setenv("LLMFLOW_CONFIG", str(write_config(tmp_path, pool(), pool("spare"), served)))


def test_it_prints_each_policy_and_draws_it(tmp_path, capsys):
    call_command("simulate", "--seconds=300", f"--svg={tmp_path / 'shares.svg'}")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "south" in line]
    ours, *controls = (float(row[2].rstrip("%")) for row in rows)
    assert ours == pytest.approx(25, abs=1)
    assert len(controls) == 2 and min(controls) > 40
    assert len(ElementTree.parse(tmp_path / "shares.svg").findall(".//{*}polygon")) == 4


@pytest.mark.parametrize(("options", "reclaims"), [([], True), (["--streams"], False)])
def test_borrowers_that_stream_are_not_reclaimed(options, reclaims, tmp_path, capsys):
    served = model("http://gpu.example:8080", engine="llamacpp")
    write_config(tmp_path, pool(extra='reclaim_after = "200ms"'), served)
    call_command("simulate", "--seconds=10", "--load=south=8", "--load=north=8,start=1", *options)
    south = next(line.split() for line in capsys.readouterr().out.splitlines() if "south" in line)
    assert (int(south[-2]) > 0) is reclaims


def test_a_terminal_sees_progress_apart_from_the_results(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    call_command("simulate", "--seconds=10")
    results, messages = capsys.readouterr()
    assert (messages.count("50%\r"), "\r" in results) == (3, False)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--pool=mian", "the file has: main, spare"),
        ("--pool=spare", "has no servers"),
        ("--load=north", "is not like"),
        ("--load=north=0", "at least 1"),
        ("--load=north=4,start=9,stop=3", "before stop"),
        ("--load=west=4", "not in the file"),
        ("--load=north=4,start=10", "after the run ends"),
        ("--seconds=0", "from 3 to"),
        ("--svg=.", "cannot write"),
    ],
)
def test_a_mistake_is_named(argument, message):
    with pytest.raises(CommandError, match=message):
        call_command("simulate", "--seconds=10", argument)
