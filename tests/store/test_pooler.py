"""Behind PgBouncer in transaction mode."""

import asyncio

import asyncpg
import pytest

from proxy.store import pool
from proxy.store.database import Database, Rejected, Unavailable
from tests.rig import PATIENCE, Cluster, Link, eventually, sql
from tests.store.bouncer import bouncer
from tests.store.support import Store, keys, new_claim, paid, patiently, states

OTHERS_IN_A_TRANSACTION = """SELECT FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND xact_start IS NOT NULL AND pid <> pg_backend_pid()"""


async def test_proxies_share_a_pooler_and_commit_durably(start, backend):
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s"}
    async with Cluster(**lazy) as cluster, bouncer(cluster) as url:
        with pytest.raises(Unavailable) as refusal:
            await Database(url, timeout_s=PATIENCE).fetch("SELECT 1")
        assert "database.pooler: true" in refusal.value.cure

        settings = {"database": {"url": url, "pooler": True}, "defaults": {"wait": "20s"}}
        proxies = await asyncio.gather(start(**settings), start(**settings))
        for key_group in (keys("first", 30), keys("second", 30)):
            replies = await asyncio.gather(*(p.pay(key) for key in key_group for p in proxies))
            assert {reply.status for reply in replies} == {201}
            assert [each.body for each in replies[::2]] == [each.body for each in replies[1::2]]

        await cluster.crash()
        await cluster.start()
        assert list((await states(cluster.url)).values()) == ["completed"] * 60
        assert (await paid(proxies[0], "first-0")).replayed
        assert len(backend.received()) == 60


async def test_a_pooler_that_accepts_any_setting_is_recognised_by_its_errors(start, backend):
    """Supabase's is like this."""
    ignored = "ignore_startup_parameters = statement_timeout, " + ", ".join(pool._SETTINGS)
    async with Cluster(fsync="off") as cluster, bouncer(cluster, ignored) as url:
        # Three at once make it open three server connections, which it then hands out in turn.
        clients = [await asyncpg.connect(url) for _ in range(3)]
        await asyncio.gather(*(each.execute("SELECT pg_sleep(0.1)") for each in clients))
        await asyncio.gather(*(each.close() for each in clients))
        proxy = await start(database={"url": url})
        replies = await asyncio.gather(*map(proxy.pay, keys("key", 80)))
        assert [reply.status for reply in replies] == [201] * 80
        assert proxy.logged("leads to a pooler")


async def test_a_pooler_that_first_met_a_standby_is_used_once_that_is_promoted():
    async with Cluster() as primary:
        standby = await primary.standby()
        async with bouncer(standby) as url:
            store = Store(url, pooler=True)
            with pytest.raises(Unavailable, match="read-only"):
                await store.database.fetch("SELECT 1")
            await standby.promote()
            async with store:
                assert await patiently(lambda: store.pay("key")) is None

                # A row that the driver refuses halfway must not keep one of the pooler's sessions.
                bad = new_claim("bad")
                bad.fingerprint = "not bytes"
                with pytest.raises(Rejected):
                    await store.records.claim(bad)

                async def no_transaction_is_open():
                    return not await sql(standby.url, OTHERS_IN_A_TRANSACTION)

                await eventually(no_transaction_is_open)


class CountingLink(Link):
    """Counts the times that a client speaks after its server has."""

    round_trips = 0
    _is_clients_turn = True
    _from_clients = ()

    async def _relay_requests(self, reader, writer, sprung):
        self._from_clients += (reader,)
        await super()._relay_requests(reader, writer, sprung)

    async def _read(self, reader):
        data = await super()._read(reader)
        is_request = reader in self._from_clients
        self.round_trips += is_request and self._is_clients_turn
        self._is_clients_turn = not is_request
        return data


async def test_a_payment_takes_two_round_trips():
    async with (
        Cluster(fsync="off") as cluster,
        bouncer(cluster) as url,
        CountingLink.to_database(url) as link,
        Store(link.url, pooler=True) as store,
    ):
        await store.pay("the first, which learns the statements' types")
        before = link.round_trips
        for key in keys("key", 10):
            assert await store.pay(key) is None
        assert link.round_trips - before == 20
