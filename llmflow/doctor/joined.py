"""The servers that have joined, which only the database knows of."""

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from llmflow.core.config import Config
from llmflow.core.config.secrets import SecretError
from llmflow.core.db import settings as db_settings
from llmflow.core.db.connections import is_yet_to_be_created, using_database
from llmflow.core.db.migrations import existing_columns
from proxy.engines.catalogue import Catalogue
from proxy.engines.roster import stored_catalogue
from proxy.models import JoinedServer


def catalogue_with_joined(config: Config) -> Catalogue | None:
    """None if servers may have joined, and the database cannot say which."""
    if not any(model.join for model in config.models.values()):
        return Catalogue.of(config)
    if config.store.kind == "memory":
        return None
    try:
        if is_yet_to_be_created(settings := db_settings.database(config, config.data_dir)):
            return Catalogue.of(config)
        with using_database(settings):
            is_migrated = existing_columns(JoinedServer._meta.db_table)
            return stored_catalogue(config) if is_migrated else Catalogue.of(config)
    except (Error, ImproperlyConfigured, OSError, SecretError):
        return None
