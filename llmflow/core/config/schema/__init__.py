"""Every block and attribute of the configuration file. Durations are held as seconds."""

from llmflow.core.config.schema.cluster import Cost, Health, Model, Org, Pool, Team, Upstream
from llmflow.core.config.schema.dependencies import Alerts, KeyRotation, Redis, Smtp, Store, Vault
from llmflow.core.config.schema.identity import Jwt, Scim, Sso
from llmflow.core.config.schema.root import Config
from llmflow.core.config.schema.serving import Limits, Routes

__all__ = [
    "Alerts",
    "Config",
    "Cost",
    "Health",
    "Jwt",
    "KeyRotation",
    "Limits",
    "Model",
    "Org",
    "Pool",
    "Redis",
    "Routes",
    "Scim",
    "Smtp",
    "Sso",
    "Store",
    "Team",
    "Upstream",
    "Vault",
]
