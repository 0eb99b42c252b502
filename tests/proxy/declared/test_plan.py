"""Which edits to the file move, rename or are refused."""

import pytest

from accounts.models import AuditEntry, Organisation, RoleBinding, Team, User
from accounts.models.names import Declaration
from accounts.services import restrictions, tree
from budgets.ledger.store import store
from budgets.models import Budget
from budgets.reports.scope_spend import budgets_with_spend
from budgets.services import set_budget
from llmflow.core.config import ConfigError
from tests.proxy.declared.conftest import (
    NOWHERE,
    RENAMED_MODEL,
    RENAMED_ORG,
    RENAMED_TEAM,
)
from tests.support.accounts import OPERATOR, make_key
from tests.support.configuration import model
from tests.support.usage import record

TO_SOUTH = 'team "chem" {}'


def org(name):
    return Organisation.objects.get(name=name)


def team(name):
    return Team.objects.get(name=name)


def budget(kind="team", name="nlp", **fields):
    return set_budget(OPERATOR, kind=kind, name=name, period="month", max_cost=5, **fields)


def role(**scope):
    RoleBinding.objects.create(user=User.objects.create(name="ada"), role="viewer", **scope)


@pytest.mark.parametrize("is_from_a_release", [False, True])
def test_a_team_made_through_the_api_moves_only_on_purpose(load, is_from_a_release):
    tree.create_team(OPERATOR, org("north"), "speech")
    if is_from_a_release:
        Declaration.objects.all().delete()
    for block in (
        'team "speech" {}',
        'team "speech" { moved_from = "south" }',
        'team "voice" { renamed_from = "speech" }',
    ):
        with pytest.raises(ConfigError, match=r'belongs to org "north".*add moved_from = "north"'):
            load(TO_SOUTH, f"{TO_SOUTH}\n{block}")
    assert team("speech").org.name == "north"
    load(TO_SOUTH, f'{TO_SOUTH}\nteam "speech" {{ moved_from = "north" }}')
    assert team("speech").org.name == "south"


@pytest.mark.parametrize("is_from_a_release", [False, True])
def test_a_declared_team_moves_by_its_name(load, is_from_a_release):
    if is_from_a_release:
        Declaration.objects.all().delete()
    load('team "nlp" {}', "", TO_SOUTH, f'{TO_SOUTH}\nteam "nlp" {{}}')
    assert team("nlp").org.name == "south"


def test_a_team_that_left_the_file_no_longer_moves_by_its_name(load):
    load('team "nlp" {}', "")
    with pytest.raises(ConfigError, match="moved_from"):
        load('team "nlp" {}', "", TO_SOUTH, f'{TO_SOUTH}\nteam "nlp" {{}}')


@pytest.mark.parametrize(
    ("kind", "old", "lost", "give"),
    [
        ("org", "north", "budgets", lambda: budget("org", "north")),
        ("org", "north", "allowlist", lambda: restrictions.set_allowlist(OPERATOR, org("north"), ["::1"])),
        ("org", "north", "roles", lambda: role(org=org("north"))),
        ("org", "north", "usage", lambda: store([record()])),
        ("team", "nlp", "keys", make_key),
        ("team", "nlp", "budgets", budget),
        ("team", "nlp", "roles", lambda: role(team=team("nlp"))),
        ("team", "nlp", "list of models", lambda: restrictions.set_models(OPERATOR, team("nlp"), ["chat"])),
        ("model", "chat", "budgets", lambda: budget(model="chat")),
        (
            "model",
            "chat",
            "place in teams'",
            lambda: restrictions.set_models(OPERATOR, team("nlp"), ["chat"]),
        ),
        ("pool", "main", "usage", lambda: store([record(usage=5)])),
    ],
)
def test_what_may_be_a_rename_is_refused_until_its_meaning_is_stated(load, kind, old, lost, give):
    give()
    entries, statement = AuditEntry.objects.count(), f'removed {{ {kind}s = ["{old}"] }}'
    with pytest.raises(ConfigError) as refusal:
        load(f'"{old}"', '"other"')
    as_rename = f'"{old}" to the aliases' if kind == "model" else f'renamed_from = "{old}"'
    assert all(words in str(refusal.value) for words in (f"its {lost}", as_rename, statement))
    assert AuditEntry.objects.count() == entries
    load(f'"{old}"', '"other"', extra=statement)
    load(f'"{old}"', '"other"')


def test_a_name_under_which_nothing_would_be_lost_changes_freely(load):
    load('"north"', '"east"', '"vision"', '"sight"', '"chat"', '"talk"', '"main"', '"gpus"')
    assert team("nlp").org.name == "east"


def test_a_new_pool_may_be_a_rename_only_if_it_has_the_old_ones_models_or_servers(load):
    store([record(usage=5)])
    with pytest.raises(ConfigError, match='renamed_from = "main"'):
        load('"main"', '"gpus"', '"chat"', '"talk"')
    load('"main"', '"gpus"', '"chat"', '"talk"', NOWHERE, "http://other.example")


def test_a_team_may_leave_the_file_if_none_could_be_its_new_name(load):
    key, _ = make_key()
    load('team "nlp" {}', "")
    assert team("nlp").keys.get() == key


def test_a_team_that_only_a_block_of_the_file_refers_to_is_not_renamed_unnoticed(load):
    scim = 'scim {\ntoken_file = "master.key"\ngroup "Lab" { team = "nlp" }\n}'
    with pytest.raises(ConfigError, match="its mapped groups"):
        load('"nlp"', '"language"', extra=scim)


def test_moving_all_teams_to_another_organisation_may_be_a_rename_too(load):
    budget("org", "north")
    load('org "south" {', 'org "east" { share = 0 }\norg "south" {')
    with pytest.raises(ConfigError, match='renamed_from = "north"'):
        load('"north"', '"east"')


def test_a_rename_that_was_not_stated_can_be_stated_later(load):
    budget("org", "north")
    load('"north"', '"North U"', extra='removed { orgs = ["north"] }')
    load(*RENAMED_ORG)
    assert (team("nlp").org.budgets.get().scope, Organisation.objects.count()) == ("org:North U", 2)


def test_two_teams_in_use_are_never_merged(load):
    tree.create_team(OPERATOR, org("north"), "language")
    make_key("language")
    with pytest.raises(ConfigError, match='exists beside "nlp", with its own keys'):
        load(*RENAMED_TEAM)


def test_two_budgets_of_a_scope_are_never_merged(load):
    second = model(NOWHERE, name="large")
    load(extra=second)
    budget(model="chat"), budget(model="large")
    with pytest.raises(ConfigError, match="team:nlp has a budget on each"):
        load('model "chat" {', 'model "large" {\naliases = ["chat"]')


def test_an_upgrade_revives_a_renamed_models_budgets_unless_they_were_set_anew(load):
    revived, replaced = budget(model="chat"), budget(name="chem", model="chat")
    replaced.pk, replaced.model, replaced.max_cost = None, "chat-1", 1
    replaced.save()
    Declaration.objects.all().delete()
    load(*RENAMED_MODEL)
    assert set(Budget.objects.values_list("pk", "model")) == {(revived.pk, "chat-1"), (replaced.pk, "chat-1")}


@pytest.mark.parametrize("retired", ["budget", "list", "pool"])
def test_an_unchanged_file_starts_after_an_upgrade_whatever_was_retired_before(load, retired):
    if retired == "budget":
        budget(model="chat")
    elif retired == "list":
        restrictions.set_models(OPERATOR, team("nlp"), ["chat"])
    else:
        store([record(usage=5)])
    Declaration.objects.all().delete()
    for _ in range(2):
        load('"main"', '"gpus"', '"chat"', '"never-used"')
    assert list(Declaration.objects.get().values["model"]) == ["never-used"]


def test_a_rename_takes_over_no_other_organisations_teams_or_usage(load):
    tree.create_team(OPERATOR, tree.create_org(OPERATOR, "North U"), "speech")
    store([record(org="North U", team="speech")])
    with pytest.raises(ConfigError, match='exists beside "north", with its own teams and usage'):
        load(*RENAMED_ORG)
    assert team("speech").org != team("nlp").org


def test_a_team_made_through_the_api_is_not_left_behind_by_an_unstated_rename(load):
    tree.create_team(OPERATOR, org("north"), "speech")
    with pytest.raises(ConfigError, match="its teams would not pass"):
        load('"north"', '"North U"')


def test_a_name_that_the_file_renames_from_is_taken_in_a_new_database_too(load, master):
    edits = ('team "nlp" {}', 'team "nlp" { renamed_from = "speech" }')
    load(*edits)
    assert master.post("/admin/teams", {"org": "south", "name": "speech"}, format="json").status_code == 409
    load(*edits)


def test_a_former_name_passes_to_nobody_else_and_can_be_taken_back(load, master):
    budget()
    store([record(cost=7)])
    load(*RENAMED_TEAM)
    assert master.post("/admin/teams", {"org": "south", "name": "nlp"}, format="json").status_code == 409
    with pytest.raises(ConfigError, match='"nlp" is a former name of team "language"'):
        load('team "nlp" {}', 'team "language" {}', TO_SOUTH, f'{TO_SOUTH}\nteam "nlp" {{}}')
    store([record(team="language", cost=5)])
    load('team "nlp" {}', 'team "nlp" { renamed_from = "language" }')
    assert [(found.scope, found.spent) for found in budgets_with_spend(OPERATOR)] == [("team:nlp", 12)]


def test_a_models_former_name_is_free_again_unless_budgets_count_its_spend(load):
    kept = budget(model="chat")
    load(*RENAMED_MODEL)
    both = model(NOWHERE, name="chat-1")
    with pytest.raises(ConfigError, match="whose budgets count"):
        load(extra=both)
    Budget.objects.filter(pk=kept.pk).delete()
    load(extra=both)
    assert budget(model="chat").model == "chat"


@pytest.mark.parametrize(
    ("edits", "extra"),
    [
        (('team "nlp" {}', 'team "nlp" { renamed_from = "chem" }'), ""),
        ((*RENAMED_TEAM, 'team "chem" {}', 'team "chem" { renamed_from = "nlp" }'), ""),
        ((), 'removed { models = ["chat"] }'),
        (RENAMED_ORG, 'removed { orgs = ["north"] }'),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(load, edits, extra):
    with pytest.raises(ConfigError, match="is still in this file"):
        load(*edits, extra=extra)
