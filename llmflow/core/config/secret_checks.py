"""Tries every secret that a configuration names, before anything depends on it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import fields

from llmflow.core.config.postgres_dsn import connection_parameters
from llmflow.core.config.problems import Problem
from llmflow.core.config.redis_url import connection_options
from llmflow.core.config.schema import Config, Join, Scim
from llmflow.core.config.secret_references import SecretReference
from llmflow.core.config.secrets import SecretError, read_secret, read_secret_bytes, read_token
from llmflow.core.config.sections import Section
from llmflow.core.outbound import trust_in

MIN_KEY_BYTES = 32

# Attributes whose secret is sent in an HTTP header.
_TOKENS = {"key_file", "master_key_file", "metrics_token_file", "token_file", "webhook_token_file"}
# Attributes whose secret is a cryptographic key.
_KEYS = {"cache_salt_key_file", "secret_key_file", "encryption_key_file", "previous_encryption_key_file"}
# Attribute -> what reads the address that it holds.
_ADDRESSES = {"dsn_file": connection_parameters, "url_file": connection_options}


def secret_problems(config: Config) -> Iterator[Problem]:
    for section in config.walk():
        if ca_file := getattr(section, "ca_file", None):
            try:
                trust_in(ca_file)
            except ValueError as error:
                yield section.source.problem("ca_file", str(error))
        for declared in fields(section):
            if isinstance(reference := getattr(section, declared.name), SecretReference):
                try:
                    _check(section, declared.name, reference, config)
                except SecretError as error:
                    yield section.source.problem(declared.name, f"{declared.name}: {error}")
    yield from _shared_tokens("scim", config.scim_blocks.values(), config)
    yield from _shared_tokens("join", (model.join for model in config.models.values() if model.join), config)
    yield from _reused_as_join_tokens(config)


def _shared_tokens(kind: str, blocks: Iterable[Scim | Join], config: Config) -> Iterator[Problem]:
    first: dict[str, Section] = {}
    for block in blocks:
        with contextlib.suppress(SecretError):
            token = block.token_file and read_token(block.token_file, config)
            if token and (other := first.setdefault(token, block)) is not block:
                message = f"the {kind} block on line {other.source.position.line} has the same token"
                yield block.source.problem(
                    "token_file", f"{message}; each needs its own, which says who calls"
                )


def _reused_as_join_tokens(config: Config) -> Iterator[Problem]:
    """Every job that starts a server can read the join token, so it must open nothing else."""
    for model in config.models.values():
        if (join := model.join) and join.token_file and config.master_key_file:
            with contextlib.suppress(SecretError):
                if read_token(join.token_file, config) == read_token(config.master_key_file, config):
                    yield join.source.problem("token_file", "this is the master key; joining needs its own")


def _check(section: Section, name: str, reference: SecretReference, config: Config) -> None:
    secret = _read(name, reference, config)
    if (name in _KEYS or isinstance(section, Scim | Join)) and len(secret) < MIN_KEY_BYTES:
        raise SecretError(f"{reference} must hold at least {MIN_KEY_BYTES} bytes")
    if name in _ADDRESSES:
        try:
            _ADDRESSES[name](secret.decode())
        except ValueError as error:
            raise SecretError(f"{reference} {error}") from None


def _read(name: str, reference: SecretReference, config: Config) -> bytes:
    if name == "cache_salt_key_file":
        return read_secret_bytes(reference, config)
    return (read_token if name in _TOKENS else read_secret)(reference, config).encode()
