"""Readers that turn an evaluated attribute into a setting, or raise ValueError saying what was expected."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from email import headerregistry
from email._header_value_parser import get_mailbox
from email.errors import HeaderParseError
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar
from urllib.parse import SplitResult, urlsplit

from llmflow.core.config.problems import suggestion
from llmflow.core.times import FORMS, parse_time

T = TypeVar("T")
Network: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

# Names stand in URL paths, reports and "team/project" scopes, so they hold no separator.
NAME_PATTERN = re.compile(r"\w(?:[\w .@+-]{0,62}[\w.@+-])?")
NAME_RULE = "up to 64 letters, digits, inner spaces and _ . - @ +, starting with a letter or digit"
MAX_DURATION = 10 * 366 * 86400

_SECONDS_PER = {
    "ns": 1e-9,
    "us": 1e-6,
    "\u00b5s": 1e-6,
    "\u03bcs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_DURATION_TERM = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS_PER)})")
_DURATION = re.compile(rf"\+?(?:(?:{_DURATION_TERM.pattern})+|0)")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def text(value: object) -> str:
    # A heredoc ends in a line break that nobody means as part of the value.
    if not isinstance(value, str) or not (line := value.removesuffix("\n")) or not line.isprintable():
        raise ValueError("must be one line of text, in double quotes")
    return line


def matching(pattern: str | re.Pattern[str], expected: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise ValueError(f"must be {expected}")
        return text(value)

    return read


def name(value: object) -> str:
    if problem := name_problem(text(value)):
        raise ValueError(f"must be {problem}")
    return text(value)


def name_problem(given: str) -> str:
    """What an organisation's, a team's or a tag's name should be instead, or empty if it is right."""
    # Many scripts write vowels as marks on the letter before, which `\w` does not match.
    unmarked = given[:1] + "".join("_" if unicodedata.category(c)[0] == "M" else c for c in given[1:65])
    if not NAME_PATTERN.fullmatch(unmarked):
        return NAME_RULE
    # These names are compared exactly, so a second encoding of an accent would be a twin.
    if unmarked != given and len(composed := unicodedata.normalize("NFC", given)) < len(given):
        return f'"{composed}", in which each accent is joined to its letter (Unicode NFC)'
    return ""


model_name = matching(r".{1,200}", "at most 200 characters")
header_name = matching(r"[A-Za-z0-9-]{1,64}", "a header name of letters, digits and hyphens")
host_name = matching(r"[A-Za-z0-9.:-]{1,253}", 'a host name without scheme or path, like "media.example"')
url_path = matching(r"/[!-~]*", 'a path that starts with "/"')


def mailbox_of(written: str) -> headerregistry.Address:
    """One address, with or without a name before it. Its domain is given in ASCII, as any relay takes it."""
    try:
        mailbox, rest = get_mailbox(written)
        domain = mailbox.domain.encode("idna").decode()
    except (HeaderParseError, ValueError, IndexError, AttributeError):
        raise ValueError('must be an e-mail address, like "ops@lab.example"') from None
    if rest:
        raise ValueError('must be one e-mail address, like "ops@lab.example" or "Ops <ops@lab.example>"')
    return headerregistry.Address(mailbox.display_name or "", mailbox.local_part, domain)


def email_address(value: object) -> str:
    if not mailbox_of(text(value)).username.isascii():
        raise ValueError("must be ASCII before the @, or many relays would send no alert at all")
    return text(value)


def boolean(value: object) -> bool:
    if isinstance(value, bool) or value in ("true", "false"):
        return value in (True, "true")
    raise ValueError("must be true or false")


def exact(low: int, high: int) -> Callable[[object], Decimal]:
    """A number kept as a decimal, for shares and prices that a float would round."""

    def read(value: object) -> Decimal:
        # HCL converts "8" to 8 where a number is wanted.
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]{1,30})?", value):
            value = Decimal(value)
        if not isinstance(value, Decimal) or not low <= value <= high:
            raise ValueError(f"must be a number from {low} to {high}")
        return value

    return read


def number(low: int, high: int) -> Callable[[object], float]:
    return lambda value: float(exact(low, high)(value))


def positive(high: int) -> Callable[[object], float]:
    def read(value: object) -> float:
        if not (result := number(0, high)(value)):
            raise ValueError("must be above 0")
        return result

    return read


def whole(low: int, high: int = 2**40) -> Callable[[object], int]:
    def read(value: object) -> int:
        if (result := exact(low, high)(value)) % 1:
            raise ValueError("must be a whole number")
        return int(result)

    return read


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            listed = ", ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"must be one of {listed}{suggestion(str(value), choices)}")
        return value

    return read


def list_of(read_item: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def read(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError("must be a list, in square brackets")
        items = []
        for number, item in enumerate(value, start=1):
            try:
                items.append(read_item(item))
            except ValueError as error:
                raise ValueError(f"item {number} {error}") from None
        return tuple(items)

    return read


def parse_duration(value: object) -> float:
    """The seconds in a duration written as Go writes them; zero is allowed."""
    if not isinstance(value, str) or not _DURATION.fullmatch(value):
        raise ValueError('must be a duration such as "30s", "1h30m" or "168h" (the largest unit is h)')
    seconds = sum(float(amount) * _SECONDS_PER[unit] for amount, unit in _DURATION_TERM.findall(value))
    if seconds > MAX_DURATION:
        raise ValueError("must be at most ten years")
    return float(seconds)


def duration(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise ValueError("must be longer than zero")
    return seconds


def time(value: object) -> datetime:
    if not (isinstance(value, str) and (moment := parse_time(value))):
        raise ValueError(f"must be {FORMS}, in double quotes")
    return moment.astimezone(UTC)


def path(value: object) -> Path:
    # A folder named "~" would be made without complaint, and the data put where nobody looks.
    if text(value).startswith(("~", "$")):
        raise ValueError("must be written out, since ~ and variables are not expanded")
    return Path(text(value))


def network(value: object) -> Network:
    try:
        parsed = ipaddress.ip_network(text(value), strict=False)
    except ValueError:
        raise ValueError('must be an address or a CIDR prefix, like "192.0.2.0/24"') from None
    # A client's address is compared as IPv4, also when it arrives as ::ffff:192.0.2.1.
    if isinstance(parsed, ipaddress.IPv6Network) and (mapped := parsed.network_address.ipv4_mapped):
        return ipaddress.IPv4Network((mapped, parsed.prefixlen - 96))
    return parsed


def address(value: object) -> Address:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9.-]*):([0-9]{1,5})", text(value))
    if not match or int(match[2]) > 65535:
        raise ValueError('must be host:port, like "127.0.0.1:8080"')
    return Address(match[1].strip("[]") or "0.0.0.0", int(match[2]))


def _split_url(value: object) -> SplitResult:
    # The URL is never echoed: it may hold the very credentials that it is refused for.
    try:
        parts = urlsplit(text(value))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", text(value)):
        raise ValueError("must be an http:// or https:// URL")
    if "@" in parts.netloc:
        raise ValueError("must not hold credentials; name a secret file instead")
    return parts


def url(value: object) -> str:
    _split_url(value)
    return text(value)


def base_url(value: object) -> str:
    """A URL that paths are added to."""
    parts = _split_url(value)
    if "?" in text(value) or "#" in text(value):
        raise ValueError("must have no query or fragment")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def engine_url(value: object) -> str:
    """An engine's root, however much of the OpenAI path was pasted with it."""
    parts = urlsplit(base_url(value))
    root = re.sub(
        r"/v1(/(chat/completions|completions|embeddings|models|responses|messages))?$", "", parts.path
    )
    return parts._replace(path=root).geturl()


def secure_url(value: object) -> str:
    """An https URL, kept exactly as written. Plain http is for a server on this machine."""
    parts = _split_url(value)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise ValueError("must be an https:// URL (http:// is accepted for loopback only)")
    return text(value)


def origin(value: object) -> str:
    if value == "*":
        return "*"
    if urlsplit(root := base_url(value)).path:
        raise ValueError('must be "*" or an origin without a path, like "https://chat.example"')
    return root


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"
