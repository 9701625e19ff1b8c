"""The database comes back without its latest commits, and the workers put their claims back."""

import asyncio
import contextlib
import os
import subprocess
import tracemalloc
from functools import partial

import pytest
from msgspec.structs import replace

from proxy.app.embedded import find_binaries
from proxy.core.digests import RequestDigest
from proxy.core.records import AttemptResult
from proxy.core.transitions import Event, State
from proxy.store import Unavailable, history
from proxy.store.decisions import Decision
from tests.rig import Cluster, Link, eventually, sql
from tests.rig import citus as citus_rig
from tests.rig.production import settings_from
from tests.store.bouncer import bouncer
from tests.store.support import (
    ANSWER,
    Store,
    keys,
    new_claim,
    paid,
    running_jobs_of,
    states,
    success,
    unpaused,
)

pytestmark = pytest.mark.one_server

_TABLES = ("records", "audit", "epochs", "losses", "route_tables")


class Worker(Store):
    """A store that holds its claims as a worker does. Most tests need no pause of full length."""

    def __init__(self, url, *, pause_s=0.3, remembers=1000, **options):
        super().__init__(url, **options)
        self.pause.seconds, self.history.memory.limit = pause_s, remembers

    async def begin(self, key, fence_ids=(), **policy):
        claim = replace(new_claim(key, **policy), fence_ids=fence_ids)
        assert await self.records.claim(claim) is None
        for fence_id in fence_ids:
            assert await self.fences.place(fence_id, claim)
        self.attempts.hold(claim)
        return claim

    async def forward(self, key, event=Event.SUCCEED, **options):
        claim = await self.begin(key, **options)
        result = success(claim) if event is Event.SUCCEED else AttemptResult(claim, event, "reset")
        assert await self.attempts.end(result)
        return claim

    async def release(self, claim, force=False):
        return await self.decisions.release(
            Decision(claim.id, claim.attempt, "a", "b"), force=force
        )

    async def losses(self):
        return [(each.keys, each.stops_payments) for each in await self.history.losses()]


async def back_up(url):
    """Returns a function that restores the tables as `pg_restore --clean` does, but quickly."""
    name = f"backup_{os.urandom(4).hex()}"
    for table in _TABLES:
        await sql(url, f"CREATE TABLE {name}_{table} AS TABLE idempotency_{table}")
    steps = "".join(
        f"""CREATE TABLE restored (LIKE idempotency_{table} INCLUDING ALL);
        INSERT INTO restored TABLE {name}_{table};
        DROP TABLE idempotency_{table};
        ALTER TABLE restored RENAME TO idempotency_{table};"""
        for table in _TABLES
    )
    lock = f"LOCK {', '.join(f'idempotency_{table}' for table in _TABLES)};"
    return lambda: sql(url, f"DO $$ BEGIN {lock} {steps} END $$")


@pytest.fixture
async def worker(database_url):
    async with Worker(database_url) as worker:
        yield worker


async def test_only_what_was_lost_is_put_back(worker, database_url):
    await worker.forward("kept")
    await worker.forward("expired", ttl_s=0.0)
    assert await worker.release(await worker.forward("released", Event.LOSE_TRACK))
    half = await worker.begin("result lost")
    restore = await back_up(database_url)
    assert await worker.attempts.end(success(half))
    await worker.forward("paid")
    await worker.forward("doubt", Event.LOSE_TRACK)
    await worker.forward("freed", Event.NO_EFFECT)
    await worker.forward("lost and expired", ttl_s=0.0)
    assert await worker.release(await worker.forward("release lost", Event.LOSE_TRACK))
    await restore()

    with pytest.raises(Unavailable, match="paused"):
        await worker.pay("paid")
    await unpaused(worker)
    await worker.retention.sweep(10)
    doubts = dict.fromkeys(["result lost", "paid", "doubt", "release lost"], "in_doubt")
    assert await states(database_url) == {"kept": "completed", **doubts}
    assert await worker.losses() == [(4, False)]
    [[action, reason]] = await sql(
        database_url, "SELECT action, reason FROM idempotency_audit WHERE actor = 'proxy'"
    )
    assert action == "history_loss" and "4 keys" in reason


async def test_a_new_epoch_with_nothing_lost_puts_nothing_back(worker, database_url):
    await worker.forward("paid")
    await worker.begin("running")
    await worker.forward("doubt", Event.LOSE_TRACK)
    assert await worker.release(await worker.forward("released", Event.LOSE_TRACK))
    settled = await worker.forward("settled and expired", Event.LOSE_TRACK)
    assert await worker.decisions.complete(
        Decision(settled.id, settled.attempt, "a", "b"), ANSWER, 0
    )
    for key in ("taken over", "taken over and released"):
        doubt = await worker.forward(key, Event.LOSE_TRACK, on_doubt="retry")
        retry = await worker.records.take_over(await worker.records.read(doubt.id), new_claim(key))
        assert await worker.attempts.end(AttemptResult(retry, Event.LOSE_TRACK, "reset"))
    assert await worker.release(retry)
    await worker.retention.sweep(10)
    before = await states(database_url)
    await (await back_up(database_url))()

    await unpaused(worker)
    assert (await states(database_url), await worker.losses()) == (before, [])


@pytest.mark.parametrize("on_doubt", ["retry", "expire"])
async def test_only_force_frees_a_success_that_was_put_back(worker, database_url, on_doubt):
    restore = await back_up(database_url)
    claim = await worker.forward("paid", on_doubt=on_doubt)
    await restore()
    await unpaused(worker)

    [details] = await worker.search.details([claim.id])
    assert (details.late_status, details.expires_at) == (201, None)
    assert not (await worker.records.read(claim.id)).may_be_retried
    assert not await worker.release(claim)
    assert await worker.release(claim, force=True)
    await (await back_up(database_url))()
    await unpaused(worker)
    assert await states(database_url) == {}


async def test_a_release_does_not_count_if_it_came_only_because_the_result_was_lost(database_url):
    async with Worker(database_url, lease_s=0.0) as worker:
        claim = await worker.begin("paid")
        await sql(database_url, "UPDATE idempotency_records SET deadline_at = now()")
        restore = await back_up(database_url)
        assert await worker.attempts.end(success(claim))
        await restore()
        assert await worker.release(claim)
        await unpaused(worker)
        assert await states(database_url) == {"paid": "in_doubt"}


async def test_no_doubt_is_probed_or_taken_over_in_the_pause(database_url):
    async with Worker(database_url, pause_s=600) as worker:
        claim = await worker.forward("k", Event.LOSE_TRACK, on_doubt="retry")
        doubt = await worker.records.read(claim.id)
        take = partial(worker.doubts.take_doubts, [claim.id], at_once=True, pause_s=0, reserve_s=0)
        assert await take()
        await (await back_up(database_url))()
        for _ in ("before the worker has noticed", "and after"):
            assert not await take()
            assert not await worker.records.take_over(doubt, new_claim("k"))
            assert await worker.pause.look()


async def test_a_running_attempt_stores_its_response(worker, database_url):
    restore = await back_up(database_url)
    claim = await worker.begin("running")
    await restore()
    assert await worker.attempts.end(success(claim))
    assert await worker.records.response_of(await worker.records.read(claim.id)) == ANSWER


@pytest.mark.parametrize("order", [1, -1])
async def test_the_newest_attempt_wins_whoever_puts_back_first(worker, database_url, order):
    async with Worker(database_url) as other:
        restore = await back_up(database_url)
        assert await worker.release(await worker.forward("k", Event.LOSE_TRACK))
        newest = await other.forward("k")
        await restore()
        for each in [worker, other][::order]:
            await unpaused(each)
        assert (await worker.records.read(newest.id)).attempt == newest.attempt


async def test_every_column_and_fence_goes_back(worker, database_url):
    restore = await back_up(database_url)
    fence_id = os.urandom(32)
    claim = replace(
        new_claim("k"),
        remembered={"order": "A-17"},
        owner=b"owner",
        scheme_mark="mark",
        origin="{}",
        caller="caller",
        request_digest=RequestDigest(b"r" * 32),
        fence_ids=(fence_id,),
    )
    assert await worker.records.claim(claim) is None
    worker.attempts.hold(claim)
    assert await worker.attempts.end(AttemptResult(claim, Event.LOSE_TRACK, "reset"))
    read = """SELECT to_jsonb(r) - 'doubt_reason' - 'lease_until' FROM idempotency_records AS r
        WHERE key = 'k'"""
    before = await sql(database_url, read)
    await restore()
    await unpaused(worker)
    assert await sql(database_url, read) == before
    assert (await worker.records.read(fence_id)).is_fence


async def test_a_long_repair_and_a_second_loss_in_it_keep_others_paused(database_url, monkeypatch):
    async with (
        Worker(database_url, pause_s=history.PAUSE_S) as worker,
        Worker(database_url, pause_s=history.PAUSE_S) as other,
    ):
        restore = await back_up(database_url)
        await asyncio.gather(*map(worker.forward, keys("paid", 200)))
        write, go_on = worker.history._write, asyncio.Event()

        async def write_and_stall(entries):
            await write(entries)
            await go_on.wait()

        monkeypatch.setattr(worker.history, "_write", write_and_stall)
        await restore()
        async with running_jobs_of(worker.pause):
            await eventually(lambda: states(database_url))
            await asyncio.sleep(history.PAUSE_S + 0.5)
            with pytest.raises(Unavailable, match="paused"):
                await other.pay("paid-199")
            assert not await other.health.is_writable()
            await restore()
            go_on.set()
            await unpaused(other)
        assert await states(database_url) == dict.fromkeys(keys("paid", 200), "in_doubt")


async def test_a_loss_beyond_memory_outlasts_its_worker_until_an_operator_resumes(database_url):
    async with Worker(database_url, remembers=3) as worker:
        for key in keys("kept", 5):
            await worker.forward(key)
        restore = await back_up(database_url)
        for key in keys("within reach", 2):
            await worker.forward(key)
        await restore()
        await unpaused(worker)

        claims = [await worker.forward(key) for key in keys("beyond reach", 5)]
        await restore()

        async def is_repaired():
            await worker.pause.look()
            return (3, True) in await worker.losses()

        await eventually(is_repaired)
    async with Worker(database_url, pause_s=0) as newcomer:
        with pytest.raises(Unavailable, match="paused"):
            await newcomer.pay("beyond reach-0")
        [loss] = await newcomer.history.resume("alice", "checked")
        assert loss.since.timestamp() < claims[0].claimed_at
        assert claims[1].claimed_at < loss.uncovered_until.timestamp()
        assert await newcomer.pay("new") is None
        assert await newcomer.history.resume("alice", "again") == []
    audited = "SELECT actor, reason FROM idempotency_audit WHERE action = 'resume'"
    assert await sql(database_url, audited) == [("alice", "checked")]


def test_the_memory_is_bounded_in_bytes_too():
    memory = history.Memory()
    memory.limit = 10_000
    tracemalloc.start()
    for key in keys("key", 2000):
        memory.add(history._Entry(replace(new_claim(key), path=os.urandom(4000).hex()), 1.0, 201))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 7 * 2**20  # The paths alone are 16 MB.
    assert memory.dropped_expire_at == 3601


async def test_behind_pgbouncer_a_real_restore_pauses_all_but_shadow_routes(start, backend, folder):
    async def run(program, *arguments):
        command = [find_binaries() / program, "--dbname", cluster.url, *arguments]
        await asyncio.to_thread(subprocess.run, command, check=True)

    routes = [
        {"name": "payments", "path": "/payments"},
        {"name": "watched", "path": "/watched", "mode": "shadow"},
        {"name": "lenient", "path": "/lenient", "on_outage": "forward"},
    ]
    async with Cluster(fsync="off") as cluster, bouncer(cluster) as url:
        database = {"url": url, "pooler": True}
        proxy = await start(database=database, routes=routes, limits={"recent_claims": 2})
        kept = await proxy.pay("kept")
        await run("pg_dump", "--format=custom", "--file", folder / "dump")
        for key in keys("lost", 3):
            assert (await proxy.pay(key)).status == 201
        await proxy.pay("shadow", path="/watched")
        await eventually(lambda: sql(url, "SELECT FROM idempotency_records WHERE key = 'shadow'"))
        await run("pg_restore", "--clean", folder / "dump")

        [logged] = await eventually(lambda: proxy.logged("lost commits", level="error"))
        assert logged["keys"] == 2
        assert await states(cluster.url) == {
            "kept": "completed",
            **dict.fromkeys(["lost-1", "lost-2"], "in_doubt"),
        }
        assert (await proxy.pay("lost-0")).code == "database_unavailable"
        assert (await proxy.api("GET", "/readyz")).status == 503
        assert (await proxy.pay("kept")).body == kept.body
        for path in ("/watched", "/lenient"):
            assert (await proxy.pay(path, path=path)).status == 201
        assert await proxy.metric("idempotency_history_losses_total") == 1
        assert "history-paused" in (await proxy.cli("doctor")).stdout

        assert (await proxy.cli("records", "resume", "--reason", "checked")).returncode == 0
        assert (await paid(proxy, "new")).status == 201
        assert (await proxy.pay("lost-2")).code == "outcome_unknown"


async def test_a_lost_key_scheme_goes_back_with_its_claims(start, backend):
    def scoped(header):
        return [{"name": "payments", "path": "/payments", "scope": f"header:{header}"}]

    headers = {"A": "a", "B": "b", "C": "c"}
    async with Cluster(fsync="off") as cluster, Link.to_database(cluster.url) as link:
        proxy = await start(database={"url": link.url}, routes=scoped("A"))
        backup = await cluster.backup()
        await proxy.reconfigure(routes=scoped("B"))
        assert (await proxy.pay("k", headers=headers)).status == 201
        await proxy.reconfigure(routes=scoped("C"))
        link.target = ("127.0.0.1", backup.port)
        await cluster.crash()

        await eventually(lambda: proxy.logged("lost commits", level="error"))
        await proxy.ready()
        assert (await proxy.pay("k", headers=headers)).code == "outcome_unknown"
        assert len(await sql(backup.url, "SELECT FROM idempotency_route_tables")) == 3
        assert len(backend.received()) == 1


@pytest.mark.parametrize("first_to_meet_the_loss", ["refresh", "reload"])
async def test_a_key_scheme_is_not_forgotten_before_it_is_put_back(
    worker, database_url, tmp_path, first_to_meet_the_loss
):
    async def run_with(header):
        route = {"path": "/payments", "scope": f"header:{header}"}
        rules = settings_from(tmp_path, routes=[route]).rules
        worker.route_tables.adopt(rules, await worker.route_tables.join(rules))

    await run_with("A")
    await worker.forward("kept")
    restore = await back_up(database_url)
    await run_with("B")
    await run_with("C")
    await restore()

    await (worker.route_tables.refresh() if first_to_meet_the_loss == "refresh" else run_with("A"))
    assert len(worker.route_tables.routing.route("POST", "/payments").others) == 2
    await unpaused(worker)
    assert len(await sql(database_url, "SELECT FROM idempotency_route_tables")) == 3


async def test_a_backup_from_before_the_migration_stops_claims_until_it_is_migrated(
    worker, database_url
):
    restore = await back_up(database_url)
    await worker.forward("paid")
    await restore()
    for statement in (
        "DROP TABLE idempotency_epochs, idempotency_losses",
        "DROP FUNCTION idempotency_epoch",
        "DELETE FROM idempotency_migrations WHERE name = '0015_history'",
    ):
        await sql(database_url, statement)
    with pytest.raises(Unavailable):
        await worker.pay("paid")
    async with Worker(database_url, pause_s=600) as newcomer:
        assert await newcomer.pause.look()
    await unpaused(worker)
    assert await worker.state_of("paid") is State.IN_DOUBT


@pytest.mark.skipif(not citus_rig.is_installed(), reason=citus_rig.MISSING)
async def test_one_citus_node_forgets_by_itself():
    async with citus_rig.Citus(shards=4, fsync="off") as citus, Worker(citus.url) as worker:
        await asyncio.gather(*map(worker.forward, keys("kept", 20)))
        node = citus.workers[0]
        backup = await node.backup()
        await backup.stop()
        claims = await asyncio.gather(*map(worker.forward, keys("late", 20)))
        lost = [each.key for each in claims if await citus.worker_of(each.id) is node]
        fence_ids = tuple(os.urandom(32) for _ in range(20))
        await worker.forward("fenced", fence_ids=fence_ids)
        await node.crash()
        node.data = backup.data
        await node.start()

        with contextlib.suppress(Unavailable):  # The first try may meet a dead connection.
            assert await worker.pay(lost[0])
        await unpaused(worker)
        found = await states(citus.url)
        assert [each.key for each in claims if found[each.key] == "in_doubt"] == lost
        assert len(await worker.records.read_all(list(fence_ids))) == 20
        assert len(await worker.losses()) == 1
        await node.crash()  # before the backup's folder is deleted
