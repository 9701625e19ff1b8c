"""Forwarding a claimed request, once, and recording how it ended.

An attempt is a task of its own. Its caller may time out or hang up; the attempt goes on.

A success that arrives after its doubt was decided otherwise: the sign of a second charge.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial

from proxy.bodies import replays
from proxy.core.records import AttemptResult, Claim, Record
from proxy.core.transitions import Event
from proxy.deadlines import Deadlines
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import Forwarder, GuardedRequest, Reply
from proxy.errors import NotSent, Overloaded, ResponseLost
from proxy.messages import Response
from proxy.store import Store, Unavailable
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

# A waiter on another worker's attempt looks again after a quarter of its wait so far.
_MIN_POLL_S, _MAX_POLL_S = 0.02, 0.25
_LOCAL_POLL_S = 1.0  # only to notice that the waiter has left


class Attempts:
    """This worker's open attempts."""

    def __init__(self, store: Store, judge: BodyInspector) -> None:
        self.store, self.judge, self.loop = store, judge, asyncio.get_running_loop()
        self.open: set[Attempt] = set()
        self.by_record: dict[bytes, Attempt] = {}
        self.deadlines = Deadlines(Attempt.look_at_clock)
        self.are_cut_short = False

    def forward(
        self, call: GuardedRequest, line: Forwarder, claim: Claim, claimed_at: float
    ) -> asyncio.Future[Reply]:
        if line.has_caller_left:  # nobody would learn of this payment
            self.store.attempts.disown(claim)
            raise Overloaded("caller_left")
        return Attempt(self, call, line, claim, claimed_at).for_caller

    async def wait_for(self, call: GuardedRequest, record: Record, since: float) -> bool:
        """Sleeps until the record is worth another look. False if the route's `wait` is over."""
        waited_s = time.monotonic() - since
        left_s = call.rule.wait - waited_s
        if left_s <= 0 or not call.reservation.may_stay:
            return False
        if attempt := self.by_record.get(record.id):
            await asyncio.wait([attempt.task], timeout=min(left_s, _LOCAL_POLL_S))
        else:
            await asyncio.sleep(min(left_s, max(waited_s / 4, _MIN_POLL_S), _MAX_POLL_S))
        return True

    def cut_short(self) -> None:
        """Stop listening to the backend, and send it nothing more."""
        self.are_cut_short = True
        for attempt in self.open:
            attempt.cut_short()


class Attempt:
    def __init__(
        self,
        attempts: Attempts,
        call: GuardedRequest,
        line: Forwarder,
        claim: Claim,
        claimed_at: float,
    ) -> None:
        self._attempts, self._call, self._line, self._claim = attempts, call, line, claim
        self._answer_by = answer_by = claimed_at + call.rule.timeout
        self._not_after = not_after = claimed_at + claim.policy.deadline_s
        self._is_listening = self._is_cut_short = False
        self.for_caller: asyncio.Future[Reply] = attempts.loop.create_future()
        attempts.deadlines.set(self, min(answer_by, not_after))
        attempts.store.attempts.hold(claim)
        attempts.open.add(self)
        attempts.by_record[claim.id] = self
        call.reservation.retain()
        self.task = attempts.loop.create_task(self._run())

    def look_at_clock(self) -> None:
        """The caller's timeout or the deadline has passed. Either may come first."""
        now = time.monotonic()
        if now >= self._answer_by:
            self._tell(Reply("upstream_timeout", self._claim.attempt))
        if now >= self._not_after:
            self.cut_short()
        if now < (last := max(self._answer_by, self._not_after)):
            self._attempts.deadlines.set(self, last)

    def cut_short(self) -> None:
        if self._is_listening and not self._is_cut_short:
            self._is_cut_short = True
            self.task.cancel()

    async def _run(self) -> None:
        attempts, claim, store = self._attempts, self._claim, self._attempts.store
        try:
            ending, reply = await self._obtain()
            attempts.deadlines.due.pop(self, None)
            is_late = self.for_caller.done()
            if is_late and reply.response and reply.response.rest:
                reply.response.rest.close()
            # The caller waits for the commit, but not through an outage: the answer is theirs.
            try:
                with self._call.trace.span("record"):
                    was_ours = await store.attempts.end(ending, partial(self._tell, reply))
            finally:
                self._tell(reply)
            if ending.event is Event.LOSE_TRACK and was_ours:
                log.warning("a key is in doubt", **self._names(), cause=ending.reason)
                await store.events.try_to_announce(claim.id)
            elif is_late and was_ours:
                log.info("recorded a late outcome", **self._names(), status=ending.status)
            elif ending.event is Event.SUCCEED and not was_ours:
                await report_if_released(store, ending)
        finally:
            self._call.reservation.release()
            attempts.open.remove(self)
            if attempts.by_record.get(claim.id) is self:
                del attempts.by_record[claim.id]

    async def _obtain(self) -> tuple[AttemptResult, Reply]:
        """Whatever happens, an ending. Only proof that nothing was sent frees the key unheard."""
        call, claim, receive, is_unsent = self._call, self._claim, None, False
        started, self._is_listening = time.monotonic(), True
        try:
            try:
                if self._attempts.are_cut_short:
                    raise NotSent("the proxy is shutting down")
                with call.trace.span("forward") as traceparent:
                    try:
                        receive = await self._line.send(claim.attempt, traceparent, self._not_after)
                        response = await receive()
                    except asyncio.CancelledError:
                        if self._is_cut_short and not self.task.uncancel():
                            raise TimeoutError from None
                        raise
            finally:
                self._is_listening = False
                metrics.upstream_duration(claim.route).observe(time.monotonic() - started)
            event = await self._attempts.judge.classify(
                call, response, is_whole=response.rest is None
            )
            return self._ending(event, response), Reply("forwarded", claim.attempt, response)
        except NotSent as error:
            code, cause, is_unsent = "upstream_unreachable", str(error), True
        except ResponseLost as error:
            code, cause = "upstream_failed", str(error)
        except TimeoutError:
            is_unsent = receive is None  # it was still connecting: nothing waits after the write
            code, cause = "upstream_timeout", "the backend had not answered by the deadline"
            if self._attempts.are_cut_short:
                cause = "the proxy shut down before the backend answered"
        except Exception as error:
            log.error("an attempt failed unexpectedly", error=describe(error))
            code, cause = "upstream_failed", "the proxy failed while it waited for the answer"
        if is_unsent:
            log.warning("the backend is unreachable", **self._names(), cause=cause)
            return AttemptResult(claim, Event.NO_EFFECT), Reply(
                "upstream_unreachable", claim.attempt
            )
        return AttemptResult(claim, Event.LOSE_TRACK, cause), Reply(code, claim.attempt)

    def _ending(self, event: Event, response: Response) -> AttemptResult:
        status = response.status
        if event is Event.SUCCEED and response.rest is None:
            stored = replays.to_store(response, self._call.request.accept_encoding)
            return AttemptResult(self._claim, event, "", status, stored)
        reason = f"the backend answered {status}" if event is Event.LOSE_TRACK else ""
        return AttemptResult(self._claim, event, reason, status)

    def _tell(self, reply: Reply) -> None:
        if not self.for_caller.done():
            self.for_caller.set_result(reply)

    def _names(self) -> dict[str, str]:
        return {"route": self._claim.route, "key": self._claim.key, "attempt": self._claim.attempt}


_RETRY_PAUSE_S = 0.25

_RELEASED = "the key had been released"


async def report_if_released(store: Store, success: AttemptResult) -> None:
    """For a success that its owner could not record, because the record was no longer its own."""
    claim, status = success.claim, success.status or 0
    while True:
        with suppress(Unavailable, Overloaded):
            if (after := await _contradicted(store, claim, status)) is None:
                return
            await store.decisions.audit_late_success(claim, status, after)
            break
        await asyncio.sleep(_RETRY_PAUSE_S)
    metrics.LATE_SUCCESSES.inc()
    what = "had been released" if after == _RELEASED else "had been decided otherwise"
    log.error(
        f"late success: the backend acted on a key that {what}; look for a second charge",
        route=claim.route,
        key=claim.key,
        attempt=claim.attempt,
        status=status,
    )


async def _contradicted(store: Store, claim: Claim, status: int) -> str | None:
    """What had happened that this success proves wrong, if anything."""
    if noted := await store.decisions.note_late_success(claim, status):
        stored, was_reopened = noted
        if stored is None:
            return "its record had been reopened" if was_reopened else None
        return f"{stored} had been stored" if status < 400 <= stored else None
    record = await store.records.read(claim.id)
    is_taken_over = record is not None and record.attempts > 1 and claim.policy.on_doubt == "retry"
    return None if is_taken_over else _RELEASED
