"""The configuration that this process runs on."""

from pathlib import Path

import environ

from llmflow.core.config.loader import load
from llmflow.core.config.schema import Config

_active: Config | None = None


def config_path() -> Path:
    return Path(environ.Env().str("LLMFLOW_CONFIG", default="gateway.hcl"))


def current() -> Config:
    """The active configuration, loaded on first use. A reload replaces it, so do not keep it."""
    return _active or activate(load(config_path()))


def activate(config: Config) -> Config:
    global _active
    _active = config
    return config
