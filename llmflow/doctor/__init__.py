"""Tries all that a configuration depends on. It leaves nothing changed, and prints no secret."""

from collections.abc import Iterator

from llmflow.core.config import Config
from llmflow.doctor.dependencies import check_database, check_identity, check_mail, check_secrets, check_vault
from llmflow.doctor.engines import check_engines
from llmflow.doctor.findings import Finding
from llmflow.doctor.listening import check_listen
from llmflow.doctor.redis import check_redis
from llmflow.doctor.stored_files import check_stored_files


def examine(config: Config) -> Iterator[Finding]:
    for check in (
        check_secrets,
        check_vault,
        check_listen,
        check_database,
        check_redis,
        check_stored_files,
        check_mail,
        check_identity,
        check_engines,
    ):
        yield from check(config)
