"""What the audit log says of an edit to the file, and to whom."""

import pytest

from accounts import audit
from accounts.actor import Actor
from accounts.models import AuditEntry
from llmflow.core.db.queries import run_query
from proxy.declared.apply import MasterKeyWatch
from tests.proxy.declared.conftest import ALL_RENAMED, NOWHERE
from tests.support.accounts import OPERATOR, make_cast
from tests.support.configuration import MASTER_KEY, model

NORTH, SOUTH = "org_admin", "other_org_admin"
MOVE = ('team "nlp" {}', "", 'team "chem" {}', 'team "chem" {}\nteam "nlp" {}')


def readers_of(entry, cast):
    people = (NORTH, SOUTH, "team_admin", "other_team_admin", "member")
    visible = {name: AuditEntry.objects.visible_to(Actor.for_user(getattr(cast, name))) for name in people}
    return {name for name in people if entry in visible[name]}


@pytest.mark.parametrize(
    ("edits", "action", "before", "after", "readers"),
    [
        (("0.75", "0.5"), "org.share_changed", {"share": "0.75"}, {"share": "0.5"}, {NORTH}),
        (
            ('"nlp" {}', '"nlp" { weight = 20 }'),
            "team.weight_changed",
            {"weight": "1"},
            {"weight": "20"},
            {NORTH, "team_admin"},
        ),
        (
            ("cost {", "cost {\nbatch_factor = 0.5"),
            "model.price_changed",
            {"batch_factor": None},
            {"batch_factor": "0.5"},
            {NORTH, SOUTH},
        ),
        (
            ("output_per_mtok = 10", "output_per_mtok = 20"),
            "model.price_changed",
            {"output_per_mtok": "10"},
            {"output_per_mtok": "20"},
            {NORTH, SOUTH},
        ),
        (
            ("smollm2", "other"),
            "model.changed",
            {"upstream_model": "smollm2"},
            {"upstream_model": "other"},
            {NORTH, SOUTH},
        ),
        (("capacity = 4", "capacity = 8"), "pool.changed", {"capacity": 4}, {"capacity": 8}, {NORTH, SOUTH}),
        (
            (NOWHERE, "http://other.example"),
            "model.upstreams_changed",
            {"upstreams": [NOWHERE]},
            {"upstreams": ["http://other.example"]},
            set(),
        ),
        (MOVE, "team.moved", {"org": "north"}, {"org": "south"}, {NORTH, SOUTH, "team_admin"}),
    ],
)
def test_a_change_is_audited_once_for_those_whom_it_concerns(load, edits, action, before, after, readers):
    cast, known = make_cast(), AuditEntry.objects.count()
    load(*edits)
    load(*edits)
    entry = AuditEntry.objects.get(number__gt=known)
    assert (entry.actor, entry.action, entry.before, entry.after) == ("configuration", action, before, after)
    assert readers_of(entry, cast) == readers


def test_a_model_is_audited_with_its_prices_when_it_comes_and_goes(load):
    cast = make_cast()
    load(extra=model(NOWHERE, name="large"))
    load()
    seen = AuditEntry.objects.visible_to(Actor.for_user(cast.other_org_admin)).filter(target="large")
    added, removed = seen.order_by("number")
    assert (added.action, removed.action) == ("model.added", "model.removed")
    assert added.after == removed.before
    assert (added.after["output_per_mtok"], NOWHERE in str(added.after)) == ("10", False)


def test_a_rename_or_another_spelling_is_no_change_of_value(load):
    known = AuditEntry.objects.count()
    load(*ALL_RENAMED, "0.75", "3 / 4", "= 10", "= 10.0")
    entries = AuditEntry.objects.filter(number__gt=known).exclude(action__endswith=".renamed")
    assert [entry.after for entry in entries] == [{"pool": "h100", "aliases": ["chat"]}]


def test_a_new_secret_key_is_no_change_of_master_key(load, settings, tmp_path):
    settings.SECRET_KEY = "another-secret-key-0123456789abcdefghijklmnopqrstuv"
    audit.begin_new_chain(OPERATOR)
    changes = AuditEntry.objects.filter(action="master_key.changed")
    load()
    assert not changes.exists()
    (tmp_path / "other.key").write_text("another-master-key-0123456789abcdefg")
    (tmp_path / "other.key").chmod(0o600)
    load("master.key", "other.key")
    assert changes.count() == 1


async def test_a_new_master_key_is_audited_once_with_or_without_a_reload(gateway, tmp_path):
    replicas, new_key = [MasterKeyWatch(), MasterKeyWatch()], "another-master-key-0123456789abcdefg"
    await replicas[0].check()
    (tmp_path / "master.key").write_text(new_key)
    for replica in replicas:
        await replica.check()
    await gateway.gateway.reload(gateway.gateway.config)
    (tmp_path / "master.key").write_text(MASTER_KEY)
    await gateway.gateway.reload(gateway.gateway.config)
    there, back = await run_query(list, AuditEntry.objects.filter(target="master key").order_by("number"))
    assert there.before == back.after != there.after == back.before
    assert all(secret[-16:] not in str(vars(there)) for secret in (MASTER_KEY, new_key))
