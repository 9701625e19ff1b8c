"""Configuration: a YAML file, a preset, variables and flags become one `Settings`.

`loader` takes these steps in order:

1. The file is parsed into a `Document`: plain data that remembers its line numbers, with variables
   filled in and flags put over it.
2. `files` validates its top level against the pydantic models, and words pydantic's errors for
   people. The service's own fields are declared in `settings` and `admin`.
3. `layers` validates each route in the same way, and combines it with the defaults and the preset
   into a `Rule`. A rule's fields are declared in proxy/rules/rule.py.
4. `conflicts` checks the fields, and the routes, against each other.

An invalid field does not stop the later steps, so one `ConfigError` lists everything that is wrong,
each with its file and line. No message quotes a value that could be a secret.

To add a field, declare it once in its model and run scripts/generate-reference.
"""

from proxy.config.errors import ConfigError
from proxy.config.loader import load
from proxy.config.settings import Settings
from proxy.fields.network import Address

__all__ = ["Address", "ConfigError", "Settings", "load"]
