"""The store without a proxy around it, and ways to meddle with its database."""

import asyncio
import contextlib
import hashlib

import asyncpg

from proxy import background, store
from proxy.core.records import AttemptResult, Claim, RecordPolicy, new_attempt
from proxy.core.transitions import Event
from proxy.messages import Response
from proxy.store import Unavailable
from tests.rig import PATIENCE, eventually, sql

ANSWER = Response(201, [], b"the answer")


def new_claim(key, *, ttl_s=3600.0, on_doubt="hold"):
    policy = RecordPolicy("canonical", (), ttl_s, 300.0, on_doubt)
    record_id = hashlib.sha256(key.encode()).digest()
    return Claim(
        record_id, new_attempt(), key, "payments", "POST", "/payments", policy, b"fingerprint"
    )


def success(claim):
    return AttemptResult(claim, Event.SUCCEED, status=201, response=ANSWER)


class Store(store.Store):
    """One worker's store, with its schema in place and no background work."""

    def __init__(self, url, *, timeout_s=PATIENCE, lease_s=300.0, pooler=False):
        super().__init__(url, timeout_s=timeout_s, lease_s=lease_s, pooler=pooler)
        self.database = self._database

    async def __aenter__(self):
        await patiently(self.schema.migrate)
        return self

    async def __aexit__(self, *_):
        self.close()

    async def state_of(self, key):
        record = await self.records.read(new_claim(key).id)
        return record and record.state

    async def win(self, key, **policy):
        claim = new_claim(key, **policy)
        assert await self.records.claim(claim) is None
        return claim

    async def pay(self, key, **policy):
        """None if this call won the key and completed it; otherwise the record that holds it."""
        claim = new_claim(key, **policy)
        record = await self.records.claim(claim)
        if record is None:
            assert await self.attempts.end(success(claim))
        return record

    async def pay_all(self, keys, **policy):
        return await asyncio.gather(*(self.pay(key, **policy) for key in keys))


def keys(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


async def patiently(step):
    """Repeats a step until the database takes it, for tests that run with a short timeout."""

    async def attempt():
        with contextlib.suppress(Unavailable):
            return [await step()]

    [result] = await eventually(attempt)
    return result


async def unpaused(*stores):
    """Waits until these stores claim keys again, after a restart, a promotion or a restore."""

    async def is_open(store):
        with contextlib.suppress(Unavailable):
            for node in (nodes := store.database.node_numbers()):
                await store.pause.look(node)
            return all(store.database.server(node).clock.epoch for node in nodes)

    async def are_open():
        return all([await is_open(store) for store in stores])

    await eventually(are_open)


async def paid(proxy, key):
    """Retries as a client does, until the answer is the backend's."""

    async def attempt():
        reply = await proxy.pay(key)
        assert reply.code in (None, "database_unavailable", "in_progress", "overloaded")
        return reply.code is None and reply

    return await eventually(attempt)


async def states(url):
    return dict(await sql(url, "SELECT key, state FROM idempotency_records"))


async def reaches(url, key, state):
    """Waits until the key's row has this state; None is no row."""

    async def has_it():
        return (await states(url)).get(key) == state

    await eventually(has_it)


@contextlib.asynccontextmanager
async def open_transaction(url, statement):
    """Someone else's transaction, which keeps its locks until the block ends."""
    connection = await asyncpg.connect(url)
    try:
        async with connection.transaction():
            await connection.execute(statement)
            yield connection
    finally:
        await connection.close()


@contextlib.asynccontextmanager
async def running_jobs_of(*parts):
    """Runs the background work of these parts of a store until the block ends."""
    task = asyncio.create_task(background.run(job for part in parts for job in part.jobs()))
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def waiting_for(url, event):
    """Waits until sessions on this database wait for `event`, and returns their process ids."""
    waiting = """SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND $1 IN (wait_event, wait_event_type)"""
    return [pid for (pid,) in await eventually(lambda: sql(url, waiting, event))]
