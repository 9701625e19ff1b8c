"""The order of events: payments among faults, a wait for calm, and then every key once more."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest

from tests.drill import doubts, faults, judge
from tests.drill.stage import RELEASE_2, set_up
from tests.drill.timing import PATIENCE_S

_MAX_OPEN_PAYMENTS = 1000  # so that an outage slows the callers down, as it would a shop
_MAX_OPEN_IF_LOSSY = 400  # or retries during the many pauses would cost more than the payments
_HARMLESS_LAG_S = 0.005
_ASKING_AGAIN_AT_ONCE = 200
_PROGRESS_EVERY_S = 5
_LOAD_AFTER_A_LAG_S = 1.0
_LOSSY_ERRORS = ("the database lost commits", "commits are not durable: Postgres runs with fsync")


@dataclass
class Result:
    payments: list
    ledger: dict
    slowest_charge_s: float
    faults: list
    doubts: doubts.Doubts
    announced: int
    scheme_changes: int
    served_by_release_2: int
    losses_noticed: int
    violations: dict
    complaints: list[str]  # whatever else fails the drill
    logs: list[str]
    seconds: float

    @property
    def passed(self):
        return not self.complaints and not any(self.violations.values())


async def run(options):
    async with set_up(options) as stage:
        return await Drill(stage, options).run()


async def _rest(seconds):
    """Longer on a busy machine: a backlog in the drill's own relays would drown out the faults."""
    began = time.monotonic()
    await asyncio.sleep(seconds)
    lag_s = time.monotonic() - began - seconds
    if lag_s > _HARMLESS_LAG_S:
        await asyncio.sleep(min(8 * (lag_s - _HARMLESS_LAG_S), 1))


class Drill:
    def __init__(self, stage, options):
        self.stage, self.options = stage, options
        self.callers = stage.callers
        if options.lossy:
            self.faults = faults.plan_losses(options.faults, options.seed)
        else:
            kinds = faults.kinds_for(
                citus=options.citus, unprotected=options.unprotected, release_2=options.release_2
            )
            self.faults = faults.plan(options.faults, options.seed, kinds)
        self.complaints = []
        self.phase = "paying"
        self._room = asyncio.Semaphore(_MAX_OPEN_IF_LOSSY if options.lossy else _MAX_OPEN_PAYMENTS)
        self._began = time.monotonic()

    async def run(self):
        if not self.options.citus:  # which takes no trigger
            await doubts.start_timing(self.stage.postgres.url)
        progress = asyncio.create_task(self._show_progress())
        try:
            await (self._pay_among_losses() if self.options.lossy else self._pay_among_faults())
            await self._wait_for_calm()
            if not self.options.unprotected:  # there, it would only charge everyone again
                await self._ask_again()
                if not self.options.lossy:  # which sends none
                    await self._wait_for_events()
        finally:
            progress.cancel()
        return await self._result()

    async def _pay_among_faults(self):
        """Each fault strikes in the middle of its own share of the payments."""
        busy = defaultdict(asyncio.Lock)
        async with asyncio.TaskGroup() as tasks:
            for number, fault in enumerate(self.faults):
                await busy[fault.target].acquire()
                await self._start_payments(tasks, (number + 0.4) / len(self.faults))
                strike = tasks.create_task(self._strike(fault))
                strike.add_done_callback(lambda _, lock=busy[fault.target]: lock.release())
                await self._start_payments(tasks, (number + 1) / len(self.faults))
            await self._start_payments(tasks, 1)

    async def _pay_among_losses(self):
        """Each share of the payments starts with its fault's lag, and is paced to outlast it."""

        async def strike_and_prepare(fault, following):
            await self._strike(fault)
            await prepare(following)

        async def prepare(fault):
            """The next copy is made while the load goes on, mostly during the proxies' pause."""
            if fault:
                await self.stage.postgres.prepare(backup=fault.kind is faults.RESTORE)
            await asyncio.gather(*(node.proxy.ready() for node in self.stage.nodes))

        count = len(self.faults)
        await prepare(self.faults[0])
        async with asyncio.TaskGroup() as tasks:
            for number, (fault, following) in enumerate(zip_longest(self.faults, self.faults[1:])):
                strike = tasks.create_task(strike_and_prepare(fault, following))
                rate = self.options.payments / count / (fault.seconds + _LOAD_AFTER_A_LAG_S)
                await self._start_payments(tasks, (number + 1) / count, max_rate=rate)
                await strike

    async def _start_payments(self, tasks, up_to_share, max_rate=math.inf):
        while (started := len(self.callers.payments)) < self.options.payments * up_to_share:
            await self._room.acquire()
            paying = tasks.create_task(self.callers.pay(self.callers.new_payment()))
            paying.add_done_callback(lambda _: self._room.release())
            if started % self.options.burst == 0:
                await _rest(self.options.burst / min(self.options.rate, max_rate))

    async def _strike(self, fault):
        self._check_that_proxies_live(fault.target)
        fault.began_at = time.time()
        try:
            fault.hit = await fault.kind.run(self.stage, fault)
        except AssertionError as error:  # the rig's way to say that a wait ran out
            self.complaints.append(f"the fault '{fault.kind.name}' failed: {error}")
        fault.ended_at = time.time()

    async def _wait_for_calm(self):
        """Nobody retries now, so only owners and background probes can close a record."""
        self.phase = "waiting for open records"
        url, give_up = self.stage.postgres.url, time.monotonic() + PATIENCE_S
        while (
            keys := await doubts.open_keys(url, doubtful_too=self.options.settles)
        ) or self.stage.bank.in_flight.total():
            if time.monotonic() > give_up:
                self.complaints.append(f"{len(keys)} records stayed open: {sorted(keys)[:5]}")
                return
            await asyncio.sleep(0.25)

    async def _ask_again(self):
        self.phase = "asking for every key again"
        payments = iter(self.callers.payments)

        async def ask():
            for payment in payments:
                await self.callers.ask_again(payment)

        await asyncio.gather(*(ask() for _ in range(_ASKING_AGAIN_AT_ONCE)))

    async def _wait_for_events(self):
        self.phase = "waiting for events"
        url, give_up = self.stage.postgres.url, time.monotonic() + PATIENCE_S
        shop, decided = self.stage.shop, await doubts.decided_keys(url)
        while keys := (shop.still_open() - await doubts.open_keys(url)) | (
            decided - {key for key, _ in shop.heard("doubt.settled")}
        ):
            if time.monotonic() > give_up:
                untold = f"{len(keys)} doubts were not announced as settled: {sorted(keys)[:5]}"
                self.complaints.append(untold)
                return
            await asyncio.sleep(0.25)

    async def _result(self):
        payments, ledger = self.callers.payments, self.stage.bank.ledger
        seen = await doubts.read(self.stage.postgres.url, is_timed=not self.options.citus)
        self._check_that_proxies_live(*range(len(self.stage.nodes)))
        if missed := sum(not fault.hit for fault in self.faults):
            self.complaints.append(f"{missed} faults hit no payment")
        if late := seen.audited["late_success"]:
            self.complaints.append(f"{late} successes came after their key was released")
        if self.options.wrong_probe and seen.audited["release"]:
            self.complaints.append("a probe that finds nothing freed a key")
        if self.options.unfiltered_probe:
            if settled := seen.audited["complete"] + seen.audited["release"]:
                self.complaints.append(f"a probe that ignores its filter settled {settled} doubts")
            elif not seen.open:
                self.complaints.append("no doubt was left for the probe to get wrong")
        losses_noticed = await self._losses_noticed()
        if self.options.lossy != bool(losses_noticed):
            self.complaints.append(f"the proxies reported {losses_noticed} losses of commits")
        served_by_release_2 = self._served_by_release_2()
        if self.options.release_2_command and not served_by_release_2:
            self.complaints.append("release 2 served no payment")
        violations = judge.violations(
            payments,
            ledger,
            must_settle=self.options.settles,
            has_records=not self.options.unprotected,
        )
        logs = [node.proxy.log for node in self.stage.nodes]
        if any("Traceback" in log for log in logs):
            self.complaints.append("a proxy logged an exception that it did not expect")
        for node in self.stage.nodes:
            errors = node.proxy.logged(level="error")
            for event in {line["event"] for line in errors if not self._explains(line)}:
                self.complaints.append(f"proxy {node.number} logged an error: {event}")
        seconds = time.monotonic() - self._began
        announced = self.stage.shop.heard("doubt.opened").total()
        return Result(
            payments,
            ledger,
            self.stage.bank.slowest_charge_s,
            self.faults,
            seen,
            announced,
            sum(node.scheme_changes for node in self.stage.nodes),
            served_by_release_2,
            losses_noticed,
            violations,
            self.complaints,
            logs,
            seconds,
        )

    async def _losses_noticed(self):
        name = "idempotency_history_losses_total"
        return int(sum([await node.proxy.metric(name) for node in self.stage.nodes]))

    def _served_by_release_2(self):
        """How many payments it forwarded and answered with their receipt."""
        proxy = self.stage.nodes[RELEASE_2].proxy
        until = time.time() if proxy.is_release_2 else proxy.release_2_ended_at
        return sum(
            (answer.via, answer.outcome) == (RELEASE_2, "paid") and answer.at < until
            for payment in self.callers.payments
            for answer in payment.answers
        )

    def _explains(self, error):
        """A reload or a control may meet a cut link. What else a fault explains is a warning."""
        if self.options.has_bad_probe and "failed its control" in error["event"]:
            return True
        if self.options.lossy and error["event"].startswith(_LOSSY_ERRORS):
            return True
        return any(text in error.get("cause", "") for text in ("trying again", "not be asked"))

    def _check_that_proxies_live(self, *targets):
        for node in self.stage.nodes:
            if node.number in targets and node.proxy.process.poll() is not None:
                raise RuntimeError(
                    f"proxy {node.number} ended by itself:\n{node.proxy.log[-5000:]}"
                )

    async def _show_progress(self):
        while True:
            await asyncio.sleep(_PROGRESS_EVERY_S)
            twice = sum(len(receipts) > 1 for receipts in self.stage.bank.ledger.values())
            print(
                f"{time.monotonic() - self._began:4.0f} s"
                f"  {len(self.callers.payments):7,} payments"
                f"  {sum(fault.hit > 0 for fault in self.faults):3} faults"
                f"  {twice:,} charged twice  ({self.phase})",
                flush=True,
            )
