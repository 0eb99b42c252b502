"""One HCL file, read into frozen and validated settings."""

from llmflow.core.config.active import activate, config_path, current
from llmflow.core.config.loader import load, loads
from llmflow.core.config.problems import ConfigError
from llmflow.core.config.schema import Config
