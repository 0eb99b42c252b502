"""One HCL file, read into frozen and validated settings."""

from llmflow.config.active import activate, config_path, current
from llmflow.config.loader import load, loads
from llmflow.config.problems import ConfigError
from llmflow.config.schema import Config

__all__ = ["Config", "ConfigError", "activate", "config_path", "current", "load", "loads"]
