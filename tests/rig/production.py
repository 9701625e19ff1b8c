"""What these tests share: keys, a database role, and doctor's findings."""

import base64
import contextlib
import json
import os
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from proxy.config import load
from proxy.doctor import examine
from proxy.store import Store
from tests.rig import sql

ROOT = Path(__file__).parents[2]


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


async def migrate(url):
    with contextlib.closing(Store(url, timeout_s=30, lease_s=30)) as store:
        await store.schema.migrate()


@contextlib.asynccontextmanager
async def new_role(database_url):
    """The name of a role that has been granted nothing, and its URL for this database."""
    name = f"role_{uuid.uuid4().hex}"
    await sql(database_url, f"CREATE ROLE {name} LOGIN PASSWORD '{name}'")
    parts = urlsplit(database_url)
    try:
        host = parts.netloc.rpartition("@")[2]
        yield name, parts._replace(netloc=f"{name}:{name}@{host}").geturl()
    finally:
        await sql(database_url, f"DROP OWNED BY {name}")
        await sql(database_url, f"DROP ROLE {name}")


class Findings(list):
    def __getitem__(self, check):
        [finding] = self.of(check)
        return finding

    def of(self, check):
        return [finding for finding in self if finding.check == check]

    def at(self, level):
        return {finding.check for finding in self if finding.level == level}


def settings_from(folder, **fields):
    path = folder / "proxy.yaml"
    path.write_text(json.dumps(fields))
    return load(path, needs_upstream=False)


async def findings_for(settings, scan_s=30):
    """Doctor's checks, in this process: a command would cost a second each time."""
    return Findings([finding async for finding in examine(settings, scan_s)])
