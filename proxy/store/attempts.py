"""What a worker does with the keys that it has claimed: renewing leases and recording results."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import replace

from proxy.background import Job
from proxy.core.records import AttemptResult, Claim
from proxy.core.transitions import Event, ending
from proxy.errors import Unavailable
from proxy.store import statements
from proxy.store.batcher import MAX_ROWS, Batchers
from proxy.store.citus import Nodes
from proxy.store.clock import steady_time
from proxy.store.errors import Contended, Overdue, Rejected
from proxy.store.history import History
from proxy.store.inspection import Health
from proxy.store.pause import Pause
from proxy.store.vault import Vault
from proxy.telemetry.logs import log

SQL = statements.load("attempts")

RETRY_PAUSE_S = 0.25  # Arbitrary.

# A claim that was sent but not acknowledged can be committed long after a first clean-up found
# nothing. One that arrives later than this, or that does not fit in the list, ends in doubt, which
# is safe. Both numbers are arbitrary.
_WATCH_UNCERTAIN_S = 600
_MAX_UNCERTAIN = 10_000

# A response this large is sent by itself, so that no batch waits for it. So is one above
# _SMALL_BYTES whose batch has failed, in case the network is too slow for the whole batch. The
# sizes are arbitrary.
BULKY_BYTES = 256 * 1024
_SMALL_BYTES = 16 * 1024
_BULKY_TIMEOUTS = (1, 2, 4)  # For each try, as a multiple of database.timeout.

_RETRY_HAD_NO_EFFECT = "a retry had no effect; the attempt before it may have"


class Attempts:
    def __init__(
        self, database: Nodes, vault: Vault, health: Health, pause: Pause, history: History
    ) -> None:
        self._pause, self._history = pause, history
        self._database, self._vault, self._health = database, vault, health
        self._lease_s = database.lease_s
        # Both are by attempt id. A held claim comes with the time at which it was won, and an
        # uncertain one with the time at which to stop looking for it.
        self._held: dict[str, tuple[Claim, float]] = {}
        self._uncertain: dict[str, tuple[Claim, float | None]] = {}
        self._results = Batchers(database, self._write_results)
        self._confirmations = Batchers(database, self._confirm)

    def jobs(self) -> list[Job]:
        nodes = self._database.node_numbers
        return [
            Job(self._renew_due, self._lease_s / 4, for_each=nodes),
            Job(partial(self.free_uncertain, MAX_ROWS), RETRY_PAUSE_S, rest=0, for_each=nodes),
        ]

    async def confirm(self, claim: Claim) -> bool:
        """Makes a tentative claim an ordinary one. False if it has expired meanwhile."""
        return await self._confirmations.of(claim.id).submit(claim)

    def hold(self, claim: Claim) -> None:
        """Keeps renewing this claim's lease until `end` returns."""
        self._held[claim.attempt] = (claim, time.monotonic())
        self._history.note_start(claim)

    async def end(self, result: AttemptResult, overdue: Callable[[], None] | None = None) -> bool:
        """Records the attempt's result, however long that takes. False if it changed no record.

        `overdue` is called once this has taken longer than the database's timeout.
        """
        began, claim, timer = steady_time(), result.claim, None
        size = len(result.response.body) if result.response else 0
        changes, was_recorded = self._pause.changes, False
        self._history.note_result(result)
        try:
            if size < BULKY_BYTES:
                try:
                    was_recorded = await self._results.of(claim.id).submit(result, size)
                    if was_recorded and changes == self._pause.changes:
                        return True
                except Unavailable:
                    pass  # The batcher raises within the timeout, so no timer was needed so far.
            if overdue:
                left_s = began + self._database.timeout_s - steady_time()
                timer = asyncio.get_running_loop().call_later(left_s, overdue)
            was_recorded |= await self._write_to_current_server(result, size)
            return was_recorded
        finally:
            if timer:
                timer.cancel()
            self._held.pop(claim.attempt, None)
            self._history.note_end(result, began, was_recorded)

    async def end_once(self, result: AttemptResult) -> bool:
        """Like `end`, but tries only once. It is for a claim that was never held."""
        return await self._results.of(result.claim.id).submit(result)

    def free_later(self, claim: Claim) -> None:
        """Frees, in the background, a claim that may be committed but was never forwarded."""
        if len(self._uncertain) >= _MAX_UNCERTAIN:
            del self._uncertain[next(iter(self._uncertain))]
        self._uncertain[claim.attempt] = (claim, None)

    async def _confirm(self, claims: list[Claim]) -> list[bool]:
        renewed = await self.renew(claims)  # A renewal sets the expiry by the claim's own policy.
        return [each.attempt in renewed for each in claims]

    async def _renew_due(self, node: int) -> float:
        """Returns the pause until the next round. There are four rounds to a lease."""
        # Most attempts end within an eighth of their lease, and so are never renewed.
        won_before = time.monotonic() - self._lease_s / 8
        due = [claim for claim, won_at in self._held.values() if won_at < won_before]
        due = [claim for claim in due if self._database.node_of(claim.id) == node]
        try:
            for start in range(0, len(due), MAX_ROWS):
                await self.renew(due[start : start + MAX_ROWS])
        except Unavailable:
            return min(self._lease_s / 4, RETRY_PAUSE_S)
        return self._lease_s / 4

    async def renew(self, claims: list[Claim]) -> set[str]:
        """Returns the attempts whose leases were renewed."""
        claims = sorted(claims, key=lambda claim: claim.id)
        statement = SQL["renew_if_owned"](
            ids=[each.id for each in claims],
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

    async def free_uncertain(self, limit: int = _MAX_UNCERTAIN, node: int | None = None) -> None:
        """Tries once more to free the uncertain claims that have waited longest for a try."""
        node_of, uncertain = self._database.node_of, self._uncertain.values()
        on_node = (each for each in uncertain if node in (None, node_of(each[0].id)))
        batch = list(islice(on_node, limit))
        results = await asyncio.gather(
            *(self.end_once(AttemptResult(claim, Event.NO_EFFECT)) for claim, _ in batch),
            return_exceptions=True,
        )
        now = time.monotonic()
        for (claim, until), result in zip(batch, results, strict=True):
            if self._uncertain.pop(claim.attempt, None) is None or result is True:
                continue
            if result is False:  # Only a try that reached the database starts the time limit.
                until = until or now + _WATCH_UNCERTAIN_S
                if until <= now:
                    continue
            self._uncertain[claim.attempt] = (claim, until)

    async def _write_to_current_server(self, result: AttemptResult, size: int) -> bool:
        """Writes again if the server changed meanwhile, or if the claim has yet to be put back."""
        pause, was_recorded = self._pause, False
        while True:
            node = self._database.node_of(result.claim.id)
            changes, checked = pause.changes, pause.checked.get(node)
            if await self._retry_until_written(result, size):
                was_recorded = True
                if changes == pause.changes:
                    return True
            else:
                with suppress(Unavailable):
                    if checked is None or checked == await pause.epoch_of(node):
                        return was_recorded
                    await pause.look(node)
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _retry_until_written(self, result: AttemptResult, size: int) -> bool:
        """If the database will not take the response, completes the record without it."""
        claim, timeouts = result.claim, list(_BULKY_TIMEOUTS)
        while timeouts:
            try:
                if size < _SMALL_BYTES:
                    return await self._results.of(claim.id).submit(result, size)
                statement = self._statement_for(Event.SUCCEED, [result])
                limit_s = timeouts[0] * self._database.timeout_s
                fetch = self._database.fetch_at_once
                return bool(await fetch(*statement, timeout_s=limit_s, is_bulky=True))
            except Contended:
                pass
            except (Rejected, MemoryError):
                break
            except Overdue:
                if await self._health.takes_writes(claim.id):  # An outage uses up no try.
                    del timeouts[0]
            except Unavailable:
                pass
            await asyncio.sleep(RETRY_PAUSE_S)
        if result.response is None:
            return False  # It can never be written. The lease will lapse, which leaves a doubt.
        log.error("a response could not be stored", route=claim.route, key=claim.key, bytes=size)
        return await self._retry_until_written(replace(result, response=None), 0)

    async def _write_results(self, results: list[AttemptResult]) -> list[bool]:
        by_event: dict[Event, list[AttemptResult]] = {}
        for each in sorted(results, key=lambda each: each.claim.id):
            event = ending(each.event, is_takeover=each.claim.is_takeover)
            by_event.setdefault(event, []).append(each)
        changed = set()
        for event, batch in by_event.items():
            written = await self._database.fetch_at_once(*self._statement_for(event, batch))
            changed.update([attempt for (attempt,) in written])
            if event is Event.NO_EFFECT:
                freed = (each.claim for each in batch if each.claim.attempt in changed)
                self._history.freed.extend((each.id, each.attempt) for each in freed)
        return [each.claim.attempt in changed for each in results]

    def _statement_for(self, event: Event, results: list[AttemptResult]) -> tuple[Any, ...]:
        claims = [each.claim for each in results]
        ids, attempts = [each.id for each in claims], [each.attempt for each in claims]
        if event is Event.SUCCEED:
            return SQL["complete_if_owned"](
                ids=ids,
                attempt=attempts,
                status=[each.status for each in results],
                answer=[self._vault.seal_result(each) for each in results],
                ttl_s=[each.policy.ttl_s for each in claims],
            )
        if event is Event.LOSE_TRACK:
            return SQL["doubt_if_owned"](
                ids=ids,
                attempt=attempts,
                reason=[each.reason or _RETRY_HAD_NO_EFFECT for each in results],
                doubt_ttl_s=[each.policy.doubt_ttl_s for each in claims],
            )
        return SQL["release_if_owned"](ids=ids, attempt=attempts)
