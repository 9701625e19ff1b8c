"""Everything that runs: Postgres and its standby, the bank, and the proxies with their links."""

import asyncio
import contextlib
import random
import shutil
import subprocess
import time
from dataclasses import dataclass

from tests.drill import timing
from tests.drill.bank import Bank
from tests.drill.callers import Callers
from tests.drill.listeners import Link
from tests.drill.shop import SECRET, Shop
from tests.rig import COMMAND, Cluster, Proxy, sql
from tests.rig.citus import Citus

PROXIES = 3
RELEASE_2 = 0  # the number of the proxy that starts as release 2
_WAITING = 1  # This proxy has the default `wait`. The others respond to a duplicate at once.

# The scope decides the id of a key that is no UUID, and the namespace that of a UUID. Both differ
# between any two of these, so every key moves to another id in every change.
KEY_SCHEMES = (
    {"scope": "header:Authorization", "namespace": []},
    {"scope": "header:X-Session", "namespace": "header:X-Shop"},
    {"scope": ["header:Authorization", "header:X-Shop"], "namespace": "body:currency"},
)

_CITUS_WORKERS = 2

_POSTGRES = {
    "synchronous_commit": "off",  # the worst default: the proxy must ask for durability itself
    "max_connections": 300,
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "100ms",
}


class PipedProxy(Proxy):
    """It logs each request into a pipe, whose reader keeps the other lines."""

    reader = None
    release_2_ended_at = 0.0

    @property
    def is_release_2(self):
        return self.command != COMMAND

    async def start(self, **options):
        """Release 2 refuses to start on a migrated database, so it comes back as this release."""
        if self.process and self.is_release_2:
            self.command, self.release_2_ended_at = COMMAND, time.time()
        return await super().start(**options)

    def open_log(self):
        with self.log_path.open("a") as log:
            command = ["grep", "--line-buffered", "-vF", '"event":"request"']
            self.reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log)
        return self.reader.stdin

    async def close(self):
        if self.reader:
            self.reader.kill()
            self.reader.wait()
        await super().close()


@dataclass
class Node:
    number: int
    proxy: Proxy
    to_database: Link
    to_bank: Link
    scheme: int  # its place in KEY_SCHEMES
    scheme_changes: int = 0


class Postgres:
    """A primary and its synchronous standby. The links stand in for an address that can move."""

    def __init__(self, primary):
        self.primary, self.standby = primary, None
        self.links = []

    @property
    def url(self):
        return self.primary.url

    async def add_standby(self):
        self.standby = await self.primary.standby(synchronous=True)
        # Once promoted, it must take writes while its own standby is still being copied.
        await sql(self.standby.url, "ALTER SYSTEM RESET synchronous_standby_names")
        await sql(self.standby.url, "SELECT pg_reload_conf()")

    def step_clock(self, seconds):
        self.primary.step_clock(seconds)

    async def crash_and_recover(self):
        await self.primary.crash()
        await self.primary.start()

    async def fail_over(self):
        await self.primary.crash()
        shutil.rmtree(self.primary.data)
        self.primary = self.standby
        await self.primary.promote()
        for link in self.links:
            link.target = ("127.0.0.1", self.primary.port)
        await self.add_standby()


class Backup(Cluster):
    """A base backup with the WAL that makes it consistent. No server runs on it until `restore`."""

    async def start(self):
        pass

    async def restore(self):
        (self.data / "standby.signal").unlink()
        await super().start()


class LossyPostgres:
    """A primary, and the copy that will replace it without its latest commits."""

    def __init__(self, primary, enter):
        self.primary, self._copy = primary, None
        self.links = []
        self._enter = enter

    @property
    def url(self):
        return self.primary.url

    async def prepare(self, *, backup):
        if backup:
            self._copy = await self._enter(Backup(copy_of=self.primary, **self.primary.settings))
        else:
            self._copy = await self.primary.standby()

    async def start_lagging(self):
        """From now on the copy receives nothing, so each second adds a second to its lag."""
        if not isinstance(self._copy, Backup):
            await sql(self._copy.url, "ALTER SYSTEM SET primary_conninfo = ''")
            await sql(self._copy.url, "SELECT pg_reload_conf()")

    async def replace_primary(self):
        lost, copy = self.primary, self._copy
        await lost.crash()
        await (copy.restore() if isinstance(copy, Backup) else copy.promote())
        self.primary = copy
        for link in self.links:
            link.target = ("127.0.0.1", copy.port)
        await asyncio.to_thread(shutil.rmtree, lost.data)


class Shards:
    """A Citus cluster. Only the way to its coordinator has links: workers are reached directly."""

    def __init__(self, cluster, seed):
        self.cluster, self.url, self.links = cluster, cluster.url, []
        self._random = random.Random(f"shards {seed}")

    async def kill_coordinator(self):
        await self._kill(self.cluster.coordinator)

    async def kill_worker(self):
        await self._kill(self._random.choice(self.cluster.workers))

    async def freeze_worker(self):
        with self._random.choice(self.cluster.workers).frozen():
            await asyncio.sleep(timing.LONGEST_FAULT_S)

    async def add_worker(self):
        """The first time only. Each time, the newest worker is given a shard."""
        if len(self.cluster.workers) == _CITUS_WORKERS:
            await self.cluster.add_worker()
        await self.cluster.move_shard(to=self.cluster.workers[-1], chance=self._random)

    async def move_shard(self):
        mode = self._random.choice(["force_logical", "block_writes"])
        await self.cluster.move_shard(mode=mode, chance=self._random)

    @staticmethod
    async def _kill(node):
        await node.crash()
        await asyncio.sleep(timing.SHORTEST_FAULT_S)
        await node.start()


@dataclass
class Stage:
    postgres: Postgres | LossyPostgres | Shards
    bank: Bank
    shop: Shop
    nodes: list[Node]
    callers: Callers


@contextlib.asynccontextmanager
async def set_up(options):
    async with contextlib.AsyncExitStack() as cleanup:
        enter = cleanup.enter_async_context
        if options.citus:
            cluster = Citus(workers=_CITUS_WORKERS, distributed=False, **_POSTGRES)
            postgres = Shards(await enter(cluster), options.seed)
        elif options.lossy:
            # No server here survives a crash, and syncing each new copy would take most of a fault.
            postgres = LossyPostgres(await enter(Cluster(**_POSTGRES, fsync="off")), enter)
        else:
            postgres = Postgres(await enter(Cluster(steppable_clock=True, **_POSTGRES)))
            await postgres.add_standby()
        bank, shop = await enter(Bank(options.seed)), await enter(Shop())
        nodes = []
        for number in range(PROXIES):
            to_database = await enter(Link.to_database(postgres.url))
            to_bank = await enter(Link(("127.0.0.1", bank.port)))
            # The last one starts with an edited file, so that the proxies disagree from the outset.
            scheme = int(number == PROXIES - 1 and not options.one_scheme)
            command = (number == RELEASE_2 or options.release_2) and options.release_2_command
            fields = _configuration(options, shop, KEY_SCHEMES[scheme], is_release_2=bool(command))
            if number == _WAITING:
                fields["defaults"] = {"wait": None}
            # The lossy mode breaks no link to the bank, and is faster without the relay.
            upstream = f"http://127.0.0.1:{bank.port}" if options.lossy else to_bank.url
            proxy = PipedProxy(upstream, to_database.url, command=command or COMMAND, **fields)
            cleanup.push_async_callback(proxy.close)
            postgres.links.append(to_database)
            nodes.append(Node(number, proxy, to_database, to_bank, scheme))
        first = nodes[RELEASE_2].proxy  # It sets the database up, and the others migrate it.
        if options.citus:
            ran = await first.cli("migrate", "--distribute")
            assert ran.returncode == 0, ran.stderr
        await first.start()
        await asyncio.gather(*(node.proxy.start() for node in nodes if not node.proxy.process))
        proxies = [node.proxy for node in nodes]
        callers = Callers(proxies, options.seed, probes=options.settles, no_uuids=options.no_uuids)
        cleanup.callback(callers.close)
        yield Stage(postgres, bank, shop, nodes, callers)


def _configuration(options, shop, scheme, *, is_release_2):
    route = {
        "path": "/payments",
        "mode": "off" if options.unprotected else "enforce",
        "timeout": _duration(timing.TIMEOUT_S),
        "deadline": _duration(timing.DEADLINE_S),
        **scheme,
    }
    # Under one key scheme, a crash can leave an unsent claim beside the record of another token.
    # Release 2 knows no accounts, so its probe would complete that claim with the other's payment.
    leaves_probes_to_others = is_release_2 and options.one_scheme and not options.release_2
    if options.probes and not leaves_probes_to_others:
        path = "/status/{key}"
        if options.has_bad_probe:
            path = "/statuses/{key}" if options.wrong_probe else "/unfiltered/{key}"
        absent_after = _duration(timing.ABSENT_AFTER_S)
        route["probe"] = {"path": path, "status": 201, "absent_after": absent_after}
    if is_release_2:
        # Its file has no `edition`. Without these it would charge twice by design: after a 500,
        # under a refreshed token, and on the word of a wrong probe.
        route |= {"doubt_statuses": ["server_errors"], "unique_keys": "uuids"}
        if "probe" in route:
            route["probe"]["control"] = True
    notify = [{"url": f"http://127.0.0.1:{shop.port}/events", "secret": SECRET}]
    return {
        "workers": options.workers,
        "limits": {"in_flight": 256},  # so that a burst is shed
        "notify": None if options.lossy else notify,  # queued events are lost with other commits
        "database": {
            "lease": _duration(timing.LEASE_S),
            "timeout": _duration(timing.DATABASE_TIMEOUT_S),
        },
        "routes": [route],
    }


def _duration(seconds):
    return f"{round(seconds * 1000)}ms"
