"""A backend and a Postgres, and the contenders that are started before them."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks.harness import judge, payment, servers
from benchmarks.harness.processes import BenchError, serving
from tests import rig
from tests.rig import release

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / ".bench"
PEERS_PYTHON = RESULTS / "peers/bin/python"
_SEEDING_CALLERS = 16
_TOKENS = 100
_FIELDS = {
    "routes": [
        {"name": "payments", "path": payment.GUARDED_PATH},
        {"name": "quotes", "path": payment.UNGUARDED_PATH, "mode": "off"},
    ],
}
_EARLIER_SCHEME = {"scope": ["header:Authorization", "header:Host"], "namespace": "header:Host"}
_USUAL_POOL_SIZE = 20  # idemkit's own default


@dataclass
class Contender:
    name: str
    port: int
    pid: int
    store_pid: int | None = None
    database_url: str | None = None  # if its store is Postgres
    stored_keys: int = 0  # how many of the stored series it can replay
    callers: tuple[str, ...] = (payment.CALLER,)  # values of Authorization, used in turn
    proxy: rig.Proxy | None = None  # if it is a release of this proxy

    async def reload(self, **fields):
        line = await self.proxy.reconfigure(**fields)
        if not line["event"].startswith("reloaded"):
            raise BenchError(f"{self.name} refused a reload: {line}")
        return line


class Stage:
    def __init__(self, options, **postgres_settings):
        self.options = options
        self.postgres = servers.Postgres(**postgres_settings)
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as cleanup:
            await cleanup.enter_async_context(self.postgres)
            self.backend = await cleanup.enter_async_context(servers.backend())
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    @contextlib.asynccontextmanager
    async def for_a_while(self):
        """Contenders that start in this block end with it."""
        lasting = self._cleanup
        try:
            async with contextlib.AsyncExitStack() as self._cleanup:
                yield
        finally:
            self._cleanup = lasting

    async def proxy(self, name=judge.PROXY, database_url=None, **fields):
        """With the defaults and one guarded route. It logs each request, to a file."""
        url, fields = database_url or await self.postgres.new_database(), {**_FIELDS, **fields}
        proxy = await self._cleanup.enter_async_context(rig.Proxy(self.backend.url, url, **fields))
        return Contender(name, proxy.port, proxy.process.pid, self.postgres.pid, url, proxy=proxy)

    async def release_2(self, **fields):
        """With `edition: 2`, which gives it the defaults that this release has."""
        try:
            command = release.command(2)
        except release.NoHistory as error:
            raise BenchError(f"release 2 cannot be measured: {error}") from None
        return await self.proxy(judge.RELEASE_2, command=command, edition=2, **fields)

    async def changing(self, **fields):
        """Just after a change of key scheme that gives every key another id."""
        contender = await self.proxy(judge.CHANGING, defaults=_EARLIER_SCHEME, **fields)
        await contender.reload(defaults=None)
        return contender

    async def with_jwt(self):
        """Its callers have RS256 tokens, and use each many times."""
        key = rsa.generate_private_key(65537, 2048)
        public = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
        keys = self._cleanup.enter_context(rig.open_folder()) / "keys.json"
        keys.write_text(json.dumps({"keys": [{**public, "kid": "1"}]}))
        rule = {"jwt": {"jwks_file": keys, "audience": "payments"}, "scope": "jwt:sub"}
        contender = await self.proxy(judge.WITH_JWT, defaults=rule)
        claims = {"aud": "payments", "exp": int(time.time()) + 86400}
        contender.callers = tuple(
            "Bearer " + jwt.encode({**claims, "sub": f"shop-{number}"}, key, "RS256", {"kid": "1"})
            for number in range(_TOKENS)
        )
        return contender

    async def nginx(self):
        started = servers.plain_proxy(self.backend)
        return Contender(judge.NGINX, *await self._cleanup.enter_async_context(started))

    async def bare(self):
        return Contender(judge.BARE, *await self._peer("bare.py"))

    async def idemkit_postgres(self, pool_size=None):
        pool_size = pool_size or self.options.peer_pool or _USUAL_POOL_SIZE
        url = await self.postgres.new_database()
        port, pid = await self._peer("with_idemkit.py", url, pool_size)
        return Contender(judge.ON_POSTGRES, port, pid, self.postgres.pid, url)

    async def idemkit_redis(self):
        url, redis_pid = await self._cleanup.enter_async_context(servers.redis())
        return Contender(judge.ON_REDIS, *await self._peer("with_idemkit.py", url, 0), redis_pid)

    async def seed(self, contender, count):
        """Makes the payments that will be replayed."""
        await self.pay(contender, payment.STORED_SERIES, count)
        contender.stored_keys = count

    async def pay(self, contender, series, count, bodies=(payment.BODY,)):
        """The first payments of a series, as load.lua would send them."""
        numbers, callers = iter(range(count)), contender.callers

        async def keep_paying():
            for number in numbers:
                key = payment.KEY % (series, number)
                headers = {
                    "Authorization": callers[number % len(callers)],
                    "Content-Type": "application/json",
                    "Idempotency-Key": key,
                }
                body = bodies[number % len(bodies)].replace(payment.PLACE_OF_KEY, key).encode()
                reply = await rig.request(
                    contender.port, "POST", payment.GUARDED_PATH, headers, body
                )
                if reply.status != payment.STATUS:
                    raise BenchError(f"{contender.name} answered {reply.status}: {reply.body}")

        await asyncio.gather(*(keep_paying() for _ in range(_SEEDING_CALLERS)))

    async def _peer(self, script, *arguments):
        port = rig.free_port()
        command = [PEERS_PYTHON, ROOT / "benchmarks/peers" / script, port, self.backend.url]
        return port, await self._cleanup.enter_async_context(serving(port, *command, *arguments))
