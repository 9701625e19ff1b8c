"""What this process owes for the keys that it claimed: renewals, and an ending for each."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

from proxy.core.records import AttemptResult, Claim
from proxy.core.transitions import Event, ending
from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS, Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.failures import Contended, Overdue, Rejected
from proxy.store.health import Health
from proxy.store.vault import Vault
from proxy.telemetry.logs import log

SQL = statements.load("owners")

RETRY_PAUSE_S = 0.25

# A claim that was sent but not acknowledged can land long after a first clean-up found nothing.
# One that lands later than this, or is pushed out of memory, ends in doubt, which is safe.
_WATCH_UNCERTAIN_S = 600
_MAX_UNCERTAIN = 10_000

# An answer this large travels alone, so that no batch waits for it. So does a smaller one whose
# batch has failed, in case the link is too slow for them together.
BULKY_BYTES = 256 * 1024
_SMALL_BYTES = 16 * 1024
_BULKY_CONNECTIONS = 2
_TIMEOUTS_FOR_A_BULKY_ANSWER = (1, 2, 4)

_RETRY_HAD_NO_EFFECT = "a retry had no effect; the attempt before it may have"


class Attempts:
    def __init__(self, database: Nodes, vault: Vault, health: Health) -> None:
        self._database, self._vault, self._health = database, vault, health
        self._lease_s = database.lease_s
        self._leases: dict[str, tuple[Claim, float]] = {}  # by attempt, with when it was won
        self._uncertain: dict[str, tuple[Claim, float | None]] = {}  # with when to stop looking
        self._bulky_turns: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_BULKY_CONNECTIONS)
        )

    def hold(self, claim: Claim) -> None:
        """Renew this claim's lease until `end`."""
        self._leases[claim.attempt] = (claim, time.monotonic())

    async def end(
        self, last_word: AttemptResult, overdue: Callable[[], None] | None = None
    ) -> bool:
        """Record the ending, however long that takes. False if it changed no record.

        `overdue` is called once it has taken the database's timeout.
        """
        began, claim, timer = time.monotonic(), last_word.claim, None
        size = len(last_word.response.body) if last_word.response else 0
        try:
            if size < BULKY_BYTES:
                try:
                    return await self._endings.of(claim.id).submit(last_word, size)
                except Unavailable:  # which it raises within the timeout
                    pass
            if overdue:
                left_s = began + self._database.timeout_s - time.monotonic()
                timer = asyncio.get_running_loop().call_later(left_s, overdue)
            return await self._insist(last_word, size)
        finally:
            if timer:
                timer.cancel()
            self._leases.pop(claim.attempt, None)

    async def end_once(self, last_word: AttemptResult) -> bool:
        """As `end`, but one try, for a claim that was never held."""
        return await self._endings.of(last_word.claim.id).submit(last_word)

    def disown(self, claim: Claim) -> None:
        """Give back a claim on which nothing was sent, whether or not it was committed."""
        if len(self._uncertain) >= _MAX_UNCERTAIN:
            del self._uncertain[next(iter(self._uncertain))]
        self._uncertain[claim.attempt] = (claim, None)

    async def keep_renewing(self) -> None:
        await self._database.for_each_node(self._keep_renewing_on)

    async def _keep_renewing_on(self, node: int) -> None:
        pause_s = self._lease_s / 4
        while True:
            await asyncio.sleep(pause_s)
            # Most attempts end long before their lease does, and are never renewed.
            won_before = time.monotonic() - self._lease_s / 8
            due = [claim for claim, won_at in self._leases.values() if won_at < won_before]
            due = [claim for claim in due if self._database.node_of(claim.id) == node]
            pause_s = self._lease_s / 4
            try:
                for start in range(0, len(due), MAX_ROWS):
                    await self.renew(due[start : start + MAX_ROWS])
            except Unavailable:
                pause_s = min(pause_s, RETRY_PAUSE_S)

    async def renew(self, claims: list[Claim]) -> set[str]:
        """The attempts whose leases were renewed."""
        claims = sorted(claims, key=lambda claim: claim.id)
        statement = SQL["renew_if_owned"](
            id=[each.id for each in claims],
            attempt=[each.attempt for each in claims],
            doubt_ttl_s=[each.policy.doubt_ttl_s for each in claims],
            lease_s=self._lease_s,
        )
        try:
            renewed = await self._database.fetch_at_once(*statement)
        except Rejected:
            if len(claims) == 1:
                return set()
            half = len(claims) // 2
            return await self.renew(claims[:half]) | await self.renew(claims[half:])
        return {attempt for (attempt,) in renewed}

    async def keep_giving_back(self) -> None:
        async def keep_on(node: int) -> None:
            while True:
                await asyncio.sleep(RETRY_PAUSE_S)
                await self.give_back(MAX_ROWS, node)

        await self._database.for_each_node(keep_on)

    async def give_back(self, limit: int = _MAX_UNCERTAIN, node: int | None = None) -> None:
        """One more try for uncertain claims, each in its turn."""
        node_of, uncertain = self._database.node_of, self._uncertain.values()
        its_own = (each for each in uncertain if node in (None, node_of(each[0].id)))
        turn = list(islice(its_own, limit))
        results = await asyncio.gather(
            *(self.end_once(AttemptResult(claim, Event.NO_EFFECT)) for claim, _ in turn),
            return_exceptions=True,
        )
        now = time.monotonic()
        for (claim, until), result in zip(turn, results, strict=True):
            if self._uncertain.pop(claim.attempt, None) is None or result is True:
                continue
            if result is False:  # a try that did not reach the database does not count
                until = until or now + _WATCH_UNCERTAIN_S
                if until <= now:
                    continue
            self._uncertain[claim.attempt] = (claim, until)

    async def _insist(self, last_word: AttemptResult, size: int) -> bool:
        """An answer that the database will not take is left out, and its key stays taken."""
        claim, patience = last_word.claim, list(_TIMEOUTS_FOR_A_BULKY_ANSWER)
        while patience:
            try:
                if size < _SMALL_BYTES:
                    return await self._endings.of(claim.id).submit(last_word, size)
                statement = self._statement_for(Event.SUCCEED, [last_word])
                limit_s = patience[0] * self._database.timeout_s
                return bool(await self.fetch_bulky(claim.id, statement, limit_s))
            except Contended:
                pass
            except (Rejected, MemoryError):
                break
            except Overdue:
                if await self._health.takes_writes(claim.id):  # so it is no outage
                    del patience[0]
            except Unavailable:
                pass
            await asyncio.sleep(RETRY_PAUSE_S)
        if last_word.response is None:
            return False  # it will never be taken; the lease lapses into doubt
        log.error("an answer could not be stored", route=claim.route, key=claim.key, bytes=size)
        return await self._insist(last_word._replace(response=None), 0)

    async def fetch_bulky(
        self, record_id: bytes, statement: tuple[Any, ...], timeout_s: float
    ) -> list[Row]:
        turns = self._bulky_turns[self._database.node_of(record_id)]
        try:
            async with asyncio.timeout(timeout_s):
                await turns.acquire()
        except TimeoutError:
            raise Unavailable("other large answers are ahead of it") from None
        try:
            return await self._database.fetch_at_once(
                *statement, timeout_s=timeout_s, is_bulky=True
            )
        finally:
            turns.release()

    @cached_property
    def _endings(self) -> Batchers[AttemptResult, bool]:
        return Batchers(self._database, self._write_endings)

    async def _write_endings(self, endings: list[AttemptResult]) -> list[bool]:
        by_event: dict[Event, list[AttemptResult]] = {}
        for each in sorted(endings, key=lambda each: each.claim.id):
            by_event.setdefault(ending(each.event, is_retry=each.claim.is_retry), []).append(each)
        changed = set()
        for event, batch in by_event.items():
            written = await self._database.fetch_at_once(*self._statement_for(event, batch))
            changed.update([attempt for (attempt,) in written])
        return [each.claim.attempt in changed for each in endings]

    def _statement_for(self, event: Event, endings: list[AttemptResult]) -> tuple[Any, ...]:
        claims = [each.claim for each in endings]
        ids, attempts = [each.id for each in claims], [each.attempt for each in claims]
        if event is Event.SUCCEED:
            return SQL["complete_if_owned"](
                id=ids,
                attempt=attempts,
                status=[each.status for each in endings],
                answer=[sealed_answer(self._vault, each) for each in endings],
                ttl_s=[each.policy.ttl_s for each in claims],
            )
        if event is Event.LOSE_TRACK:
            return SQL["doubt_if_owned"](
                id=ids,
                attempt=attempts,
                reason=[each.reason or _RETRY_HAD_NO_EFFECT for each in endings],
                doubt_ttl_s=[each.policy.doubt_ttl_s for each in claims],
            )
        return SQL["release_if_owned"](id=ids, attempt=attempts)


def sealed_answer(vault: Vault, last_word: AttemptResult) -> bytes | None:
    claim, answer = last_word.claim, last_word.response
    return vault.seal_answer(claim.id, claim.attempt, answer) if answer else None
