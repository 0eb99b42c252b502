"""Tries every secret that a configuration names, before anything depends on it."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields

from llmflow.core.config.postgres_dsn import connection_parameters
from llmflow.core.config.problems import Problem
from llmflow.core.config.redis_url import connection_options
from llmflow.core.config.schema import Config, Scim
from llmflow.core.config.secret_references import SecretReference
from llmflow.core.config.secrets import SecretError, read_secret, read_secret_bytes, read_token
from llmflow.core.config.sections import Section
from llmflow.core.outbound import trust_in

MIN_KEY_BYTES = 32

# Attributes whose secret is sent in an HTTP header.
_TOKENS = {"key_file", "master_key_file", "metrics_token_file", "token_file", "webhook_token_file"}
# Attributes whose secret is a cryptographic key.
_KEYS = {"cache_salt_key_file", "secret_key_file"}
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
    yield from _shared_scim_tokens(config)


def _shared_scim_tokens(config: Config) -> Iterator[Problem]:
    first: dict[str, Scim] = {}
    for scim in config.scim_blocks.values():
        with contextlib.suppress(SecretError):
            if (other := first.setdefault(read_token(scim.token_file, config), scim)) is not scim:
                message = f"the scim block on line {other.source.position.line} has the same token"
                yield scim.source.problem(
                    "token_file", f"{message}; each needs its own, which says who calls"
                )


def _check(section: Section, name: str, reference: SecretReference, config: Config) -> None:
    secret = _read(name, reference, config)
    if (name in _KEYS or isinstance(section, Scim)) and len(secret) < MIN_KEY_BYTES:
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
