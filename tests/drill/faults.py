"""The faults. Each waits for payments in flight, strikes, repairs, and says how many it hit.

One proxy, the database and the bank each suffer one fault at a time, but theirs overlap.
"""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from signal import SIGCONT, SIGSTOP
from typing import NamedTuple

from tests.drill.bank import Bank
from tests.drill.stage import KEY_SCHEMES, PROXIES, RELEASE_2
from tests.drill.timing import (
    LONGEST_FAULT_S,
    LONGEST_LAG_S,
    PATIENCE_S,
    SHORTEST_FAULT_S,
    STEP_BACK_S,
    STEP_FORWARD_S,
)
from tests.rig import eventually

# What only these statements carry to the database: the request's path, and the bank's receipt.
_CLAIM, _COMPLETION = b"/payments", b'{"charge"'
_MISHAPS_AT_ONCE = 5
_STAMPEDE = 800
_RESTORE_EVERY = 11  # lossy faults; a restore is slower than a failover
_SLOW_PIECE_S = 0.2  # each way, so a statement takes a little under half of its time limit


async def kill(node, _seconds):
    await node.proxy.kill()
    await node.proxy.start()


async def pause(node, seconds):
    os.killpg(node.proxy.process.pid, SIGSTOP)
    await asyncio.sleep(seconds)
    os.killpg(node.proxy.process.pid, SIGCONT)


async def kill_with_answers_unrecorded(node, seconds):
    await node.to_database.cut()
    await asyncio.sleep(seconds)
    await node.proxy.kill()
    await node.to_database.mend()
    await node.proxy.start()


def cut(link_name):
    async def strike(node, seconds):
        link = getattr(node, link_name)
        await link.cut()
        await asyncio.sleep(seconds)
        await link.mend()

    return strike


def freeze(link_name):
    async def strike(node, seconds):
        link = getattr(node, link_name)
        link.freeze()
        await asyncio.sleep(seconds)
        link.thaw()

    return strike


async def slow_down(node, seconds):
    node.to_database.delay_s = _SLOW_PIECE_S
    await asyncio.sleep(seconds)
    node.to_database.delay_s = 0


async def stop_reading_the_log(node, seconds):
    node.proxy.reader.send_signal(SIGSTOP)
    await asyncio.sleep(2 * seconds)  # the pipe must fill first
    node.proxy.reader.send_signal(SIGCONT)


async def change_scheme(node, _seconds, *, by_restart=False, step=1):
    """Edits `scope` and `namespace` at one proxy, in one step. The others keep theirs."""
    proxy, [route] = node.proxy, node.proxy.config["routes"]
    node.scheme = (node.scheme + step) % len(KEY_SCHEMES)
    routes = [route | KEY_SCHEMES[node.scheme]]

    async def is_reloaded():
        """A reload is refused while the database is down."""
        return (await proxy.reconfigure(routes=routes))["event"].startswith("reloaded")

    if by_restart or proxy.is_release_2:
        await proxy.restart(routes=routes)
    else:
        await eventually(is_reloaded, PATIENCE_S)
    node.scheme_changes += 1


async def change_scheme_and_undo(node, seconds):
    await change_scheme(node, seconds)
    await asyncio.sleep(seconds)
    await change_scheme(node, seconds, step=-1)


async def stampede(stage, fault):
    return await stage.callers.stampede(fault.target, _STAMPEDE)


def step_clock(seconds):
    async def run(stage, fault):
        hit = await eventually(stage.bank.in_flight.total, PATIENCE_S)
        stage.postgres.step_clock(seconds)
        await asyncio.sleep(fault.seconds)
        return hit

    return run


def fails_with(status):
    return at_the_bank(partial(Bank.fail_after_charging, status=status))


def on_a_proxy(strike):
    async def run(stage, fault):
        hit = await eventually(lambda: stage.bank.in_flight[fault.target], PATIENCE_S)
        await strike(stage.nodes[fault.target], fault.seconds)
        return hit

    return run


def on_the_database(method):
    async def run(stage, _fault):
        hit = await eventually(stage.bank.in_flight.total, PATIENCE_S)
        await getattr(stage.postgres, method)()
        return hit

    return run


def at_the_bank(mishap):
    async def run(stage, _fault):
        mishaps = stage.bank.mishaps
        mishaps.extend([mishap] * _MISHAPS_AT_ONCE)
        await eventually(lambda: not mishaps, PATIENCE_S)
        return _MISHAPS_AT_ONCE

    return run


def lose_acknowledgement(marker):
    async def run(stage, fault):
        # A trap counts only if the server answered: it may have crashed at that very moment.
        while True:
            trap = stage.nodes[fault.target].to_database.lose_answer(marker)
            await eventually(lambda trap=trap: trap.caught, PATIENCE_S)
            with contextlib.suppress(AssertionError):
                await eventually(lambda trap=trap: trap.answered, fault.seconds)
                return 1

    return run


async def delay_a_claim(stage, fault):
    trap = stage.nodes[fault.target].to_database.hold(_CLAIM)
    await eventually(lambda: trap.caught, PATIENCE_S)
    await asyncio.sleep(fault.seconds)
    trap.released.set()
    return 1


async def lose_commits(stage, fault):
    """It hits the payments that were charged in the gap. Some others there are doubts or freed."""
    bank = stage.bank
    await stage.postgres.start_lagging()
    before = bank.charges
    bank.mishaps.extend([Bank.reset_after_charging, Bank.reset_before_charging, Bank.refuse] * 2)
    await asyncio.sleep(fault.seconds)
    await eventually(lambda: bank.charges > before, PATIENCE_S)
    hit = bank.charges - before
    await stage.postgres.replace_primary()
    return hit


class Kind(NamedTuple):
    name: str
    weight: int
    place: str
    run: Callable
    needs_records: bool = False  # a plain forwarder sends no statement to trap
    ends_release_2: bool = False


def _ending(name, weight, strike, *, needs_records=False):
    return Kind(name, weight, "proxy", on_a_proxy(strike), needs_records, ends_release_2=True)


_ANYWHERE = (
    _ending("proxy killed", 10, kill),
    _ending("proxy killed, answers unrecorded", 4, kill_with_answers_unrecorded),
    Kind("proxy paused past its lease", 12, "proxy", on_a_proxy(pause)),
    Kind("database link cut", 7, "proxy", on_a_proxy(cut("to_database"))),
    Kind("database link frozen", 7, "proxy", on_a_proxy(freeze("to_database"))),
    Kind("log not read", 4, "proxy", on_a_proxy(stop_reading_the_log)),
    Kind("burst of overload", 5, "proxy", stampede),
    _ending("key scheme changed by a reload", 5, change_scheme, needs_records=True),
    _ending(
        "key scheme changed by a restart",
        4,
        partial(change_scheme, by_restart=True),
        needs_records=True,
    ),
    _ending("key scheme changed and changed back", 4, change_scheme_and_undo, needs_records=True),
    Kind("backend link cut", 6, "proxy", on_a_proxy(cut("to_bank"))),
    Kind("backend link frozen", 6, "proxy", on_a_proxy(freeze("to_bank"))),
    Kind("backend refuses", 4, "bank", at_the_bank(Bank.refuse)),
    Kind("backend resets before charging", 4, "bank", at_the_bank(Bank.reset_before_charging)),
    Kind("backend resets after charging", 4, "bank", at_the_bank(Bank.reset_after_charging)),
    Kind("backend sends half an answer", 4, "bank", at_the_bank(Bank.answer_half)),
    Kind("backend charges, then answers 504", 4, "bank", fails_with(504)),
    Kind("backend charges, then answers 500", 4, "bank", fails_with(500)),
    Kind("backend charges, then answers 503", 4, "bank", fails_with(503)),
    Kind(
        "backend charges after the deadline", 4, "bank", at_the_bank(Bank.charge_after_the_deadline)
    ),
)
_ON_POSTGRES = (
    Kind("claim's acknowledgement lost", 6, "proxy", lose_acknowledgement(_CLAIM), True),
    Kind("answer's acknowledgement lost", 6, "proxy", lose_acknowledgement(_COMPLETION), True),
    Kind("claim delayed past its timeout", 6, "proxy", delay_a_claim, True),
    Kind("database slow", 5, "proxy", on_a_proxy(slow_down)),
    Kind("database crash", 3, "database", on_the_database("crash_and_recover")),
    Kind("database failover", 3, "database", on_the_database("fail_over")),
    Kind("database clock steps forward", 4, "database", step_clock(STEP_FORWARD_S)),
    Kind("database clock steps back", 2, "database", step_clock(-STEP_BACK_S)),
)
_ON_CITUS = (
    Kind("coordinator killed", 3, "database", on_the_database("kill_coordinator")),
    Kind("worker killed", 5, "database", on_the_database("kill_worker")),
    Kind("worker frozen", 3, "database", on_the_database("freeze_worker")),
    Kind("worker added, and given a shard", 2, "database", on_the_database("add_worker")),
    Kind("shard moved", 8, "database", on_the_database("move_shard")),
)
LOSSY_FAILOVER = Kind("lagging standby promoted", 0, "database", lose_commits)
RESTORE = Kind("base backup restored", 0, "database", lose_commits)
ALL_KINDS = (*_ANYWHERE, *_ON_POSTGRES, *_ON_CITUS, LOSSY_FAILOVER, RESTORE)


@dataclass
class Fault:
    kind: Kind
    target: int | str  # a proxy's number, "database" or "bank"
    seconds: float
    began_at: float = 0
    ended_at: float = 0
    hit: int = 0  # payments in flight when it struck


def kinds_for(*, citus=False, unprotected=False, release_2=False):
    kinds = _ANYWHERE + (_ON_CITUS if citus else _ON_POSTGRES)
    kinds = [k for k in kinds if not (release_2 and k.ends_release_2)]
    return [k for k in kinds if not (unprotected and k.needs_records)]


def plan_losses(count, seed):
    """The second fault is a restore, so that the shortest run has both kinds."""
    chance = random.Random(f"faults {seed}")
    kinds = (RESTORE if n % _RESTORE_EVERY == 1 else LOSSY_FAILOVER for n in range(count))
    return [Fault(kind, kind.place, chance.uniform(0, LONGEST_LAG_S)) for kind in kinds]


def plan(count, seed, usable):
    """Each kind once, and the rest by weight. Release 2 is not ended in the first half."""
    chance = random.Random(f"faults {seed}")
    kinds = chance.sample(usable, min(count, len(usable)))
    kinds += chance.choices(usable, [kind.weight for kind in usable], k=count - len(kinds))
    chance.shuffle(kinds)
    proxies = cycle(range(PROXIES))

    def target(number, kind):
        if kind.place != "proxy":
            return kind.place
        is_spared = kind.ends_release_2 and number < count / 2
        return next(each for each in proxies if not (is_spared and each == RELEASE_2))

    return [
        Fault(kind, target(number, kind), chance.uniform(SHORTEST_FAULT_S, LONGEST_FAULT_S))
        for number, kind in enumerate(kinds)
    ]
