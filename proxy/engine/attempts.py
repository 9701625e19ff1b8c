"""Forwarding a claimed request, once, and recording how it ended.

An attempt goes on when its caller times out or hangs up, because the backend's response is still
worth storing for the retry. It stops listening only at the route's `deadline`, or when the proxy
shuts down. So the caller may get its reply long before the attempt ends.
"""

import asyncio
import random
import time
from contextlib import suppress
from functools import partial
from typing import Any

from proxy.bodies import replays
from proxy.core.records import AttemptResult, Claim, Record
from proxy.core.transitions import Event
from proxy.deadlines import Deadlines
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import Forwarder, GuardedRequest, Reply
from proxy.errors import NoResponse, NotSent, Overloaded, Unavailable
from proxy.messages import Response
from proxy.store import Store
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

# A duplicate that waits for another worker's attempt reads the record again after a quarter of its
# wait so far, within these bounds. They are arbitrary: quick for a quick backend, and then cheap.
_MIN_POLL_S, _MAX_POLL_S = 0.02, 0.25
_LOCAL_POLL_S = 1.0  # A local attempt wakes its waiters. This only notices that one has hung up.
_RETRY_PAUSE_S = 0.25
_RELEASED = "the key had been released"


class RunningAttempts:
    """This worker's running attempts."""

    def __init__(self, store: Store, inspector: BodyInspector) -> None:
        self.store, self.inspector, self.loop = store, inspector, asyncio.get_running_loop()
        self.running: set[Attempt] = set()
        self.by_record: dict[bytes, Attempt] = {}
        self.deadlines = Deadlines(Attempt.check_deadlines)
        self.is_shutting_down = False

    async def wait_for(self, guarded: GuardedRequest, record: Record, since: float) -> bool:
        """Sleeps until the record is worth another look. False if the route's `wait` is over."""
        waited_s = time.monotonic() - since
        left_s = guarded.rule.wait - waited_s
        if left_s <= 0 or guarded.reservation.is_over_quota:
            return False
        if attempt := self.by_record.get(record.id):
            attempt.ended = attempt.ended or self.loop.create_future()
            await asyncio.wait([attempt.ended], timeout=min(left_s, _LOCAL_POLL_S))
        else:
            # Two racers that have both given their claims back must not come again in step.
            pause_s = min(max(waited_s / 4, _MIN_POLL_S), _MAX_POLL_S) * random.uniform(0.5, 1.5)
            await asyncio.sleep(min(left_s, pause_s))
        return True

    def shut_down(self) -> None:
        """Stops listening to the backend, and sends it nothing more."""
        self.is_shutting_down = True
        for attempt in self.running:
            attempt.stop_listening()


class Attempt:
    """Make it once its claim has won, and `run` it in the same task."""

    def __init__(
        self,
        attempts: RunningAttempts,
        guarded: GuardedRequest,
        forwarder: Forwarder,
        claim: Claim,
        claimed_at: float,
    ) -> None:
        self._attempts, self._guarded, self._claim = attempts, guarded, claim
        self._forwarder = forwarder
        self._timeout_at = claimed_at + guarded.rule.timeout
        self._deadline_at = claimed_at + claim.policy.deadline_s
        self._listener: asyncio.Task[Any] | None = None  # its task, while it waits for the backend
        self.ended: asyncio.Future[None] | None = None  # A duplicate that waits for it makes this.

    async def run(self) -> None:
        attempts, claim, forwarder = self._attempts, self._claim, self._forwarder
        store = attempts.store
        store.attempts.hold(claim)
        attempts.running.add(self)
        attempts.by_record[claim.id] = self
        attempts.deadlines.set(self, min(self._timeout_at, self._deadline_at))
        try:
            result, reply = await self._forward()
            attempts.deadlines.due.pop(self, None)
            is_late = forwarder.has_replied
            if is_late and reply.response and reply.response.rest:
                reply.response.rest.close()
            # The caller waits for the commit, so that its retry is sure to be replayed. But it does
            # not wait through an outage: after the database's timeout it gets the response anyway.
            recording = store.attempts.end(result, overdue=partial(forwarder.reply, reply))
            try:
                was_recorded = await self._guarded.trace.span("record", recording)
            finally:
                forwarder.reply(reply)
            if not was_recorded:
                if result.event is Event.SUCCEED:
                    await report_if_released(store, result)
            elif result.event is Event.LOSE_TRACK:
                log.warning("a key is in doubt", **_log_fields(claim), cause=result.reason)
                await store.events.try_to_announce(claim.id)
            elif is_late:
                log.info("recorded a late outcome", **_log_fields(claim), status=result.status)
        finally:
            attempts.running.remove(self)
            if attempts.by_record.get(claim.id) is self:
                del attempts.by_record[claim.id]
            if self.ended:
                self.ended.set_result(None)

    def check_deadlines(self) -> None:
        """Called when the caller's `timeout` or the `deadline` passes. Either may come first."""
        now = time.monotonic()
        if now >= self._timeout_at:
            self._forwarder.reply(Reply("upstream_timeout", self._claim.attempt))
        if now >= self._deadline_at:
            self.stop_listening()
        if now < (last := max(self._timeout_at, self._deadline_at)):
            self._attempts.deadlines.set(self, last)

    def stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.cancel()

    async def _forward(self) -> tuple[AttemptResult, Reply]:
        """Never raises: whatever happens, the attempt has a result to record."""
        attempts, guarded, claim = self._attempts, self._guarded, self._claim
        try:
            response = await guarded.trace.span("forward", self._listen())
            status, is_whole = response.status, response.rest is None
            event = await attempts.inspector.classify(guarded, response, is_whole)
            stored, reason = None, ""
            if event is Event.SUCCEED and is_whole:
                stored = replays.to_store(response, guarded.request)
            elif event is Event.LOSE_TRACK:
                reason = f"the backend answered {status}"
        except Exception as error:
            return self._failure(error)
        result = AttemptResult(claim, event, reason, status, stored)
        return result, Reply("forwarded", claim.attempt, response)

    async def _listen(self) -> Response:
        """Sends the request and waits. `stop_listening` makes this raise TimeoutError."""
        if self._attempts.is_shutting_down:
            raise NotSent("the proxy is shutting down")
        self._listener = task = asyncio.current_task(self._attempts.loop)
        started = time.monotonic()
        try:
            return await self._forwarder.forward(self._claim.attempt, self._deadline_at)
        except asyncio.CancelledError:
            if task and self._listener is None and not task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._listener = None
            metrics.upstream_duration(self._claim.route).observe(time.monotonic() - started)

    def _failure(self, error: Exception) -> tuple[AttemptResult, Reply]:
        """Without a response, the key is freed only if the request was never written."""
        claim, code, cause = self._claim, "upstream_failed", str(error)
        if isinstance(error, TimeoutError):
            code, cause = "upstream_timeout", "the backend had not answered by the deadline"
            if self._attempts.is_shutting_down:
                cause = "the proxy shut down before the backend answered"
        elif not isinstance(error, NoResponse):
            log.error("an attempt failed unexpectedly", error=describe(error))
            cause = "the proxy failed while it waited for the response"
        # An unexpected error may have come from the write itself, so it proves nothing.
        if isinstance(error, NotSent | TimeoutError) and not self._forwarder.was_sent:
            log.warning("the backend is unreachable", **_log_fields(claim), cause=cause)
            freed = AttemptResult(claim, Event.NO_EFFECT)
            return freed, Reply("upstream_unreachable", claim.attempt)
        return AttemptResult(claim, Event.LOSE_TRACK, cause), Reply(code, claim.attempt)


def _log_fields(claim: Claim) -> dict[str, str]:
    return {"route": claim.route, "key": claim.key, "attempt": claim.attempt}


async def report_if_released(store: Store, success: AttemptResult) -> None:
    """For a success that could not be recorded, because its doubt had been decided meanwhile.

    If the decision was that the payment failed, a retry may have been charged as well.
    """
    claim, status = success.claim, success.status or 0
    while True:
        with suppress(Unavailable, Overloaded):
            if (decision := await _contradicted_decision(store, claim, status)) is None:
                return
            await store.decisions.audit_late_success(claim, status, decision)
            break
        await asyncio.sleep(_RETRY_PAUSE_S)
    metrics.LATE_SUCCESSES.inc()
    what = "had been released" if decision == _RELEASED else "had been decided otherwise"
    message = f"late success: the backend acted on a key that {what}; look for a second charge"
    log.error(message, **_log_fields(claim), status=status)


async def _contradicted_decision(store: Store, claim: Claim, status: int) -> str | None:
    """What had happened that this success proves wrong, if anything."""
    if noted := await store.decisions.note_late_success(claim, status):
        stored, was_reopened = noted
        if stored is None:
            return "its record had been reopened" if was_reopened else None
        return f"{stored} had been stored" if status < 400 <= stored else None
    record = await store.records.read(claim.id)
    is_taken_over = record is not None and record.attempts > 1 and claim.policy.on_doubt == "retry"
    return None if is_taken_over else _RELEASED
