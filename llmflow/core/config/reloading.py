"""Reads the configuration file again in a running gateway."""

import dataclasses

from llmflow.core.config.loader import load
from llmflow.core.config.problems import ConfigError
from llmflow.core.config.schema import Config
from llmflow.core.config.secret_checks import secret_problems

NEED_RESTART = (
    # Sockets, connections and Django's settings are made from these at start-up.
    *("listen", "workers", "data_dir", "secret_key_file", "log_format", "store", "redis"),
    # Caches and background jobs are set up from these at start-up.
    *("budget_refresh", "key_cache_ttl", "key_rotation"),
)


def reread(running: Config) -> tuple[Config, list[str]]:
    """The new configuration, and the changes in it that must wait for a restart. Raises `ConfigError`."""
    fresh = load(running.path, secret_problems)
    # This one setting of `store` acts at once, or records that the operator has just asked to keep would go.
    store = dataclasses.replace(running.store, retention=fresh.store.retention)
    running = dataclasses.replace(running, store=store)
    had, has = (each.jwt.zero_limits() if each.jwt else {} for each in (running, fresh))
    if added := has.keys() - had.keys():
        raise ConfigError(fresh.path, [has[name] for name in added])
    kept = {
        name: getattr(running, name)
        for name in NEED_RESTART
        if getattr(fresh, name) != getattr(running, name)
    }
    return dataclasses.replace(fresh, **kept), list(kept)
