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
from tests.rig import Cluster, Connection, Link, eventually, sql
from tests.rig import citus as citus_rig
from tests.rig.production import settings_from
from tests.store.bouncer import bouncer
from tests.store.support import (
    ANSWER,
    Store,
    keys,
    new_claim,
    paid,
    patiently,
    reaches,
    running_jobs_of,
    states,
    success,
    unpaused,
)

pytestmark = pytest.mark.one_server
needs_citus = pytest.mark.skipif(not citus_rig.is_installed(), reason=citus_rig.MISSING)

_TABLES = ("records", "audit", "epochs", "losses", "route_tables")
_STOP_PAYMENTS = """
    INSERT INTO idempotency_losses (loss, noticed_at, first_record, keys, since, uncovered_until)
    VALUES (gen_random_uuid(), now(), '', 0, now(), now())"""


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
    half, declined = await worker.begin("result lost"), await worker.begin("freeing lost")
    restore = await back_up(database_url)
    assert await worker.attempts.end(AttemptResult(declined, Event.NO_EFFECT))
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


async def test_the_look_for_a_pause_gets_past_a_silent_host_by_itself(database_url):
    """Other work would get there too, but only after a share of `database.timeout`."""
    async with Link.to_database(database_url) as old, Link.to_database(database_url) as new:
        url = old.url.replace(f":{old.port}", f":{old.port},127.0.0.1:{new.port}")
        async with Worker(url) as worker:
            restore = await back_up(database_url)
            await worker.forward("paid")
            old.freeze()
            await restore()
            async with running_jobs_of(worker.pause):
                await reaches(database_url, "paid", "in_doubt")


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


@pytest.fixture
def run_with(tmp_path):
    """Starts or reloads a worker with a route whose scope is this header."""

    async def run_with(worker, header):
        route = {"path": "/payments", "scope": f"header:{header}"}
        rules = settings_from(tmp_path, routes=[route]).rules
        worker.route_tables.adopt(rules, await worker.route_tables.join(rules))
        return rules[0].scheme_mark

    return run_with


def looked_up(worker):
    return {each.mark for each in worker.route_tables.routing.route("POST", "/payments").others}


async def make_first_table_lapse(url, needs=None):
    await sql(
        url,
        """UPDATE idempotency_route_tables SET seen_at = now() - interval '3 days', needs = $1
        WHERE joined = 1""",
        needs,
    )


@pytest.mark.parametrize("first_to_meet_the_loss", ["refresh", "reload"])
async def test_a_key_scheme_is_not_forgotten_before_it_is_put_back(
    worker, database_url, run_with, first_to_meet_the_loss
):
    await run_with(worker, "A")
    await worker.forward("kept")
    restore = await back_up(database_url)
    await run_with(worker, "B")
    await run_with(worker, "C")
    await restore()

    if first_to_meet_the_loss == "refresh":
        await worker.route_tables.refresh()
    else:
        await run_with(worker, "A")
    assert len(looked_up(worker)) == 2
    await unpaused(worker)
    assert len(await sql(database_url, "SELECT FROM idempotency_route_tables")) == 3


@pytest.mark.parametrize("meanwhile", ["nothing", "reload", "slow refresh"])
async def test_a_proxy_that_joined_before_a_scheme_was_put_back_learns_of_it_before_it_claims(
    worker, database_url, run_with, monkeypatch, meanwhile
):
    restore = await back_up(database_url)
    lost = await run_with(worker, "A")
    await worker.forward("paid")
    await restore()
    async with Worker(database_url) as newcomer:
        await run_with(newcomer, "B")
        tables, read = newcomer.route_tables, newcomer.route_tables.read
        has_read, may_return = asyncio.Event(), asyncio.Event()

        async def read_slowly():
            monkeypatch.undo()
            found = await read()
            has_read.set()
            await may_return.wait()
            return found

        async def read_during_a_reload():
            monkeypatch.undo()
            tables.adopt(list(tables.routing.rules))
            return await read()

        refreshes = []
        if meanwhile == "reload":
            monkeypatch.setattr(tables, "read", read_during_a_reload)
        elif meanwhile == "slow refresh":
            monkeypatch.setattr(tables, "read", read_slowly)
            refreshes.append(asyncio.create_task(tables.refresh()))
            await has_read.wait()
        await unpaused(worker)
        opening = asyncio.create_task(unpaused(newcomer))
        await asyncio.wait([opening], timeout=0.3)  # It may overtake the slow one, or wait for it.
        may_return.set()
        await asyncio.gather(opening, *refreshes)
        assert looked_up(newcomer) == {lost}


async def test_a_request_that_was_routed_before_a_scheme_was_put_back_is_not_forwarded(
    start, backend, database_url, link
):
    def scoped(header):
        return [{"name": "payments", "path": "/payments", "scope": f"header:{header}"}]

    headers, body = {"A": "a", "B": "b"}, b"{}"
    async with Worker(database_url):
        restore = await back_up(database_url)
    old = await start(database={"url": link.url}, routes=scoped("A"))
    assert (await old.pay("k", body, headers=headers)).status == 201
    await link.cut()
    await restore()
    # This keeps payments paused until the old proxy is back, however long the new one takes.
    await sql(database_url, _STOP_PAYMENTS)
    new = await start(routes=scoped("B"), limits={"read_timeout": "1h"}, ready=False)
    await eventually(lambda: new.logged("ready"))
    async with Connection(new.port) as slow:
        fields = {"Idempotency-Key": "k", "Expect": "100-continue", "Content-Length": 2}
        slow.send("POST", "/payments", headers | fields, b"")
        assert (await slow.reply()).status == 100
        await link.mend()
        await eventually(lambda: old.logged("lost commits", level="error"))
        await sql(database_url, "UPDATE idempotency_losses SET resumed_at = now()")
        await new.ready()
        assert (await paid(new, "another")).status == 201
        slow.writer.write(body)
        assert (await slow.reply()).code == "database_unavailable"
    assert (await new.pay("k", body, headers=headers)).code == "outcome_unknown"
    assert len(backend.received("k")) == 1


@pytest.mark.parametrize("reloads_in_the_pause", [False, True])
async def test_a_scheme_whose_return_was_lost_is_looked_up_again(
    worker, database_url, run_with, reloads_in_the_pause
):
    returned = await run_with(worker, "A")
    await run_with(worker, "B")
    await make_first_table_lapse(database_url, needs='{"the mark of another route": 1e12}')
    restore = await back_up(database_url)
    await run_with(worker, "A")
    await worker.forward("paid")
    await run_with(worker, "B")
    read = "SELECT digest, joined FROM idempotency_route_tables ORDER BY digest"
    order = await sql(database_url, read)
    await restore()
    if reloads_in_the_pause:
        await run_with(worker, "B")
    await unpaused(worker)
    assert looked_up(worker) == {returned}
    assert await sql(database_url, read) == order


@pytest.mark.parametrize("is_lost_during_the_scan", [False, True])
async def test_a_scheme_is_not_retired_because_its_records_are_lost(
    worker, database_url, run_with, monkeypatch, is_lost_during_the_scan
):
    needed = await run_with(worker, "A")
    async with Worker(database_url) as other:
        await run_with(other, "B")
        await make_first_table_lapse(database_url)
        restore = await back_up(database_url)
        await worker.forward("paid")
        await run_with(worker, "B")
        await make_first_table_lapse(database_url)
        for each in (worker, other):
            await unpaused(each)
            await each.route_tables.refresh()
        scan = other.route_tables._needs_of

        async def scan_during_a_loss(*arguments):
            await restore()
            needs = await scan(*arguments)
            await unpaused(worker, other)
            return needs

        if is_lost_during_the_scan:
            monkeypatch.setattr(other.route_tables, "_needs_of", scan_during_a_loss)
        else:
            await restore()
        with contextlib.suppress(Unavailable):
            await other.route_tables.retire_unneeded()
        assert len(await other.route_tables.read()) == 2
        await unpaused(worker, other)
        assert looked_up(other) == {needed}


async def test_a_check_that_was_cut_short_still_keeps_its_worker_from_stopping(
    worker, database_url, monkeypatch
):
    async def fail(_entries):
        failed.set()
        raise Unavailable("the connection was lost")

    restore, failed = await back_up(database_url), asyncio.Event()
    await worker.forward("paid")
    await restore()
    monkeypatch.setattr(worker.history, "_write", fail)
    await worker.pause.look()
    await failed.wait()
    assert worker.pause.is_checking
    monkeypatch.undo()
    await unpaused(worker)
    assert not worker.pause.is_checking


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


@needs_citus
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


@needs_citus
async def test_claims_are_put_back_on_a_citus_node_that_held_no_shard_before():
    async with citus_rig.Citus(shards=4, fsync="off") as citus, Worker(citus.url) as worker:
        claims = await asyncio.gather(*map(worker.forward, keys("paid", 30)))
        added = await citus.add_worker()
        await sql(citus.url, "DELETE FROM idempotency_records")  # as the copy would lose them
        await citus.reshard(6)
        assert added in [await citus.worker_of(each.id) for each in claims]

        await worker.database.learn()
        await unpaused(worker)
        assert await states(citus.url) == dict.fromkeys(keys("paid", 30), "in_doubt")


@needs_citus
async def test_claims_are_put_back_if_their_shard_has_left_the_node_that_lost_them():
    async with citus_rig.Citus(shards=4, fsync="off") as citus, Worker(citus.url) as worker:
        await unpaused(worker)
        node = citus.workers[0]
        backup = await node.backup()
        await backup.stop()
        claims = await asyncio.gather(*map(worker.forward, keys("late", 30)))
        lost = {each.key for each in claims if await citus.worker_of(each.id) is node}
        await node.crash()
        node.data = backup.data
        await node.start()
        shard = next(shard for shard, at in (await citus.shards()).items() if at is node)
        await citus.move_shard(shard, mode="block_writes")

        await unpaused(worker)
        found = await states(citus.url)
        assert {key for key, state in found.items() if state == "in_doubt"} == lost
        await node.crash()  # before the backup's folder is deleted


@needs_citus
async def test_the_look_for_a_pause_follows_a_citus_node_to_its_new_address():
    """The job that reads the map of the shards runs less often than a pause lasts."""
    async with citus_rig.Citus(workers=1, shards=2, fsync="off") as citus, Worker(citus.url) as one:
        [node] = citus.workers
        standby = await node.backup()
        await one.forward("paid")
        await node.crash()
        update = (
            "SELECT citus_update_node(nodeid, nodename, $2) FROM pg_dist_node WHERE nodeport = $1"
        )
        await sql(citus.url, update, node.port, standby.port)
        async with running_jobs_of(one.pause):
            await reaches(citus.url, "paid", "in_doubt")


@needs_citus
async def test_a_citus_node_that_has_given_up_its_shards_starts_no_pause():
    async with citus_rig.Citus(shards=1, fsync="off") as citus, Worker(citus.url) as worker:
        await worker.forward("paid")
        [drained] = worker.database.workers
        await citus.move_shard(mode="block_writes")
        await worker.database.learn()
        assert not await worker.pause.look(drained)  # Its job is cancelled a moment later.


@needs_citus
async def test_a_fence_stays_if_only_the_coordinator_has_lost_its_scheme(run_with):
    async with citus_rig.Citus(workers=1, shards=2, fsync="off") as citus, Worker(citus.url) as one:
        claim, fence_id = replace(new_claim("k"), scheme_mark=await run_with(one, "A")), b"f" * 32
        assert await one.records.claim(claim) is None
        assert await one.fences.place(fence_id, claim)
        await sql(citus.url, "DELETE FROM idempotency_route_tables")
        await citus.coordinator.restart()
        assert await patiently(lambda: one.fences.remove_unneeded([fence_id])) == 0


@needs_citus
async def test_a_citus_rewrite_that_outlasts_the_memory_stops_payments():
    """It copies one shard after another, so an old claim can survive while older ones are lost."""
    async with (
        citus_rig.Citus(workers=1, shards=2, fsync="off") as citus,
        Worker(citus.url, remembers=32) as worker,
    ):
        _, second, *_ = [await worker.forward(key) for key in keys("paid", 40)]
        oldest = next(worker.history.memory.batches())[0].claim
        await sql(citus.url, "DELETE FROM idempotency_records WHERE id <> $1", oldest.id)
        await citus.reshard(3)

        async def count_losses():
            return [each for each in await worker.losses() if each[0]]

        async with running_jobs_of(worker.pause):
            assert await eventually(count_losses) == [(31, True)]
        [loss] = [each for each in await worker.history.losses() if each.stops_payments]
        assert loss.since.timestamp() < second.claimed_at
