"""Every column that holds text or refers to a person, and what erasure does with it.

A test fails while such a column is missing here. `tables.Table` says what each group means.
"""

from collections.abc import Callable

from django.db.models import Q

from accounts import models as accounts
from accounts.identity import models as identity
from accounts.models.names import Declaration, Rename
from accounts.scim import models as scim
from budgets import models as budgets
from llmflow.core.spelling import lower_case
from llmflow.leavers.tables import Table
from llmflow.leavers.traces import Traces
from proxy.auth.front_ends import pseudonym_of
from proxy.batches import models as batches
from proxy.batches.models.files import DESTROYED
from proxy.models import Drain, JoinedServer, Notice, ShareHour


def _by(*columns: str) -> Callable[[Traces], Q]:
    """The rows in which any of these columns refers to the person."""
    return lambda traces: Q(*[(column, traces.user.pk) for column in columns], _connector=Q.OR)


def _of_strangers() -> Q:
    """Audit entries that hold the subject of whoever brought the person's name to a sign-in."""
    return Q(action="user.link_rejected") | Q(action="user.sign_in_refused", after__linked=False)


def _claims_like_theirs(traces: Traces) -> Q:
    """From a try at another provider, which was refused."""
    return Q(user=None) & (Q(name__in=traces.own_words) | _with_their_address("claims__email__0", traces))


def _with_their_address(path: str, traces: Traces) -> Q:
    return Q(
        Q(pk__in=[]), *[(f"{path}__iexact", address) for address in traces.own_addresses], _connector=Q.OR
    )


def _under_their_pseudonym(traces: Traces) -> Q:
    """What a front end stored for their address while it could not reach their account."""
    pseudonyms = [pseudonym_of(lower_case(address)) for address in traces.own_addresses]
    return Q(Q(pk__in=[]), *[("via__endswith", pseudonym) for pseudonym in pseudonyms], _connector=Q.OR)


_BILLED = "org team project pool tags currency grant"

_ACCOUNTS = [
    Table(accounts.User, _by("pk"), special="name", own="folded_name", plain="created_by", secret="password"),
    Table(accounts.Address, _by("user"), deleted=True, own="address", plain="user"),
    Table(accounts.RoleBinding, _by("user"), deleted=True, plain="user"),
    Table(accounts.ProviderGroups, _by("user"), deleted=True, own="claims", plain="user"),
    Table(accounts.Offboarding, _by("user"), deleted=True, plain="user"),
    Table(accounts.Erasure, _by("user"), plain="user"),
    Table(
        accounts.AdminToken,
        _by("user"),
        text="name",
        plain="id user created_by shared_with",
        secret="secret_hash",
    ),
    Table(
        accounts.Key,
        _by("owner"),
        own="allowlist bounds",
        text="name suspension_note",
        written_in="team__org__name",
        labels="tags",
        special="id",
        plain="owner secret_given_to previous_secret_given_to secret_shared_with "
        "previous_secret_shared_with granted_limits allowed_models",
        secret="secret_hash previous_secret_hash next_secret_hash signing_seed",
    ),
    Table(
        accounts.RotationSchedule,
        _by("key__owner"),
        deleted=True,
        text="failure",
        labels="target",
        secret="seed",
    ),
    Table(
        accounts.Invitation,
        lambda traces: traces.invitations() | Q(invited_by=traces.user),
        alike=lambda traces: Q(address__in=traces.own_addresses),
        deleted=True,
        own="address",
        plain="id invited_by",
        secret="secret_hash",
    ),
    Table(
        accounts.Mail,
        _by("user"),
        alike=lambda traces: Q(user=None, address__in=traces.own_addresses),
        deleted=True,
        own="id address",
        text="last_error",
        plain="user topic",
        # Mail to others that waits and names them is rewritten.
        secret="sealed",
    ),
    Table(
        accounts.AuditEntry,
        lambda traces: (traces.entries_about() & ~_of_strangers()) | Q(actor_id=traces.user.pk),
        special="actor request_id target before after",
        plain="surface action org team",
        secret="digest",
    ),
    Table(
        accounts.ImportedItem,
        _by("user"),
        then={"user": None},
        plain="source kind user state",
        secret="fingerprint",
    ),
    Table(accounts.AuditHead, plain="digest key_fingerprint"),
    Table(accounts.Organisation, labels="name", plain="allowlist bounds"),
    Table(accounts.Team, labels="name", plain="allowed_models member_limits allowlist bounds"),
    Table(accounts.Project, labels="name", plain="bounds"),
    Table(Rename, labels="former", plain="current"),
    Table(Declaration, plain="values"),
]

_SIGNING_IN = [
    Table(
        identity.Session,
        _by("user", "link_made_by"),
        deleted=True,
        own="claims",
        plain="user link_made_by",
        secret="secret_hash fingerprint sealed_id_token",
    ),
    Table(
        identity.LoginLink,
        _by("user", "made_by"),
        deleted=True,
        plain="user made_by",
        secret="secret_hash fingerprint",
    ),
    Table(identity.SpentState, secret="state_hash"),
    Table(
        identity.Identity, _by("user"), deleted=True, own="subject address deleted_as", plain="user issuer"
    ),
    Table(
        identity.LinkRequest,
        Traces.at_provider,
        alike=lambda traces: Q(user=traces.user) | _with_their_address("addresses__0", traces),
        deleted=True,
        own="id name subject addresses",
        plain="user issuer",
    ),
    Table(
        identity.ClaimsSeen,
        lambda traces: Q(user=traces.user) | traces.at_provider(),
        alike=_claims_like_theirs,
        deleted=True,
        own="id name subject",
        text="claims refusal",
        plain="user issuer roles",
    ),
    Table(identity.FormerName, alike=lambda traces: Q(name__in=traces.own_words), deleted=True, own="name"),
    Table(
        scim.Resource,
        _by("person"),
        deleted=True,
        own="scim_id folded_name adopted_as",
        special="document",
        plain="person",
    ),
    # They follow the documents.
    Table(scim.Term, special="text", plain="path"),
]

_MONEY = [
    Table(
        budgets.UsageRecord,
        _by("user_id"),
        special="key model error_message",
        plain=f"{_BILLED} id answer_id endpoint error_code upstream waited_for",
    ),
    Table(budgets.Rollup, _by("user_id"), special="key", plain=f"{_BILLED} model"),
    Table(budgets.TeamRollup, plain=f"{_BILLED} model"),
    Table(budgets.ScopeSpend, special="scope", plain="model grant reported_grant"),
    Table(budgets.Adjustment, alike=Traces.own_adjustments, then={"reason": ""}),
    Table(
        budgets.Adjustment,
        _by("user_id"),
        searched="reason created_by",
        written_in="org",
        special="key scope",
        plain=f"{_BILLED} model correction",
    ),
    Table(
        budgets.Budget, _by("user", "key__owner"), labels="label", special="scope", plain="user model bounds"
    ),
    # The row stays, or the alert would be raised again.
    Table(
        budgets.Alert,
        _by("budget__user", "budget__key__owner"),
        then={"due_at": None},
        own="content last_error",
    ),
    Table(budgets.MutedAlert, _by("user"), deleted=True, plain="user"),
    Table(
        budgets.BudgetRequest,
        _by("asked_by", "budget__user", "budget__key__owner"),
        deleted=True,
        text="reason answer",
        plain="id outcome asked_by decided_by",
    ),
    Table(budgets.StoredPosition, plain="source"),
    Table(budgets.PoolUsage, plain="pool org"),
    Table(ShareHour, plain="pool org"),
    Table(JoinedServer, labels="name", plain="model base_url"),
    Table(Notice, searched="text", plain="model"),
    Table(Drain, labels="joined_as", plain="base_url"),
]

_BATCHES = [
    Table(
        batches.Batch,
        _by("user"),
        deleted=True,
        # It may name a person's budget.
        text="why_waiting",
        plain="id user via tags endpoint model input_file_id output_file_id error_file_id problems "
        "waits_for lease_holder",
        secret="sealed_key sealed_with sealed_metadata",
    ),
    Table(batches.LineResult, secret="sealed"),
    # The row stays until a job has removed the file's parts, which nobody can read without its key.
    Table(
        batches.File,
        _by("user"),
        alike=_under_their_pseudonym,
        then={**DESTROYED, "user": None, "via": ""},
        plain="id user via",
        secret="sealed_key sealed_with sealed_name",
    ),
    Table(batches.StorageMark, plain="name"),
]

TABLES = [*_ACCOUNTS, *_SIGNING_IN, *_MONEY, *_BATCHES]
