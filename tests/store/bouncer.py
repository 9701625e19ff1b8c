"""A real PgBouncer in transaction mode, before a scratch cluster."""

import asyncio
import contextlib
import os
import shutil
import subprocess

from tests.rig import PATIENCE, eventually, free_port, open_folder
from tests.rig.cluster import as_unprivileged

_SETTINGS = """
[databases]
postgres = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 3
server_login_retry = 0
; Otherwise a lone client keeps getting the same server connection, which hides mistakes.
server_round_robin = 1
{more}
"""


@contextlib.asynccontextmanager
async def bouncer(cluster, more=""):
    """Its URL. `more` is further lines of its settings."""
    program = shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")
    assert program, "PgBouncer is not installed; scripts/test installs it"
    port = free_port()
    with open_folder() as folder, (folder / "log").open("w") as log:
        settings = _SETTINGS.format(server_port=cluster.port, port=port, folder=folder, more=more)
        for name, text in (("users", '"postgres" ""\n'), ("settings.ini", settings)):
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        command = [program, folder / "settings.ini"]
        process = subprocess.Popen(command, stdout=log, stderr=log, **as_unprivileged())

        def is_up():
            said = (folder / "log").read_text()
            assert process.poll() is None, said
            return "process up" in said

        try:
            await eventually(is_up)
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            process.kill()
            await asyncio.to_thread(process.wait, PATIENCE)
