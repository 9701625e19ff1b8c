"""The Postgres that `serve` starts when it is given no database."""

import asyncio
import contextlib
import os
import shutil
import socket
import stat
import subprocess
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from proxy.app import embedded
from proxy.app.embedded.keeper import listening_server
from proxy.errors import SetupError
from tests.rig import Gate, Proxy, eventually, sql


def processes():
    """Each live process's id, parent and command line."""
    listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return [(int(pid), int(parent), args) for pid, parent, state, args in rows if "Z" not in state]


def working_in(folder):
    return [command for _, _, command in processes() if str(folder) in command]


def parent_of(child):
    return next(parent for pid, parent, _ in processes() if pid == child)


@pytest.fixture
def data(folder):
    return folder / "my data"


@pytest.fixture
async def proxy(backend, data):
    async with Proxy(backend.url, None, flags=["--data-dir", data]) as proxy:
        yield proxy
    await eventually(lambda: not working_in(data))


async def test_records_survive_a_restart_and_a_kill(proxy, backend, data):
    for how in (SIGTERM, SIGKILL):
        first = await proxy.pay(how.name)
        await proxy.restart(how)
        retry = await proxy.pay(how.name)
        assert (retry.replayed, retry.body) == (True, first.body)
    assert len(backend.ledger) == 2

    await proxy.stop(SIGKILL)
    await eventually(lambda: not working_in(data))


async def test_ctrl_c_leaves_the_database_up_until_the_proxy_has_drained(proxy, backend, data):
    gate = Gate()
    backend.script(gate)
    payment = asyncio.create_task(proxy.pay("key"))
    await gate.reached()
    os.killpg(proxy.process.pid, SIGINT)

    async def draining():
        return (await proxy.api("GET", "/readyz")).status == 503

    await eventually(draining)
    gate.open()
    assert (await payment).status == 201
    assert await proxy.ended() == 0
    assert not working_in(data)
    with embedded.attached(data) as url:
        assert await sql(url, "SELECT FROM idempotency_records WHERE state = 'completed'")


async def test_a_crashed_database_comes_back(proxy, backend, data):
    await proxy.pay("key")
    os.kill(listening_server(data).pid, SIGKILL)
    await eventually(lambda: (server := listening_server(data)) and server.ready)

    async def replays():
        return (await proxy.pay("key")).replayed

    await eventually(replays)
    assert len(backend.ledger) == 1


@pytest.mark.parametrize("name", ["data", "a, b"])
async def test_it_comes_back_at_the_same_url_when_its_keeper_dies_too(folder, name):
    data = folder / name
    with embedded.running(data) as url:
        await sql(url, "CREATE TABLE kept ()")
        first = listening_server(data).pid
        os.killpg(os.getpgid(first), SIGKILL)  # the keeper leads that group
        await eventually(lambda: (new := listening_server(data)) and new.ready and new.pid != first)
        assert await sql(url, "SELECT FROM kept") == []
    assert not working_in(data)


async def test_a_second_serve_is_refused_but_other_commands_share_the_folder(proxy, backend, data):
    second = Proxy(backend.url, None, database={"data_dir": data})
    try:
        refused, migrated = await asyncio.gather(second.cli("serve"), second.cli("migrate"))
    finally:
        await second.close()
    assert refused.returncode == 1
    assert "already using the data folder" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert migrated.returncode == 0, migrated.stderr
    assert (await proxy.pay("key")).status == 201


async def test_it_is_durable_and_private_even_at_an_awkward_path(folder):
    data = folder / ("it's, é " * 20)
    with embedded.running(data) as url:
        names = ("fsync", "synchronous_commit", "listen_addresses")
        assert [(await sql(url, f"SHOW {name}"))[0][0] for name in names] == ["on", "on", ""]
        socket_dir = listening_server(data).socket_dir
        assert stat.S_IMODE(socket_dir.stat().st_mode) == 0o700
        assert socket_dir.stat().st_uid != 0
    assert not socket_dir.exists()
    assert not working_in(data)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second account")
async def test_another_account_can_neither_stand_in_for_the_server_nor_block_it(folder):
    data = folder / "a, b"
    with embedded.running(data):
        server = listening_server(data)
        pid_file = (data / "pgdata" / "postmaster.pid").read_text()
    (data / "sockets").symlink_to(server.socket_dir)  # as a power cut would leave these two
    stale = data / "pgdata" / "postmaster.pid"
    stale.write_text(pid_file)
    os.chown(stale, data.stat().st_uid, -1)
    server.socket_dir.mkdir()
    try:
        with socket.socket(socket.AF_UNIX) as other:
            other.bind(str(server.socket_dir / ".s.PGSQL.5432"))
            other.listen()
            with embedded.running(data) as url:
                assert listening_server(data).socket_dir != server.socket_dir
                assert (await sql(url, "SELECT 1"))[0][0] == 1
    finally:
        shutil.rmtree(server.socket_dir)


async def test_it_runs_until_its_last_user_leaves(data):
    with contextlib.ExitStack() as serving:
        with embedded.attached(data):
            url = serving.enter_context(embedded.running(data))
        assert await sql(url, "SELECT 1")
    assert not working_in(data)


async def test_a_server_whose_keeper_was_killed_is_taken_over(data):
    with embedded.running(data):
        server = listening_server(data).pid
        keeper = parent_of(server)
        os.kill(keeper, SIGKILL)
    with embedded.running(data):
        assert listening_server(data).pid == server
    await eventually(lambda: not working_in(data))


async def test_a_kill_during_initdb_leaves_a_usable_folder(backend, data):
    proxy = await Proxy(backend.url, None, flags=["--data-dir", data]).start(ready=False)
    try:
        await eventually(lambda: list(data.glob("pgdata.new-*/PG_VERSION")))
        keeper = next(pid for pid, parent, _ in processes() if parent == proxy.process.pid)
        os.killpg(keeper, SIGKILL)
    finally:
        await proxy.close()
    await eventually(lambda: not working_in(data))
    with embedded.running(data) as url:
        assert await sql(url, "SELECT 1")
    assert not list(data.glob("pgdata.new-*"))


def test_a_cluster_that_cannot_start_says_why(data):
    with embedded.running(data):
        pass
    (data / "pgdata" / "postgresql.auto.conf").write_text("work_mem = plenty")
    with pytest.raises(SetupError, match=r"did not start.*contains errors"), embedded.running(data):
        pass
    (data / "pgdata" / "PG_VERSION").write_text("9.6\n")
    with pytest.raises(SetupError, match=r"made by Postgres 9\.6"), embedded.running(data):
        pass


def test_a_folder_of_other_files_is_left_alone(folder):
    (folder / "thesis.txt").write_text("mine")
    before = folder.stat()
    with pytest.raises(SetupError, match="not the proxy's"), embedded.running(folder):
        pass
    with pytest.raises(SetupError, match="it is a file"), embedded.running(folder / "thesis.txt"):
        pass
    assert [path.name for path in folder.iterdir()] == ["thesis.txt"]
    assert (folder.stat().st_uid, folder.stat().st_mode) == (before.st_uid, before.st_mode)


def test_a_closed_parent_is_reported_and_not_opened(folder):
    closed = folder / "closed"
    closed.mkdir(mode=0o000)
    with pytest.raises(SetupError, match=r"(?i)permission"), embedded.running(closed / "data"):
        pass
    assert stat.S_IMODE(closed.stat().st_mode) == 0o000


def test_missing_binaries_get_one_line(monkeypatch, data):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(embedded, "_USUAL_FOLDERS", ())
    with pytest.raises(SetupError, match="apt install postgresql"), embedded.running(data):
        pass
