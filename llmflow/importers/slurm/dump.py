"""Parses a dump into its tree of accounts."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from llmflow.importers.sources import ImportFailed, check_decoded, read_text

ROOT = "root"
# How a dump writes `Fairshare=parent`.
_PARENT = "2147483647"
MAX_DEPTH = 100
# Setting one to 0 is how someone is locked out. The first two are defaults, which a line below may replace.
_DEFAULT_LIMITS = {"maxjobs", "maxsubmitjobs"}
_LIMITS = {*_DEFAULT_LIMITS, "grpjobs", "grpsubmitjobs"}

_QUOTED = r"""'[^']*'|"[^"]*\""""
_LINE = re.compile(rf"""(?P<kind>[a-z]+)\s*-\s*(?P<name>{_QUOTED}|[^:'"#]+)\s*(?P<rest>.*)""", re.IGNORECASE)
# A value without quotes may hold colons, as in `GrpTRES=gres/gpu:a100=8`, but never one before a setting.
_SETTING = re.compile(
    rf"""\s*:\s*(?P<name>[A-Za-z]+)\s*[+-]?=\s*(?P<value>{_QUOTED}|(?:gres/[^:,='"#]+:|[^:'"#])*)"""
)


@dataclass
class Entry:
    """An account, or a user in one. The names of its settings are in lower case."""

    name: str
    # None draws on the parent's.
    shares: int | None = 1
    settings: dict[str, str] = field(default_factory=dict)
    accounts: list["Entry"] = field(default_factory=list)
    users: list["Entry"] = field(default_factory=list)
    depth: int = 0
    # The limits on jobs that are 0 for it, by its own settings or from above.
    bars: frozenset[str] = frozenset()


@dataclass
class Dump:
    cluster: str
    root: Entry
    accounts: dict[str, Entry]


def read_dump(path: Path) -> Dump:
    root = parent = Entry(ROOT)
    dump = Dump("", root, {ROOT: root})
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            kind, entry = _parse(line.strip(), f"line {number} of {path}")
            parent = _add(dump, parent, kind, entry)
        except ValueError as error:
            raise ImportFailed(f"line {number} of {path} {error}") from None
    if not root.accounts:
        raise ImportFailed(f"{path} has no accounts; write it with `sacctmgr dump CLUSTER file=FILE`")
    return dump


def account_name(written: str) -> str:
    return unicodedata.normalize("NFC", written.strip().lower())


def _parse(line: str, where: str) -> tuple[str, Entry]:
    if not (parts := _LINE.fullmatch(line)):
        raise ValueError("is not like those of `sacctmgr dump`, which are Kind - 'name':Setting=value")
    entry, rest = Entry(check_decoded(_unquoted(parts["name"]), where)), parts["rest"]
    at = 0
    while setting := _SETTING.match(rest, at):
        entry.settings[setting["name"].lower()], at = _unquoted(setting["value"]), setting.end()
    if not entry.name or rest[at:].strip()[:1] not in ("", "#"):
        raise ValueError("is damaged or cut short")
    shares = entry.settings.pop("fairshare", "1").lower()
    if not re.fullmatch(r"[0-9]{1,10}|parent", shares):
        raise ValueError("has a Fairshare that is neither a whole number nor `parent`")
    entry.shares = None if shares in ("parent", _PARENT) else int(shares)
    return parts["kind"].lower(), entry


def _add(dump: Dump, parent: Entry, kind: str, entry: Entry) -> Entry:
    """Returns the parent of the lines that follow."""
    name = account_name(entry.name)
    if kind in ("parent", "account", "user") and not dump.cluster:
        raise ValueError("comes before any Cluster line, so the dump's start is missing")
    inherited = parent.bars - (_DEFAULT_LIMITS & entry.settings.keys())
    entry.bars = inherited | {limit for limit in _LIMITS if entry.settings.get(limit) == "0"}
    match kind:
        case "cluster" if dump.cluster:
            raise ValueError("begins a second cluster; import one dump at a time")
        case "cluster":
            dump.cluster, dump.root.bars = name, entry.bars
        case "parent" if name not in dump.accounts:
            raise ValueError(f"names the parent {name!r}, which no earlier line has as an account")
        case "parent":
            return dump.accounts[name]
        case "account":
            entry.name = name
            _add_account(dump, parent, entry)
        case "user":
            parent.users += [entry] if entry.name != ROOT else []
        case _ if kind != "qos":
            raise ValueError("is of a kind that `sacctmgr dump` does not write")
    return parent


def _add_account(dump: Dump, parent: Entry, account: Entry) -> None:
    if account.name in dump.accounts:
        raise ValueError(f"has the account {account.name!r} a second time")
    if parent.depth >= MAX_DEPTH:
        raise ValueError(f"has an account more than {MAX_DEPTH} levels deep")
    account.depth, dump.accounts[account.name] = parent.depth + 1, account
    parent.accounts.append(account)


def _unquoted(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().strip("'\"").strip())
