import contextlib
import sqlite3
from decimal import Decimal

import pytest
from django.core.management import CommandError

from accounts import audit
from accounts.actor import Actor
from accounts.models import AuditEntry, ImportedItem, Organisation, RoleBinding, Team, User
from accounts.services import people, roles, tree
from llmflow.core.data_dir import DATABASE
from llmflow.importers.slurm.dump import read_dump
from tests.llmflow.importers.commands import CAPTURES, run
from tests.support.databases import migrate

DUMP = (CAPTURES / "sacctmgr-dump.cfg").read_text()
BASE = 'cache_isolation = "none"\n'
OPERATOR = Actor.operator()


@pytest.fixture
def slurm(transactional_db, configure, tmp_path):
    configure(base=BASE)

    def import_slurm(text=DUMP, *options):
        (tmp_path / "dump").write_text(text)
        return run("import_slurm", tmp_path / "dump", *options)

    return import_slurm


def held():
    return {f"{binding.user} {binding.role} {binding.scope}" for binding in RoleBinding.objects.all()}


def test_a_plan_says_what_applying_does_and_changes_nothing(slurm):
    hcl, plan = slurm()
    assert not any(table.objects.exists() for table in (Organisation, User, AuditEntry, ImportedItem))
    assert "account uni-a: grptres" in plan
    applied = slurm(DUMP, "--apply")
    assert (hcl, plan.splitlines()[:-1]) == (applied[0], applied[1].splitlines()[:-1])


@pytest.mark.long
def test_a_plan_does_not_wait_for_sqlites_write_lock(install, tmp_path):
    folder = install("sqlite")
    migrate()
    with contextlib.closing(sqlite3.connect(folder / DATABASE)) as gateway:
        gateway.execute("PRAGMA journal_mode=WAL")
        gateway.execute("BEGIN IMMEDIATE")
        assert "New teams (6)" in run("import_slurm", CAPTURES / "sacctmgr-dump.cfg")[1]


def test_shares_and_weights_follow_the_tree_and_load_as_configuration(slurm, configure):
    loaded = configure(base=BASE + slurm()[0])
    shares = {name: org.share for name, org in loaded.orgs.items()}
    assert shares == {"guests": 0, "uni-a": Decimal("0.6"), "uni-b": Decimal("0.4")}
    # Under uni-a, 10 : 30 : 1, since science passes its place to its labs. Under uni-b, user4 has 1 to 5.
    weights = {"lab-bio": 24.39, "lab-nlp": 73.17, "teaching": 2.439, "uni-b": 16.66, "lab-vision": 83.33}
    assert {name: team.weight for name, team in loaded.teams.items()} == weights | {"guests": 100}


def test_a_faculty_with_its_own_share_divides_it_and_thirds_stay_under_one(slurm, configure):
    lines = ["Cluster - c", *(f"Account - {name}" for name in "abc"), "Parent - a", "Account - f:Fairshare=3"]
    lines += ["Account - x", "Parent - f", "Account - y:Fairshare=100", "Account - z:Fairshare=200"]
    loaded = configure(base=BASE + slurm("\n".join(lines))[0])
    assert {org.share for org in loaded.orgs.values()} == {Decimal("0.3333")}
    assert {name: team.weight for name, team in loaded.orgs["a"].teams.items()} == {"x": 25, "y": 25, "z": 50}


def test_members_and_coordinators_get_roles_once_and_are_audited(slurm):
    slurm(DUMP, "--apply")
    members = ["1 lab-nlp", "1 lab-vision", "2 lab-nlp", "3 lab-bio", "4 uni-b", "5 teaching", "6 guests"]
    leads = {"user1 team_admin lab-vision", "user3 team_admin lab-bio", "user3 team_admin lab-nlp"}
    assert held() == {f"user{each.replace(' ', ' member ')}" for each in members} | leads
    assert AuditEntry.objects.filter(action="user.role_granted", surface="command").count() == 10
    head = audit.verify().number
    assert slurm(DUMP, "--apply")[1].endswith("There is nothing to change.\n")
    assert audit.verify().number == head


def test_a_second_run_takes_what_slurm_took_and_gives_back_nothing_that_an_admin_took(slurm):
    team = tree.create_team(OPERATOR, tree.create_org(OPERATOR, "guests"), "guests")
    roles.grant_role(OPERATOR, people.create_user(OPERATOR, "user6"), "member", team)
    slurm(DUMP, "--apply")
    roles.remove_role(OPERATOR, User.objects.get(name="user2"), "member", Team.objects.get(name="lab-nlp"))
    tree.disable_team(OPERATOR, Team.objects.get(name="uni-b"))
    before = held()
    slurm(
        "\n".join(
            line
            for line in DUMP.splitlines()
            if not {"'user5'", "'user6'"} & set(line.replace(":", " ").split())
        ),
        "--apply",
    )
    assert held() == before - {"user5 member teaching"}
    assert Team.objects.get(name="uni-b").disabled


def test_someone_who_may_run_no_job_becomes_no_member(slurm):
    lines = [
        "Cluster - c:MaxJobs=0",
        "Account - a:MaxJobs=5",
        "Account - b",
        "Account - c:GrpJobs=0:MaxJobs=5",
    ]
    lines += ["Parent - a", "User - free", "User - locked:MaxSubmitJobs=0"]
    lines += ["Parent - b", "User - default", "User - excepted:MaxJobs=1"]
    lines += ["Parent - c", "User - frozen:GrpJobs=9"]
    slurm("\n".join(lines), "--apply")
    assert held() == {"free member a", "excepted member b"}


def test_a_team_name_that_another_organisation_has_gets_its_own(slurm, configure):
    configure(base=BASE + 'org "north" {\nshare = 0\nteam "teaching" {}\n}')
    hcl, report = slurm(DUMP, "--apply", "--mail-domain", "uni.example")
    assert 'team "teaching-uni-a"' in hcl and "teaching is teaching-uni-a" in report
    assert "user5@uni.example member teaching-uni-a" in held()


def test_a_name_that_is_unproven_here_stops_the_whole_import(slurm):
    people.create_user(OPERATOR, "user2", name_is_unproven=True)
    with pytest.raises(CommandError, match=r"^nothing was imported: Someone signed in under the name user2"):
        slurm(DUMP, "--apply")
    assert not Organisation.objects.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DUMP[: DUMP.index("lab-bio") + 3], "line 15 .* damaged or cut short"),
        (DUMP[: DUMP.index("biology") + 3], "line 15 .* damaged or cut short"),
        (DUMP[: DUMP.index("Fairshare=60") + 4], "line 7 .* damaged or cut short"),
        (DUMP.replace("Cluster", "#"), "start is missing"),
        (DUMP.replace("Parent - 'science'", "Parent - 'arts'"), "parent 'arts'"),
        (DUMP.replace("Fairshare=60", "Fairshare=6o"), "line 7 .* Fairshare"),
        (DUMP + "Account - 'science'", "a second time"),
        (DUMP + DUMP, "second cluster"),
        ("Account|User|Share", "is not like those of"),
        ("", "has no accounts"),
    ],
    ids=range(10),
)
def test_a_damaged_dump_gets_one_line(tmp_path, text, message):
    (tmp_path / "dump").write_text(text)
    with pytest.raises(CommandError, match=f"^nothing was imported: .*{message}.*$"):
        run("import_slurm", tmp_path / "dump", "--apply")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_dump_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "windows").write_text(DUMP, encoding=encoding, newline="\r\n")
    windows, clean = read_dump(tmp_path / "windows"), read_dump(CAPTURES / "sacctmgr-dump.cfg")
    # Nothing is made of a description, so its accents need not be UTF-8.
    for dump in (windows, clean):
        del dump.accounts["teaching"].settings["description"]
    assert windows == clean


def test_colons_and_hashes_inside_values_are_kept():
    accounts = read_dump(CAPTURES / "sacctmgr-dump.cfg").accounts
    assert accounts["uni-a"].settings["grptres"] == "gres/gpu:a100=8,gres/gpu=16"
    assert accounts["uni-b"].settings["description"] == "institute b: main site, #2"
