"""The blocks for what the gateway depends on: the database, Redis, Vault, and where alerts are sent."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmflow.core.config import values
from llmflow.core.config.problems import Problem
from llmflow.core.config.secret_references import (
    FileReference,
    SecretReference,
    file_reference,
    secret,
    vault_prefix,
)
from llmflow.core.config.sections import Section, attribute, optional_block
from llmflow.core.config.values import Address


@dataclass(frozen=True, kw_only=True)
class Store(Section):
    kind: str = attribute(values.one_of("sqlite", "postgres", "memory"), "sqlite")
    dsn_file: SecretReference | None = attribute(secret, None)
    fail_closed: bool = attribute(values.boolean, True)
    queue_size: int = attribute(values.whole(1), 1_000_000)
    batch_size: int = attribute(values.whole(1, 10_000), 500)
    retention: float | None = attribute(values.duration, None)

    def check(self) -> Iterator[Problem]:
        if self.kind == "postgres" and "dsn_file" not in self.source.attributes:
            yield self.source.problem("kind", 'a postgres store needs "dsn_file"')
        if self.dsn_file and "kind" not in self.source.attributes:
            yield self.source.problem("dsn_file", 'dsn_file is only read with kind = "postgres"')


@dataclass(frozen=True, kw_only=True)
class Sentinel(Section):
    master: str = attribute(values.text)
    addresses: tuple[Address, ...] = attribute(values.list_of(values.address))
    password_file: SecretReference | None = attribute(secret, None)

    def check(self) -> Iterator[Problem]:
        if "addresses" in self.source.attributes and self.addresses == ():
            yield self.source.problem("addresses", "name at least one Sentinel")


@dataclass(frozen=True, kw_only=True)
class Redis(Section):
    url_file: SecretReference = attribute(secret)
    sentinel: Sentinel | None = optional_block(Sentinel)


@dataclass(frozen=True, kw_only=True)
class Vault(Section):
    address: str = attribute(values.secure_url)
    token_file: FileReference = attribute(file_reference)
    ca_file: Path | None = attribute(values.path, None)
    namespace: str | None = attribute(values.text, None)
    cache_ttl: float = attribute(values.duration, "5m")


@dataclass(frozen=True, kw_only=True)
class KeyRotation(Section):
    vault_prefix: str = attribute(vault_prefix)
    check_interval: float = attribute(values.duration, "1h")


def _recipients(value: object) -> tuple[str, ...]:
    return values.list_of(values.email_address)([value] if isinstance(value, str) else value)


@dataclass(frozen=True, kw_only=True)
class Smtp(Section):
    server: Address = attribute(values.address)
    sender: str = attribute(values.email_address, name="from")
    to: tuple[str, ...] = attribute(_recipients, [])
    username: str | None = attribute(values.text, None)
    password_file: SecretReference | None = attribute(secret, None)
    tls: str = attribute(values.one_of("auto", "starttls", "implicit"), "auto")
    ca_file: Path | None = attribute(values.path, None)

    def check(self) -> Iterator[Problem]:
        if ("username" in self.source.attributes) != ("password_file" in self.source.attributes):
            yield self.source.problem("username", "username and password_file go together")


@dataclass(frozen=True, kw_only=True)
class Alerts(Section):
    webhook_url: str | None = attribute(values.url, None)
    webhook_format: str | None = attribute(
        values.one_of("json", "slack", "mattermost", "teams", "text", "discord"), None
    )
    webhook_token_file: SecretReference | None = attribute(secret, None)
    smtp: Smtp | None = optional_block(Smtp)
