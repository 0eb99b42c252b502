"""Checks the secrets, Vault's token, the database, the mail relay and the identity provider."""

import os
from collections.abc import Iterator
from datetime import timedelta

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection

from accounts import audit
from accounts.identity import provider
from accounts.identity.verification import signing_keys
from accounts.models import Team
from llmflow.core import mail, secret_key
from llmflow.core.config import Config, vault
from llmflow.core.config.schema.identity import Jwt, Sso
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.secrets import SecretError, read_token
from llmflow.core.data_dir import OWN_NAMES, SECRET_KEY
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import is_yet_to_be_created, using_database
from llmflow.core.db.faults import cause_of, full_disk
from llmflow.core.db.fitness import missing_rights, wrong_settings
from llmflow.core.db.migrations import missing_migrations
from llmflow.core.secret_key import WrongKey
from llmflow.doctor.findings import Finding, Verdict
from proxy.declared.plan import Plan
from proxy.declared.stored import Stored


def check_secrets(config: Config) -> Iterator[Finding]:
    problems = list(secret_problems(config))
    for problem in problems:
        yield Finding(Verdict.FAILED, "secrets", f"{problem.describe(config.path)}; correct it or its path")
    if not problems:
        yield Finding(Verdict.OK, "secrets", "all can be read")


def check_vault(config: Config) -> Iterator[Finding]:
    if not config.vault:
        return
    try:
        lifetime = vault.look_up_token(config.vault, read_token(config.vault.token_file, config))
    except (vault.VaultError, SecretError) as error:
        yield Finding(Verdict.WARNING, "vault", f"the token cannot be renewed: {error}")
        return
    left = f"the token has {timedelta(seconds=lifetime.seconds_left)} left"
    if not lifetime.seconds_left:
        yield Finding(Verdict.OK, "vault", "the token never ends")
    elif lifetime.is_renewable and lifetime.is_periodic:
        yield Finding(Verdict.OK, "vault", f"{left}, and `serve` keeps renewing it")
    else:
        renewal = "`serve` renews it only up to its maximum" if lifetime.is_renewable else "cannot be renewed"
        fix = "unless an agent replaces it, make one with `vault token create -orphan -period=768h`"
        yield Finding(Verdict.WARNING, "vault", f"{left}, and {renewal}; {fix}")


def check_database(config: Config) -> Iterator[Finding]:
    if config.store.kind == "memory":
        yield Finding(Verdict.WARNING, "database", 'it is lost at each stop; set store.kind to "sqlite"')
        return
    folder = next(path for path in (config.data_dir, *config.data_dir.parents) if os.path.lexists(path))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):  # noqa: PTH112 - Path's may raise.
        yield Finding(Verdict.FAILED, "data_dir", f"cannot write in {folder}; name a folder of this user's")
        return
    # As a command that was run as root leaves them.
    for path in (config.data_dir / name for name in OWN_NAMES if name != SECRET_KEY):
        if os.access(path, os.F_OK) and not os.access(path, os.R_OK | os.W_OK):
            yield Finding(Verdict.FAILED, "data_dir", f"cannot write {path}; make this user its owner")
            return
    try:
        if cause := full_disk(folder):
            yield Finding(Verdict.FAILED, "data_dir", f"{cause}; make room there")
        yield from _try_database(config)
    except WrongKey as error:
        yield Finding(Verdict.FAILED, "secret key", str(error))
    except (SecretError, ImproperlyConfigured) as error:
        yield Finding(Verdict.FAILED, "database", str(error))
    except OSError as error:
        yield Finding(Verdict.FAILED, "data_dir", f"{error.strerror}; name another folder")
    except Error as error:
        fix = "start it, or correct store.dsn_file" if config.store.dsn_file else "restore it from a backup"
        yield Finding(
            Verdict.FAILED, "database", f"{cause_of(error, folder)}; {'make room' if cause else fix}"
        )


def _try_database(config: Config) -> Iterator[Finding]:
    settings = db_settings.database(config, config.data_dir)
    if is_yet_to_be_created(settings):
        yield Finding(Verdict.OK, "database", f"`serve` will create {settings['NAME']}")
        return
    with using_database(settings):
        # Without the right to read them, the migrations cannot be counted.
        problems = [*missing_rights(to_migrate=False), *wrong_settings()]
        if missing := not problems and missing_migrations():
            problems += missing_rights(to_migrate=True)
        if problems:
            yield from (Finding(Verdict.FAILED, "database", problem) for problem in problems)
            return
        state = f"`serve` will apply {len(missing)} migrations" if missing else "up to date"
        yield Finding(Verdict.OK, "database", f"{connection.display_name} answers; {state}")
        if Team._meta.db_table in connection.introspection.table_names():
            for conflict in Plan(config, Stored()).problems:
                yield Finding(Verdict.FAILED, "renames", conflict.describe(config.path))
        audit.check_key(secret_key.read(config, config.data_dir))
    yield Finding(Verdict.OK, "secret key", "the database accepts it")


def check_mail(config: Config) -> Iterator[Finding]:
    if not (smtp := config.alerts.smtp):
        return
    try:
        mail.try_relay(smtp, config)
    except mail.MailNotSent as error:
        yield Finding(Verdict.FAILED, "mail", f"{error}; check alerts.smtp")
    else:
        yield Finding(
            Verdict.OK, "mail", f"{smtp.server} takes the sender and the recipients; nothing was sent"
        )


def check_identity(config: Config) -> Iterator[Finding]:
    for org, blocks in config.providers.items():
        for kind, block in {"jwt": blocks.jwt, "sso": blocks.sso}.items():
            if block:
                yield _try_provider(f"{kind} of {org}" if org else kind, block)
    if config.sso_blocks:
        yield Finding(Verdict.UNCHECKED, "sso", "the client's secret and redirect URL; sign in to try them")


def _try_provider(subject: str, block: Jwt | Sso) -> Finding:
    issuer, keys_url = block.issuer, block.jwks_url
    try:
        # Signing in needs discovery, wherever the keys are.
        if isinstance(block, Sso) or not keys_url:
            discovered = provider.discover(issuer)
            keys_url = keys_url or discovered.jwks_uri
        keys = signing_keys(provider.call("GET", keys_url))
    except provider.ProviderError as error:
        return Finding(Verdict.FAILED, subject, f"{error}; check issuer and the network")
    if not keys:
        message = f"{keys_url} has no key that is fit for signatures; give the provider one"
        return Finding(Verdict.FAILED, subject, message)
    return Finding(Verdict.OK, subject, f"{issuer} answers, and publishes its keys")
