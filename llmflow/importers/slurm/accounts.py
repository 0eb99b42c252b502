"""Turns Slurm's tree, of any depth, into organisations and their teams."""

from collections.abc import Iterator
from decimal import ROUND_DOWN, Context, Decimal
from fractions import Fraction

from accounts.models.user_names import is_user_name
from accounts.roles import Role
from llmflow.core.spelling import fold
from llmflow.importers.report import Report
from llmflow.importers.slurm.dump import ROOT, Dump, Entry, account_name
from llmflow.importers.steps.work import Work
from llmflow.importers.wanted import Wanted, WantedOrg, WantedRole, WantedTeam
from llmflow.setup.first_config import quote

LEAST_WEIGHT = Decimal("0.0001")
# These say nothing of what anyone may do.
_DESCRIPTIVE = {"description", "organization", "comment", "defaultaccount", "coordinator", "partition"}


class SlurmAccounts:
    def __init__(self, dump: Dump, mail_domain: str, report: Report) -> None:
        self._dump, self._mail_domain, self._report = dump, mail_domain, report
        self.wanted = Wanted(
            "Slurm", installation=dump.cluster, joins_teams_with_keys=True, joins_people_by_any_name=True
        )
        self._shares: dict[str, Fraction] = {}
        # Each team's part of its organisation.
        self._parts: dict[str, Fraction] = {}
        orgs = list(_rivals_under(dump.root))
        total = sum(org.shares or 0 for org in orgs)
        for org in orgs:
            self.wanted.orgs[org.name] = WantedOrg(org.name)
            self._shares[org.name] = Fraction(org.shares or 0, total or 1)
            self._add_teams(org, org.name, Fraction(1))
        coordinated = set()
        for account in dump.accounts.values():
            self._note_settings(f"account {account.name}", account)
            for user in account.users:
                self._add_member(user, account)
                names = filter(str.strip, user.settings.get("coordinator", "").split(","))
                coordinated |= {(user.name, account_name(name)) for name in names}
        for user_name, name in sorted(coordinated):
            self._add_coordinator(user_name, name)

    def as_hcl(self, work: Work) -> str:
        """With the names that the import has given."""
        teams: dict[str, list[str]] = {id_: [] for id_ in work.orgs}
        for id_, team in work.teams.items():
            weight = max(_rounded_down(100 * self._parts[id_]), LEAST_WEIGHT)
            teams[self.wanted.teams[id_].org].append(f"  team {quote(team)} {{ weight = {weight:f} }}\n")
        return "\n".join(
            f"org {quote(org)} {{\n  share = {_rounded_down(self._shares[id_]):f}\n{''.join(teams[id_])}}}\n"
            for id_, org in work.orgs.items()
        )

    def _add_teams(self, account: Entry, org: str, part: Fraction) -> None:
        """An account's own users compete with the accounts below it, so they become a team beside those."""
        rivals = list(_rivals_under(account))
        own = {
            each.name: each
            for each in (account, *_passed_through(account))
            if each.users or not each.accounts
        }
        shares = {name: sum(user.shares or 0 for user in each.users) for name, each in own.items()}
        if not (rivals or any(shares.values())):
            shares = dict.fromkeys(own, 1)
        total = sum(shares.values()) + sum(rival.shares or 0 for rival in rivals) or 1
        for name in own:
            self.wanted.teams[name] = WantedTeam(name, org)
            self._parts[name] = part * Fraction(shares[name], total)
            if not self._parts[name]:
                self._report.note("Teams with no share of their own, which get the least weight", name)
        if len({user.shares for user in account.users} - {None}) > 1:
            self._report.note(
                "Accounts whose users' shares differ; in a team, people are equal", account.name
            )
        for rival in rivals:
            self._add_teams(rival, org, part * Fraction(rival.shares or 0, total))

    def _add_member(self, user: Entry, account: Entry) -> None:
        self._note_settings(f"user {user.name} in {account.name}", user)
        if account.name not in self.wanted.teams:
            self._report.note("Users in no organisation, who get no team", f"{user.name} in {account.name}")
        elif user.bars:
            self._report.note(
                "Users who may run no job, and are not members", f"{user.name} in {account.name}"
            )
        elif person := self._person(user.name):
            self.wanted.roles.append(WantedRole(person, Role.MEMBER.value, team=account.name))

    def _add_coordinator(self, user_name: str, name: str) -> None:
        if name == ROOT or name not in self._dump.accounts:
            self._report.note("Coordinators of what is not imported", f"{user_name} of {name}")
        elif person := self._person(user_name):
            self.wanted.roles += self._roles_over(person, self._dump.accounts[name])

    def _roles_over(self, person: str, account: Entry) -> Iterator[WantedRole]:
        if account.name in self.wanted.orgs:
            yield WantedRole(person, Role.ORG_ADMIN.value, org=account.name)
            return
        if account.name in self.wanted.teams:
            yield WantedRole(person, Role.TEAM_ADMIN.value, team=account.name)
        for below in account.accounts:
            yield from self._roles_over(person, below)

    def _person(self, user_name: str) -> str:
        """Their ID, or empty if they are left out."""
        name = f"{user_name}@{self._mail_domain}" if self._mail_domain and "@" not in user_name else user_name
        if not is_user_name(name) or self.wanted.people.setdefault(fold(name), name) != name:
            self._report.note("Users whose name is not allowed, or is another's but for its case", user_name)
            return ""
        return fold(name)

    def _note_settings(self, subject: str, entry: Entry) -> None:
        if names := sorted(entry.settings.keys() - _DESCRIPTIVE):
            self._report.note("Settings with no equivalent here", f"{subject}: {', '.join(names)}")


def _rivals_under(account: Entry) -> Iterator[Entry]:
    """The accounts that divide its share. Those below one with `Fairshare=parent` take that one's place."""
    for holder in (account, *_passed_through(account)):
        yield from (below for below in holder.accounts if below.shares is not None)


def _passed_through(account: Entry) -> Iterator[Entry]:
    for below in account.accounts:
        if below.shares is None:
            yield below
            yield from _passed_through(below)


def _rounded_down(fraction: Fraction) -> Decimal:
    """Down, so that shares never add up to more than 1."""
    return Context(prec=4, rounding=ROUND_DOWN).divide(fraction.numerator, fraction.denominator).normalize()
