"""The list of keys, one key's page, and the dialogs that create, edit, suspend and revoke keys."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, RotationSchedule, Team, User
from accounts.models.keys import LIMITS
from accounts.services import front_ends, keys, people, restrictions, suspension
from accounts.services.base import locked_transaction
from budgets.reports.scope_spend import spend_by_period
from llmflow.console.ui import role_rows, snippets
from llmflow.console.ui.dialogs import ask, bind, confirm, done, errors_on, show_secret
from llmflow.console.ui.forms import EditForm, Form, LimitField, ListField, UtcTimeField
from llmflow.console.ui.gauges import budget_panel
from llmflow.console.ui.links import PageLink, name_of, url, url_of, why_suspended
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.console.ui.tables import key_table
from llmflow.core import config
from proxy import runtime


class TeamChoice(Form):
    team = forms.ChoiceField()


class KeyForm(Form):
    name = forms.CharField(max_length=128, required=False, help_text="What it is for, such as a notebook.")
    expires_at = UtcTimeField("Expires", required=False)
    rpm = LimitField("Requests a minute")
    tpm = LimitField("Tokens a minute")
    max_inflight = LimitField("Requests at once")
    tags = ListField("Tags", help_text="With commas between them. A tag can have its own budget.")

    def adapt_to(self, actor: Actor, key: Key) -> None:
        is_admin = rights.may_administer_keys(actor, key.team)
        if not is_admin:
            del self.fields["tags"]
        for limit in LIMITS:
            self.fields[limit].help_text = (_advice_to_admin if is_admin else _advice)(actor, key, limit)


def _advice(actor: Actor, key: Key, limit: str) -> str:
    most = keys.most_for_owner(actor, key, limit)
    return f"At most {most:,}, which is also what empty gives." if most else "Empty is no limit."


def _advice_to_admin(actor: Actor, key: Key, limit: str) -> str:
    bound = keys.bound_on(actor, key, limit)
    cap = key.team.member_limits.get(limit) if key.owner_id else None
    if cap and not (bound and bound.value < cap):
        empty = f"Empty gives {'a key with an owner ' * (not key.created_at)}the members' limit of {cap:,}."
    else:
        empty = "Empty gives that." if bound else "Empty is no limit."
    return f"{bound.describe()} {empty}" if bound else empty


class EditKeyForm(KeyForm, EditForm):
    pass


class NewKeyForm(KeyForm):
    project = forms.ChoiceField(required=False)
    belongs_to = forms.ChoiceField(required=False)
    owner = forms.CharField(
        label="Someone else's name", max_length=128, required=False, help_text="Only if the key is for them."
    )
    models = forms.MultipleChoiceField(
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, the key may use every model that its team may.",
    )

    field_order = ["name", "project", "belongs_to", "owner"]
    advanced = ("expires_at", *LIMITS, "tags", "models")


class SuspendForm(Form):
    note = forms.CharField(
        max_length=200, required=False, help_text="Why. Whoever may see the key can read it."
    )


@page
def all_keys(request: PageRequest) -> HttpResponse:
    may_create = rights.teams_for_new_keys(request.actor).exists()
    actions = [PageLink("New key", url("new-key"), "primary")] * may_create
    header = PageHeader("Keys", "What programs call the models with", actions=actions)
    return show(request, "keys", header, **key_table(request, Q()))


@page
def team_keys(request: PageRequest, team: Team) -> HttpResponse:
    return show(request, "keys", header_of(request.actor, team), **key_table(request, Q(team=team)))


@page
def key_detail(request: PageRequest, key: Key) -> HttpResponse:
    actor, is_live = request.actor, not (key.revoked_at or key.has_expired)
    return show(
        request,
        "key",
        header_of(actor, key),
        key=key,
        is_live=is_live,
        membership_end=is_live and role_rows.membership_end(key),
        may_set_up_front_end=is_live and not key.owner_id and rights.may_set_up_front_end(actor, key),
        why_suspended="" if key.revoked_at else why_suspended(key),
        spend=spend_by_period(f"key:{key}", timezone.now().timestamp()),
        schedule=RotationSchedule.objects.filter(key=key).first(),
        can_schedule=bool(config.current().key_rotation),
        may_schedule=is_live and rights.may_schedule_rotation(actor, key),
        may_edit=not key.revoked_at and rights.may_edit_key(actor, key),
        barred_models=[name for name in key.allowed_models if not key.may_use(name)],
        may_configure=not key.revoked_at and rights.may_set_allowlist(actor, key),
        snippets=snippets.for_key(request, key) if is_live and not key.is_synthetic else None,
        **budget_panel(actor, key),
    )


@page
def new_key(request: PageRequest) -> HttpResponse:
    actor = request.actor
    teams = {team.name: team for team in rights.teams_for_new_keys(actor)}
    rights.require(bool(teams), "create keys")
    chosen = request.GET.get("team") or (next(iter(teams)) if len(teams) == 1 else None)
    if chosen is None:
        return _choose_team(request, teams)
    rights.require(chosen in teams, "create keys for this team")
    team = teams[chosen]
    projects = {project.name: project for project in team.projects.filter(disabled_at=None).order_by("name")}
    form = _new_key_form(request, team, list(projects))
    if form.is_valid():
        with errors_on(form):
            given = form.cleaned_data
            is_for_front_end = given.get("belongs_to") == "front-end"
            given |= {
                "project": projects.get(given.get("project", "")),
                "owner": _owner(actor, given.pop("belongs_to", ""), given.get("owner")),
            }
            models = given.pop("models")
            with locked_transaction():
                key, secret = keys.create_key(actor, team=team, **given)
                if models:
                    restrictions.set_models(actor, key, models)
                if is_for_front_end:
                    front_ends.mark(actor, key)
            examples = snippets.for_key(request, key, secret)
            return show_secret(request, "Your key is ready", key, secret, snippets=examples)
    return ask(request, form, "New key", team, "Create key", f"Its calls are charged to {team}.")


@page
def edit_key(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_edit_key(request.actor, key), "edit this key")
    current = {field: getattr(key, field) for field in keys.EDITABLE}
    form = bind(request, EditKeyForm, **current | {"tags": ", ".join(key.tags)})
    form.adapt_to(request.actor, key)
    if form.is_valid():
        with errors_on(form, denied="expires_at"):
            keys.edit_key(request.actor, key, **form.changes)
            return done(request, "The key is saved.", key)
    links = []
    if any(form.has_error(limit, "zero") for limit in LIMITS):
        links = [PageLink("Suspend this key instead", url_of(key, "suspend"))]
    return ask(request, form, "Edit the key", key, "Save", links=links)


@page
def suspend_key(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_suspend_key(request.actor, key), "suspend this key")
    form = bind(request, SuspendForm)
    if form.is_valid():
        with errors_on(form):
            suspension.suspend_key(request.actor, key, form.cleaned_data["note"])
            return done(request, "The key is suspended.", key)
    note = (
        "All its running and waiting requests end at once, and what they have produced is charged. "
        "Its batches finish the lines that are under way, and then wait. "
        "New calls are refused until it is resumed. It keeps its secret, limits and usage."
    )
    return ask(request, form, f"Suspend {name_of(key)}?", key, "Suspend key", note)


@page
def resume_key(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_resume_key(request.actor, key), "resume this key")
    form = bind(request, Form)
    if form.is_valid():
        with errors_on(form):
            suspension.resume_key(request.actor, key)
            still = "That suspension is lifted, but another remains."
            return done(request, still if why_suspended(key) else "The key is resumed.", key)
    return ask(request, form, f"Resume {name_of(key)}?", key, "Resume key", why_suspended(key))


@page
def revoke_key(request: PageRequest, key: Key) -> HttpResponse:
    rights.require(rights.may_revoke_key(request.actor, key), "revoke this key")
    if request.method == "POST":
        keys.revoke_key(request.actor, key)
        return done(request, "The key is revoked.", key)
    used = f"It was last used on {key.last_used_at:%Y-%m-%d at %H:%M} UTC." if key.last_used_at else ""
    if key.is_synthetic:
        effects = [
            f"Every call with an access token of {key.owner} is refused at once, in any team. {used}",
            "An admin at your level or above can restore it.",
        ]
    else:
        effects = [
            f"Every call with it is refused at once. {used}",
            "Any scheduled rotation stops. Usage and history are kept.",
            "This cannot be undone.",
        ]
    return confirm(request, f"Revoke {name_of(key)}?", key, "Revoke key", effects)


def _choose_team(request: PageRequest, teams: dict[str, Team]) -> HttpResponse:
    form = TeamChoice()
    form.choose_from("team", zip(teams, teams, strict=True))
    under = PageLink("Keys", url("keys"))
    return ask(request, form, "New key", under, "Continue", "Which team is it for?", method="get")


def _new_key_form(request: PageRequest, team: Team, projects: list[str]) -> NewKeyForm:
    actor = request.actor
    form = bind(request, NewKeyForm, project=request.GET.get("project"))
    form.adapt_to(actor, Key(team=team, owner=actor.user))
    form.choose_from("project", [("", "None"), *zip(projects, projects, strict=True)])
    models = team.allowed_models or runtime.gateway().catalogue.models
    form.choose_from("models", [(name, name) for name in models])
    if not projects:
        del form.fields["project"]
    owners = [("me", "Me: it stops when I leave the team")] if actor.user else []
    owners += [
        ("team", "The team: it keeps working when people leave"),
        ("front-end", "A front end such as Open WebUI: each of its users counts as themselves"),
        ("other", "Someone else"),
    ]
    form.choose_from("belongs_to", owners)
    if not rights.may_administer_keys(actor, team):
        del form.fields["belongs_to"], form.fields["owner"]
    return form


def _owner(actor: Actor, belongs_to: str, name: str | None) -> User | None:
    if not name:
        if belongs_to == "other":
            raise forms.ValidationError({"owner": "Say whose key it is."})
        return None if belongs_to in ("team", "front-end") else actor.user
    if belongs_to in ("me", "team", "front-end"):
        raise forms.ValidationError({"owner": "Choose Someone else above, or leave this empty."})
    if user := User.objects.visible_to(actor).named(name).first():
        people.check_is_meant("owner", user, name)
        return user
    raise forms.ValidationError({"owner": "There is no such person. Give them a role first."})
