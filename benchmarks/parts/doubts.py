"""settling doubts and delivering events, with one proxy and with a fleet

There are four measurements:
- One proxy settles 10,000 doubts against a 50 ms status endpoint, under payments. Half are found,
  and half are freed under a control. Another 30,000 stand on a route with no probe.
- One proxy takes payments beside 8 idle ones, and 100,000 doubts whose probe's server is down.
- One proxy, and then four, work on a backlog of 100,000.
- One proxy delivers events to a receiver that hangs on none of them, and then on 2%.
"""

import asyncio
import base64
import re
import statistics
import time

from benchmarks.harness import judge, load, payment, records, report
from benchmarks.harness.servers import execute
from benchmarks.harness.stage import Stage
from tests import rig

DOUBTS, BACKLOG = 10_000, 30_000
ENDPOINT_S = 0.05
MOST_S, MOST_DELAY_S, LEAST_SHARE = 60, 2, 0.8

FLEET_BACKLOG, IDLE_PROXIES, SETTLING_PROXIES, LEAST_SPEED_UP = 100_000, 8, 4, 3
EVENTS, HANGS_ONE_IN, LEAST_DELIVERY = 20_000, 50, 0.5

_RUN_S, _RUNS_AT_REST = 3, 3
_UNKNOWN = re.compile(r"unpaid-.*|(paid|new-\d+)-\d{10,}")  # A decoy has a long number.
_SECRET = "whsec_" + base64.b64encode(b"s" * 32).decode()

# Copies of a payment that the proxy really wrote, an hour past their deadline.
_ADD = f"""
INSERT INTO {records.TABLE} (
    id, key, attempt, state, route, method, path, terms, fingerprint, origin, doubt_reason,
    claimed_at, deadline_at, lease_until
)
SELECT sha256(made.key::bytea), made.key, gen_random_uuid(), 'in_doubt', $1, method, $2, terms,
    fingerprint, origin, 'lost', now() - interval '2 h', now() - interval '1 h', now()
FROM model, (SELECT $3 || generate_series(1, $4::int) AS key) AS made"""
_LEFT = f"""
SELECT count(*) FROM {records.TABLE}
WHERE completed_at IS NULL AND route = 'payments' AND state = 'in_doubt'"""
_ANNOUNCED = "SELECT count(*) FROM idempotency_announced"
_SETTLED_RIGHTLY = """
SELECT count(*) FROM idempotency_audit
WHERE action = CASE WHEN key LIKE 'unpaid-%' THEN 'release' ELSE 'complete' END"""


class _StatusEndpoint(asyncio.Protocol):
    """Knows every key but decoys and unpaid ones. It is bare, to leave the CPU to the proxy."""

    def __init__(self, asked_at):
        self._asked_at = asked_at

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, request):
        key = request.split(b" ", 2)[1].decode().removeprefix("/")
        self._asked_at.setdefault(key, time.monotonic())
        status = b"404 Not Found" if _UNKNOWN.fullmatch(key) else b"200 OK"
        answer = b'HTTP/1.1 %b\r\nContent-Length: 8\r\n\r\n{"id":1}' % status
        asyncio.get_running_loop().call_later(ENDPOINT_S, self._answer, answer)

    def _answer(self, answer):
        if not self._transport.is_closing():
            self._transport.write(answer)


class _Receiver(asyncio.Protocol):
    """Takes events. If it hangs, it does so on the same ones each time that they are tried."""

    def __init__(self, delivered, hangs):
        self._delivered, self._hangs = delivered, hangs

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, request):
        if found := re.search(rb"webhook-id: msg_(\w+)", request, re.IGNORECASE):
            if self._hangs and int(found[1], 16) % HANGS_ONE_IN == 0:
                return
            self._delivered.add(found[1])
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


async def run(options):
    figures, verdicts = await _settling_under_payments(options)
    for name, measure in (
        ("idle_fleet", _payments_beside_an_idle_fleet),
        ("settled_per_s", _sharing_a_backlog),
        ("delivered_per_s", _delivery_to_a_hanging_receiver),
    ):
        figures[name], more = await measure(options)
        verdicts += more
    return figures, verdicts


def _probed_at(port):
    probe = {"url": f"http://127.0.0.1:{port}", "path": "/{key}"}
    return [{"name": "payments", "path": payment.GUARDED_PATH, "probe": probe}]


async def _fleet(stage, size, **fields):
    """The first of `size` proxies on a new database."""
    first = await stage.proxy(**fields)
    await stage.seed(first, 1)
    await records.keep_model(first.database_url)
    for _ in range(size - 1):
        await stage.proxy(database_url=first.database_url, **fields)
    return first


async def _add_backlog(proxy, count):
    await rig.sql(proxy.database_url, _ADD, "payments", payment.GUARDED_PATH, "paid-", count)
    await execute(proxy.database_url, f"ANALYZE {records.TABLE}")


async def _growth_per_s(collection, seconds):
    await rig.eventually(lambda: collection, MOST_S)
    before = len(collection)
    await asyncio.sleep(seconds)
    return (len(collection) - before) / seconds


async def _payments_beside_an_idle_fleet(options):
    port, runs = rig.free_port(), []
    # The probe's server hangs up on everyone. Holding the port keeps probes from any other server.
    down = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", port)
    async with down, Stage(options) as stage:
        fields = {"routes": _probed_at(port)}
        # With a receiver, the proxies also scan for doubts to announce.
        hooks = {"url": f"http://127.0.0.1:{port}", "secret": _SECRET, "events": "doubt.settled"}
        fields["notify"] = [hooks]

        async def pay(name, proxy):
            await load.measure(stage, proxy, "first", _RUN_S)  # to warm up
            for _ in range(_RUNS_AT_REST):
                run = await load.measure(stage, proxy, "first", options.seconds // _RUNS_AT_REST)
                runs.append(run | {"contender": name})
                report.progress("", runs[-1])
            return statistics.median(run["rate"] for run in runs[-_RUNS_AT_REST:])

        async with stage.for_a_while():
            alone = await pay("alone", await _fleet(stage, 1, **fields))
        proxy = await _fleet(stage, 1 + IDLE_PROXIES, **fields)
        await _add_backlog(proxy, FLEET_BACKLOG)

        async def all_are_announced():
            await asyncio.sleep(1)
            return (await rig.sql(proxy.database_url, _ANNOUNCED))[0][0] >= FLEET_BACKLOG

        await rig.eventually(all_are_announced, 5 * MOST_S)
        share = await pay("in a fleet", proxy) / alone
    name = f"payments beside {IDLE_PROXIES} idle proxies and {FLEET_BACKLOG:,} doubts"
    verdict = judge.Verdict(name, f"at least {LEAST_SHARE}x", f"{share:.2f}x", share >= LEAST_SHARE)
    return runs, [verdict, judge.soundness(runs)]


async def _sharing_a_backlog(options):
    per_s, loop = {}, asyncio.get_running_loop()
    for size in 1, SETTLING_PROXIES:
        port = rig.free_port()
        endpoint = await loop.create_server(lambda: _StatusEndpoint({}), "127.0.0.1", port)
        async with endpoint, Stage(options) as stage:
            proxy = await _fleet(stage, size, routes=_probed_at(port))
            await _add_backlog(proxy, FLEET_BACKLOG)
            await asyncio.sleep(_RUN_S)
            [[before]] = await rig.sql(proxy.database_url, _SETTLED_RIGHTLY)
            await asyncio.sleep(options.seconds)
            [[after]] = await rig.sql(proxy.database_url, _SETTLED_RIGHTLY)
            per_s[size] = (after - before) / options.seconds
    ratio = per_s[SETTLING_PROXIES] / per_s[1]
    name, seen = f"{SETTLING_PROXIES} proxies settle a backlog", f"{ratio:.2f}x of {per_s[1]:.0f}/s"
    verdict = judge.Verdict(name, f"at least {LEAST_SPEED_UP}x", seen, ratio >= LEAST_SPEED_UP)
    return per_s, [verdict]


async def _delivery_to_a_hanging_receiver(options):
    async def delivered_per_s(hangs):
        delivered, port, loop = set(), rig.free_port(), asyncio.get_running_loop()
        receiver = await loop.create_server(lambda: _Receiver(delivered, hangs), "127.0.0.1", port)
        async with receiver, Stage(options) as stage:
            notify = [{"url": f"http://127.0.0.1:{port}", "secret": _SECRET}]
            await _add_backlog(await _fleet(stage, 1, notify=notify), EVENTS)
            return await _growth_per_s(delivered, options.seconds)

    per_s = {"well": await delivered_per_s(False), "hanging": await delivered_per_s(True)}
    ratio = per_s["hanging"] / per_s["well"]
    name = f"delivery to a receiver that hangs on 1 in {HANGS_ONE_IN}"
    seen = f"{ratio:.2f}x of {per_s['well']:.0f}/s"
    return per_s, [
        judge.Verdict(name, f"at least {LEAST_DELIVERY}x", seen, ratio >= LEAST_DELIVERY)
    ]


async def _settling_under_payments(options):
    asked_at, port, loop = {}, rig.free_port(), asyncio.get_running_loop()
    endpoint = await loop.create_server(lambda: _StatusEndpoint(asked_at), "127.0.0.1", port)
    probe = {"url": f"http://127.0.0.1:{port}", "path": "/{key}", "absent_after": "10m"}
    routes = [
        {"name": "payments", "path": payment.GUARDED_PATH, "probe": probe | {"control": True}},
        {"name": "unprobed", "path": "/unprobed"},
    ]
    async with endpoint, Stage(options) as stage:
        proxy = await stage.proxy(routes=routes)
        url = proxy.database_url
        await stage.seed(proxy, 1)
        await records.keep_model(url)

        async def pay(name):
            run = await load.measure(stage, proxy, "first", _RUN_S) | {"contender": name}
            report.progress("", run)
            return run

        async def add(prefix, count):
            await rig.sql(url, _ADD, "payments", payment.GUARDED_PATH, prefix, count)

        async def delay_of_a_new_doubt(number):
            opened_at, key = time.monotonic(), f"new-{number}-"
            await add(key, 1)
            await rig.eventually(lambda: key + "1" in asked_at, MOST_S)
            return asked_at[key + "1"] - opened_at

        await pay("warm-up")
        runs = [await pay("no doubts") for _ in range(_RUNS_AT_REST)]
        await rig.sql(url, _ADD, "unprobed", "/unprobed", "backlog-", BACKLOG)

        began, delays_s = time.monotonic(), []
        await asyncio.gather(add("paid-", DOUBTS // 2), add("unpaid-", DOUBTS // 2))
        while (await rig.sql(url, _LEFT))[0][0] and time.monotonic() - began < 1.25 * MOST_S:
            run, delay_s = await asyncio.gather(
                pay("settling"), delay_of_a_new_doubt(len(delays_s))
            )
            runs.append(run)
            delays_s.append(delay_s)
        took_s = time.monotonic() - began
        [[right]] = await rig.sql(url, _SETTLED_RIGHTLY)

        await execute(url, f"DELETE FROM {records.TABLE} WHERE completed_at IS NULL")
        runs += [await pay("no doubts") for _ in range(_RUNS_AT_REST)]

    def rate(name):
        return statistics.median(run["rate"] for run in runs if run["contender"] == name)

    right, share, delay_s = (
        right - len(delays_s),
        rate("settling") / rate("no doubts"),
        max(delays_s),
    )
    report.medians(runs)
    verdicts = [
        judge.Verdict(
            f"{DOUBTS:,} doubts are settled rightly",
            f"within {MOST_S} s",
            f"{right:,} within {took_s:.0f} s",
            right == DOUBTS and took_s <= MOST_S,
        ),
        judge.Verdict(
            "a new doubt is probed",
            f"within {MOST_DELAY_S} s",
            f"{delay_s:.2f} s at worst",
            delay_s <= MOST_DELAY_S,
        ),
        judge.Verdict(
            "payments meanwhile", f"at least {LEAST_SHARE}x", f"{share:.2f}x", share >= LEAST_SHARE
        ),
        judge.soundness(runs),
    ]
    return {"runs": runs, "settled_s": took_s, "new_doubt_s": delays_s}, verdicts
