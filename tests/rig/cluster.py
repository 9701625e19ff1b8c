"""A scratch Postgres on loopback TCP, to be crashed, restarted and failed over.

    async with Cluster(synchronous_commit="off") as primary:
        standby = await primary.standby(synchronous=True)  # ends with its primary
        await primary.crash()
        await standby.promote()

With `password`, connections must give it; `url` then holds it. With `steppable_clock`,
`step_clock(3600)` moves the time that it and its standbys see, and not the machine's.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path
from urllib.parse import quote

import asyncpg
import psutil

from proxy.app.embedded import find_binaries, unprivileged_account
from tests.rig.databases import sql
from tests.rig.support import PATIENCE, eventually, free_port, open_folder


def as_unprivileged():
    """Popen's options for a program that will not run as root."""
    if os.geteuid() != 0:
        return {}
    account = unprivileged_account()
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "cwd": "/"}


def _signal_all(processes, how):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(how)


class Cluster:
    def __init__(
        self, *, password=None, copy_of=None, is_backup=False, steppable_clock=False, **settings
    ):
        self.settings = settings  # read at each start
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        user = f"postgres:{quote(password, safe='')}" if password else "postgres"
        self.url = f"postgresql://{user}@{self.address}/postgres"
        self._is_backup = is_backup
        self._password, self._primary = password, copy_of
        self._binaries = find_binaries()
        self._server = None
        self._is_steppable = copy_of._is_steppable if copy_of else steppable_clock
        self._ahead_s = copy_of._ahead_s if copy_of else 0
        self._family = copy_of._family if copy_of else []
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as cleanup:
            self.folder = cleanup.enter_context(open_folder())
            os.chown(self.folder, as_unprivileged().get("user", -1), -1)
            self.data = self.folder / "data"
            cleanup.push_async_callback(self.crash)
            self._family.append(self)
            cleanup.callback(self._family.remove, self)
            self._set_clock(self._ahead_s)
            await self._create()
            await self.start()
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    async def start(self):
        """Returns once it takes connections."""
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("a") as log:
            command = [self._binaries / "postgres", "-D", self.data, *options]
            self._server = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._environment(), **as_unprivileged()
            )
        await eventually(self._answers)

    def step_clock(self, seconds, *, alone=False):
        """At once, and for its primary and standbys too unless `alone`. It outlasts a restart."""
        assert self._is_steppable, "it needs Cluster(steppable_clock=True)"
        for each in [self] if alone else self._family:
            each._set_clock(each._ahead_s + seconds)

    @contextlib.contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers."""
        postmaster = psutil.Process(self._server.pid)
        postmaster.suspend()
        processes = [postmaster, *postmaster.children()]
        try:
            _signal_all(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_all(processes, signal.SIGCONT)

    async def stop(self):
        await self._end(signal.SIGINT)

    async def crash(self):
        """Ends it with no checkpoint, so that whatever it had not yet written is lost."""
        await self._end(signal.SIGQUIT)

    async def restart(self):
        await self.stop()
        await self.start()

    async def standby(self, *, synchronous=False, **settings):
        copy = Cluster(password=self._password, copy_of=self, **{**self.settings, **settings})
        await self._cleanup.enter_async_context(copy)
        if synchronous:
            await sql(self.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
            await sql(self.url, "SELECT pg_reload_conf()")
        streaming = "SELECT FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = $1"
        await eventually(lambda: sql(self.url, streaming, "sync" if synchronous else "async"))
        return copy

    async def backup(self):
        """A running server that was restored from a base backup made now. It ends with this one."""
        copy = Cluster(password=self._password, copy_of=self, is_backup=True, **self.settings)
        return await self._cleanup.enter_async_context(copy)

    async def promote(self):
        [[promoted]] = await sql(self.url, "SELECT pg_promote()")
        assert promoted, self.log

    def _set_clock(self, ahead_s):
        self._ahead_s, draft = ahead_s, self.folder / "clock.new"
        draft.write_text(f"{ahead_s:+f}\n")
        draft.chmod(0o644)
        draft.replace(self.folder / "clock")

    def _environment(self):
        if not self._is_steppable:
            return None
        library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
        assert library, "libfaketime is not installed; scripts/test installs it"
        return os.environ | {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self.folder / "clock"),
            "FAKETIME_NO_CACHE": "1",  # or each session would see a step at another moment
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }

    async def _create(self):
        if self._primary:
            options = ["--checkpoint=fast", "--dbname", self._primary.url]
            options += [] if self._is_backup else ["--write-recovery-conf"]
            await self._run("pg_basebackup", *options)
            return
        auth = ["--auth=trust"]
        if self._password:
            secret = self.folder / "password"
            secret.write_text(self._password)
            secret.chmod(0o644)
            auth = ["--auth=scram-sha-256", f"--pwfile={secret}"]
        await self._run("initdb", "--username=postgres", "--encoding=UTF8", "--locale=C", *auth)

    async def _run(self, program, *options):
        command = [self._binaries / program, "--pgdata", self.data, "--no-sync", *options]
        result = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, **as_unprivileged()
        )
        assert result.returncode == 0, result.stderr

    async def _answers(self):
        assert self._server.poll() is None, self.log
        with contextlib.suppress(OSError, asyncpg.CannotConnectNowError):
            return await sql(self.url, "SELECT 1")

    async def _end(self, how):
        if self._server:
            self._server.send_signal(how)
            await asyncio.to_thread(self._server.wait, PATIENCE)
