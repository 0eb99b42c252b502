from xml.etree import ElementTree

import pytest
from django.core.management import CommandError, call_command

from tests.support.configuration import model, pool, write_config


@pytest.fixture(autouse=True)
def _file(tmp_path, monkeypatch):
    served = model("http://gpu.example:8080", engine="llamacpp")
    monkeypatch.setenv("LLMFLOW_CONFIG", str(write_config(tmp_path, pool(), pool("spare"), served)))


def test_it_prints_each_policy_and_draws_it(tmp_path, capsys):
    call_command("simulate", "--seconds=150", f"--svg={tmp_path / 'shares.svg'}")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "south" in line]
    ours, *controls = (float(row[2].rstrip("%")) for row in rows)
    assert ours == pytest.approx(25, abs=1)
    assert len(controls) == 2 and min(controls) > 40
    assert len(ElementTree.parse(tmp_path / "shares.svg").findall(".//{*}polygon")) == 4


@pytest.mark.parametrize(
    ("load", "options", "paused", "restarted"),
    [
        ("south=8", ["--streams"], True, False),
        ("south=8,unpausable", ["--streams"], False, False),
        ("south=8,unpausable", [], False, True),
    ],
)
def test_borrowers_are_paused_or_restarted_if_they_can_be(load, options, paused, restarted, capsys):
    call_command("simulate", "--seconds=5", f"--load={load},answer=900", "--load=north=8,start=1", *options)
    south = next(line.split() for line in capsys.readouterr().out.splitlines() if "south" in line)
    assert (int(south[-3]) > 0, int(south[-2]) > 0) == (paused, restarted)


def test_it_shows_the_people_that_loads_name_and_a_server_that_dies(capsys):
    loads = ["--load=north=2,person=ada,model=chat", "--load=north=2,person=ben,batch,unpausable"]
    call_command("simulate", "--seconds=3", "--streams", "--kill=http://gpu.example:8080@1", *loads)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[5:7]]
    assert [(row[0], row[-3], int(row[-1]) > 0) for row in rows] == [("ada", "2", False), ("ben", "0", True)]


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
        ("--load=north=4,team=none", 'no team "none"'),
        ("--load=north=4,model=none", 'no model "none"'),
        ("--load=north=4,answer=0", "from 1 to"),
        ("--kill=gpu", "is not like"),
        ("--drain=http://other.example@5", "which has: http://gpu.example:8080"),
        ("--seconds=0", "from 3 to"),
        ("--svg=.", "cannot write"),
    ],
)
def test_a_mistake_is_named(argument, message):
    with pytest.raises(CommandError, match=message):
        call_command("simulate", "--seconds=10", argument)


def test_a_pool_without_a_capacity_has_that_of_its_servers(tmp_path, joinable, capsys):
    write_config(tmp_path, 'pool "main" {}', joinable())
    with pytest.raises(CommandError, match="give each as --joined"):
        call_command("simulate")
    write_config(tmp_path, 'pool "main" {}', joinable("http://gpu.example"))
    with pytest.raises(CommandError, match="needs a max_active"):
        call_command("simulate")
    write_config(tmp_path, 'pool "main" {}', joinable())
    call_command("simulate", "--seconds=3", "--joined=chat=4", "--joined=chat=12", "--kill=joined-1@2")
    lines = capsys.readouterr().out.splitlines()
    reserved = [next(line.split()[3] for line in lines if org in line) for org in ("north", "south")]
    assert reserved == ["12", "4"]
