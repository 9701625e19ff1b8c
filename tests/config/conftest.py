import os
from textwrap import dedent

import pytest

from proxy.config import ConfigError, load

UPSTREAM = {"upstream": "http://127.0.0.1:9000"}


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("IDEMPOTENCY_PROXY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    def write(content):
        file = tmp_path / "rules.yaml"
        file.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return file

    return write


@pytest.fixture
def loaded(write):
    """Loads a file's text. Unless `flags` is given, a flag names the upstream."""
    return lambda content, flags=UPSTREAM: load(write(content), flags)


@pytest.fixture
def refused(loaded, tmp_path):
    """The errors of a file's text, one a line, each starting with its line number."""

    def refused(content, flags=UPSTREAM):
        with pytest.raises(ConfigError) as caught:
            loaded(content, flags)
        assert caught.value.exit_status == 2
        lines = str(caught.value).replace(f"{tmp_path}/rules.yaml:", "").splitlines()
        return "\n".join(line.strip() for line in lines[1:])

    return refused
