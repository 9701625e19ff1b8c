"""Several hosts, and a standby made with pg_basebackup."""

import asyncio
import itertools

import pytest

from proxy.core.transitions import State
from proxy.store.database import Unavailable
from tests.rig import Cluster, Link, eventually, free_port, sql
from tests.store.support import (
    ANSWER,
    Store,
    new_claim,
    paid,
    patiently,
    reaches,
    running_jobs_of,
    states,
    success,
    unpaused,
    waiting_for,
)


def url_of(*addresses):
    return f"postgresql://postgres@{','.join(addresses)}/postgres"


async def test_the_primary_is_found_behind_other_hosts_and_followed_when_deposed():
    async with Cluster() as primary, Link.to_database(primary.url) as silent:
        standby = await primary.standby(synchronous=True)
        silent.freeze()
        others = f"127.0.0.1:{free_port()}", f"127.0.0.1:{silent.port}", standby.address
        url = url_of(*others, primary.address)
        async with Store(url + "?connect_timeout=3") as store:
            assert await store.pay("before") is None
            store.database.close()
            assert await store.pay("on a new connection") is None
            assert silent.connections == 1

        async with Store(url_of(primary.address, standby.address), timeout_s=1) as store:
            # Nobody stops the old primary. It takes connections, and can commit nothing.
            await standby.promote()
            numbers = itertools.count()
            claim = await patiently(lambda: store.win(f"after-{next(numbers)}"))
            assert (await states(standby.url))[claim.key] == "in_flight"
            assert (
                await store.records.response_of(await patiently(lambda: store.pay("before")))
                == ANSWER
            )


async def test_promoting_a_synchronous_standby_under_load_loses_no_key(start, backend):
    async with Cluster(synchronous_commit="off") as primary:
        standby = await primary.standby(synchronous=True)
        proxy = await start(database={"url": url_of(primary.address, standby.address)})
        answers, numbers, is_over = {}, itertools.count(), False

        async def keep_paying():
            while not is_over:
                key = f"key-{next(numbers)}"
                answers[key] = (await paid(proxy, key)).body

        async with asyncio.TaskGroup() as callers:
            for _ in range(16):
                callers.create_task(keep_paying())
            await eventually(lambda: len(answers) > 100)
            await primary.crash()
            await standby.promote()
            before = len(answers)
            await eventually(lambda: len(answers) > before + 100)
            is_over = True

        assert {key: (await paid(proxy, key)).body for key in answers} == answers
        assert len(backend.received()) == len(answers)


async def test_a_commit_that_no_standby_confirmed_is_never_relied_on():
    # The server keeps its warnings to itself, unless the proxy asks for them.
    async with Cluster(client_min_messages="error") as primary:
        url = primary.url
        async with Store(url) as store, Store(url, timeout_s=0.5) as hasty:
            open_claim = await store.win("open")
            await sql(url, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
            await primary.restart()
            await unpaused(store, hasty)

            # While a completion waits, no replay sees it.
            ending = asyncio.create_task(store.attempts.end(success(open_claim)))
            [completing] = await waiting_for(url, "SyncRep")
            assert (await store.records.read(open_claim.id)).state is State.IN_FLIGHT
            await sql(url, "SELECT pg_cancel_backend($1)", completing)
            await ending

            # Postgres answers a cancelled wait with success.
            claiming = asyncio.create_task(store.records.claim(new_claim("cancelled")))
            [pid] = await waiting_for(url, "SyncRep")
            await sql(url, "SELECT pg_cancel_backend($1)", pid)
            with pytest.raises(Unavailable, match="standby") as failure:
                await claiming
            assert failure.value.maybe_committed
            assert (await states(url))["cancelled"] == "in_flight"

            # Neither the proxy's time limit nor the server's, a second later, ends the wait.
            with pytest.raises(Unavailable):
                await hasty.records.claim(new_claim("timed out"))
            await sql(url, "SELECT pg_sleep(1.2)")
            assert "timed out" not in await states(url)

            await sql(url, "ALTER SYSTEM RESET synchronous_standby_names")
            await sql(url, "SELECT pg_reload_conf()")
            giving_back = store.attempts, hasty.attempts
            async with running_jobs_of(*giving_back):
                await reaches(url, "cancelled", None)
                await reaches(url, "timed out", None)
