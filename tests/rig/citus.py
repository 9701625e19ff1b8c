"""A Citus coordinator and its workers on loopback, from any Postgres that has the extension.

    async with Citus(workers=2, shards=32) as citus:  # `url` is migrated and distributed
        await citus.workers[0].crash()                # each node is a Cluster
        await citus.workers[0].start()
        with citus.workers[1].frozen():
            ...
        await citus.move_shard(to=await citus.add_worker())
        await citus.rebalance()

Other arguments are those of each Cluster. scripts/citus runs one until it is interrupted.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import sys

import asyncpg

from proxy.app.embedded import find_binaries
from proxy.store import Store
from tests.rig.cluster import Cluster
from tests.rig.databases import in_database, sql
from tests.rig.support import PATIENCE

MISSING = "this machine's Postgres does not have the Citus extension"

_SETTINGS = {
    "shared_preload_libraries": "citus",
    "wal_level": "logical",  # for moves that let writes go on
    "max_prepared_transactions": 200,
    "citus.node_conninfo": "sslmode=disable",
    # After a crash, a move's leftovers hold locks until these have run.
    "citus.recover_2pc_interval": "2s",
    "citus.defer_shard_delete_interval": "2s",
}
_SHARDS = """SELECT shardid, nodeport
    FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)
    WHERE logicalrelid = 'idempotency_records'::regclass ORDER BY shardid"""
_PORT_OF = """SELECT nodeport FROM pg_dist_shard_placement
    WHERE shardid = get_shard_id_for_distribution_column('idempotency_records', $1::bytea)"""
_MOVE = """SELECT citus_move_shard_placement(
    $1::bigint, '127.0.0.1', $2, '127.0.0.1', $3, $4::text::citus.shard_transfer_mode)"""


def is_installed():
    """Debian, RPM and source builds each keep extensions elsewhere, but the library is near."""
    root = find_binaries().resolve().parent
    return any(root.glob("lib*/citus.*")) or any(root.glob("lib*/postgresql*/citus.*"))


class Citus:
    def __init__(self, *, workers=2, shards=32, distributed=True, node=Cluster, **settings):
        self._new_node = lambda: node(**{**_SETTINGS, **settings})
        self.coordinator = self._new_node()
        self.workers = [self._new_node() for _ in range(workers)]
        self.url = self.coordinator.url
        self._shards = shards if distributed else None
        self._cleanup = contextlib.AsyncExitStack()

    @property
    def nodes(self):
        return [self.coordinator, *self.workers]

    async def __aenter__(self):
        assert is_installed(), MISSING
        async with contextlib.AsyncExitStack() as cleanup:
            starts = map(cleanup.enter_async_context, self.nodes)
            for outcome in await asyncio.gather(*starts, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
            await join([each.url for each in self.nodes], self._shards)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def add_worker(self):
        """It holds nothing until a shard is moved to it."""
        worker = await self._cleanup.enter_async_context(self._new_node())
        await sql(worker.url, "CREATE EXTENSION citus")
        await sql(self.url, "SELECT citus_add_node('127.0.0.1', $1)", worker.port)
        self.workers.append(worker)
        return worker

    async def shards(self):
        """The worker of each of the records' shards."""
        by_port = {each.port: each for each in self.nodes}
        return {shard: by_port[port] for shard, port in await sql(self.url, _SHARDS)}

    async def worker_of(self, record_id):
        [[port]] = await sql(self.url, _PORT_OF, record_id)
        return next(each for each in self.nodes if each.port == port)

    async def move_shard(self, shard=None, *, to=None, mode="force_logical", chance=random):
        """Any shard to any other worker, unless told. The other `mode` is "block_writes"."""
        places = await self.shards()
        shard = shard or chance.choice([each for each in places if places[each] is not to])
        to = to or chance.choice([each for each in self.workers if each is not places[shard]])
        await sql(self.url, _MOVE, shard, places[shard].port, to.port, mode)
        return shard

    async def reshard(self, shards, *, cascade=True):
        alter = """SELECT alter_distributed_table(
            'idempotency_records', shard_count => $1, cascade_to_colocated => $2)"""
        await self.rewrite(alter, shards, cascade)

    async def rewrite(self, statement, *arguments):
        """Under traffic Citus may roll it back as a deadlock, and an operator then repeats it."""
        try:
            await sql(self.url, statement, *arguments)
        except asyncpg.DeadlockDetectedError:
            await sql(self.url, statement, *arguments)

    async def rebalance(self, mode="block_writes"):
        rebalance = """SELECT rebalance_table_shards(
            rebalance_strategy => 'by_shard_count',
            shard_transfer_mode => $1::text::citus.shard_transfer_mode)"""
        await sql(self.url, rebalance, mode)


async def join(urls, shards):
    """Makes one database of the same empty one on each node. The first is the coordinator."""
    await asyncio.gather(*(sql(url, "CREATE EXTENSION citus") for url in urls))
    coordinator = await asyncpg.connect(urls[0])
    try:
        for number, url in enumerate(urls):
            [[port]] = await sql(url, "SELECT inet_server_port()")
            function = "citus_add_node" if number else "citus_set_coordinator_host"
            await coordinator.execute(f"SELECT {function}('127.0.0.1', $1)", port)
    finally:
        await coordinator.close()
    if shards:
        with contextlib.closing(Store(urls[0], timeout_s=PATIENCE, lease_s=1)) as store:
            await store.schema.migrate()
            await store.schema.distribute(shards)


@contextlib.asynccontextmanager
async def database_on(citus, name, shards):
    """Another distributed database on the same nodes."""
    for node in citus.nodes:
        await sql(node.url, f"CREATE DATABASE {name}")
    try:
        await join([in_database(each.url, name) for each in citus.nodes], shards)
        yield in_database(citus.url, name)
    finally:
        for node in citus.nodes:
            await sql(node.url, f"DROP DATABASE {name} WITH (FORCE)")


async def _serve(options):
    is_over = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, is_over.set)
    async with Citus(workers=options.workers, shards=options.shards) as citus:
        for worker in citus.workers:
            print(f"worker       {worker.url}")
        print(f"coordinator  {citus.url}")
        print("It is migrated and distributed. Ctrl-C ends it and deletes its data.", flush=True)
        await is_over.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/citus", description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--shards", type=int, default=32, metavar="N", help="default: 32")
    given = parser.parse_args()
    if given.workers < 0 or given.shards < 1:
        parser.error("it takes 0 or more workers, and 1 or more shards")
    if not is_installed():
        sys.exit(f"citus: {MISSING}. Install it, or use deploy/citus/docker-compose.yml.")
    asyncio.run(_serve(given))
