"""Every block and attribute of the configuration file. Durations are held as seconds."""

from llmflow.core.config.schema.cluster import Cost, Health, Join, Model, Pool, Upstream
from llmflow.core.config.schema.dependencies import Store
from llmflow.core.config.schema.identity import Scim
from llmflow.core.config.schema.root import Config
from llmflow.core.config.schema.serving import Limits
