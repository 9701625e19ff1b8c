"""Configuration: a YAML file, a preset, variables and flags become one `Settings`."""

from proxy.config.faults import ConfigError
from proxy.config.loader import load
from proxy.config.settings import Settings
from proxy.fields.network import Address

__all__ = ["Address", "ConfigError", "Settings", "load"]
