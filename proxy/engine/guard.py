"""The guarded path: claim the key, and either forward the request or act on the key's record."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from proxy.bodies import replays
from proxy.core.decision import Step
from proxy.core.records import AttemptResult, Claim, Record
from proxy.core.transitions import Event
from proxy.engine.attempts import Attempt, RunningAttempts
from proxy.engine.inspector import BodyInspector
from proxy.engine.request import Forwarder, GuardedRequest, Reply
from proxy.errors import Overloaded, Problem, Unavailable
from proxy.rules.callers import auth_scheme_of
from proxy.rules.identity import CREDENTIAL, Identity
from proxy.rules.rule import Rule
from proxy.store import Store
from proxy.telemetry.logs import log

# Asks the backend about a doubt that a retry has met, and settles it if it can.
ProbeNow = Callable[[GuardedRequest, Record], Awaitable[None]]

_WAIT_FOR_MEMORY_S = 1  # Arbitrary. After this, a large replay is shed.
_RECENT_IDS = 19_000  # Two seconds of payments at full speed. A set this large takes 2 MB.


class Guard:
    def __init__(
        self, store: Store, inspector: BodyInspector, attempts: RunningAttempts, probe: ProbeNow
    ) -> None:
        self._store, self._inspector, self._attempts = store, inspector, attempts
        self._probe = probe
        # The ids that this worker has claimed lately, and before that. They are only a hint: a
        # retry is cheaper to answer with a read than with a claim that loses.
        self._recent_ids: set[bytes] = set()
        self._older_ids: set[bytes] = set()

    async def handle(self, guarded: GuardedRequest, forwarder: Forwarder, corrections: int) -> None:
        """Replies, or else raises Problem or Unavailable and has then sent nothing.

        `corrections` is `RouteTables.corrections` as it was when the request was routed. If that
        has risen since, the request may have missed a key scheme.
        """
        may_probe, waiting_since = guarded.rule.probe is not None, time.monotonic()
        while True:
            if forwarder.has_caller_left:
                raise Overloaded("caller_left")
            claimed_at, pauses_seen = time.monotonic(), self._store.pause.pauses_seen
            found = await guarded.trace.span("claim", self._claim_or_find(guarded, pauses_seen))
            if isinstance(found, Claim):
                claim = found
                break
            if found.is_fence and await self._store.fences.remove_unneeded([found.id]):
                continue
            match step := await self._inspector.decide(guarded, found, may_ask=may_probe):
                case Step.REPLAY:
                    return forwarder.reply(await self._replay(guarded, found))
                case Step.WAIT if await self._attempts.wait_for(guarded, found, waiting_since):
                    pass
                case Step.ASK:
                    may_probe = False
                    await self._probe(guarded, found)
                case Step.TAKE_OVER:
                    self._store.pause.require_none_since(pauses_seen)
                    if retry := await self._take_over(guarded, found):
                        claim = retry
                        break
                case Step.CALLER_CHANGED:
                    raise another_callers(guarded.rule, guarded.identity, found)
                case _:
                    return forwarder.reply(Reply(step.value, found.attempt))
        try:
            # A failover may have lost this claim, and only a claim that is held can be put back.
            self._store.pause.require_none_since(pauses_seen)
            self._store.route_tables.require_routed_since(corrections)
            if forwarder.has_caller_left:  # Nobody would learn of this payment.
                raise Overloaded("caller_left")
        except (Unavailable, Overloaded):
            self._store.attempts.free_later(claim)
            raise
        return await Attempt(self._attempts, guarded, forwarder, claim, claimed_at).run()

    async def look_up(self, rule: Rule, identity: Identity, corrections: int) -> Record:
        """The caller's record on a route with this `lookup`. Raises Problem or Unavailable."""
        pauses_seen = self._store.pause.pauses_seen
        found = {each.id: each for each in await find_without_claiming(self._store, identity)}
        # An id says nothing of its route, so the same key may have been used on another.
        router, records = self._store.route_tables.routing.router, []
        for details in await self._store.search.details(list(found)):
            match = router.match(details.method, details.path)
            lookup = match.rule.lookup if match else None
            if lookup and rule.lookup and lookup.shape == rule.lookup.shape:
                records.append(found[details.id])
        # A fence has no path, and stands for a record that this proxy cannot find.
        records += [each for each in found.values() if each.is_fence]
        for record in records:
            if not identity.mismatch(record, is_lookup=True):
                return record
        if records:
            raise another_callers(rule, identity, records[0], is_lookup=True)
        self._store.pause.require_none_since(pauses_seen)
        self._store.route_tables.require_routed_since(corrections)
        raise identity.if_absent or Problem("key_unknown")

    async def _claim_or_find(self, guarded: GuardedRequest, pauses_seen: int) -> Claim | Record:
        """The claim, if it has won the key; otherwise the record that holds the key."""
        store, identity = self._store, guarded.identity
        is_likely_retry = identity.id in self._recent_ids or identity.id in self._older_ids
        is_over_quota = guarded.reservation.is_over_quota  # It may still have its replay.
        # A scheme that is no longer active gets no fence, so only a look finds its records.
        must_look = identity.others and not all(each.is_active for each in identity.others)
        if is_likely_retry or is_over_quota or must_look or identity.if_absent:
            record = await self._find(guarded)
            if record is None and (is_likely_retry or identity.if_absent):
                record = await find_same_request(store, guarded)
            if record:
                guarded.has_met_record = True
                return record
            store.pause.require_none_since(pauses_seen)
            if identity.if_absent:
                raise identity.if_absent
            if is_over_quota:
                raise Overloaded("share")

        store.route_tables.check_membership()
        claim = guarded.new_claim()
        record = await store.records.claim(claim)
        if len(self._recent_ids) >= _RECENT_IDS:
            self._recent_ids, self._older_ids = set(), self._recent_ids
        self._recent_ids.add(identity.id)
        if record is None and (claim.is_tentative or guarded.request_digests):
            record = await self._find_rival(guarded, claim)
        if record is None:
            return claim
        guarded.has_met_record = True
        if claim.is_tentative:  # The request may have an older record at another id.
            return await self._find(guarded) or record
        return record

    async def _find(self, guarded: GuardedRequest) -> Record | None:
        if not guarded.identity.others:
            return await self._store.records.read(guarded.identity.id)
        return await self._inspector.choose(guarded, await find(self._store, guarded.identity))

    async def _find_rival(self, guarded: GuardedRequest, claim: Claim) -> Record | None:
        """Looks for a record of this request at another id, and frees the claim if there is one.

        The claim is already committed, so two requests that race cannot both miss each other. But
        until its fences stand, another proxy may be forwarding the key, and a probe could take that
        payment for this claim's. So such a claim is tentative, and a crash here leaves no doubt.
        """
        attempts = self._store.attempts
        try:
            rival = None
            if claim.is_tentative:
                identity, digests = guarded.identity, guarded.request_digests
                claim.fence_ids = tuple(identity.ids_to_fence)
                claim.fence_digests = {
                    each.id: digests[each.mark] for each in identity.others if each.mark in digests
                }
            for fence_id in claim.fence_ids:
                rival = rival or await self._place_fence(fence_id, claim)
            if rival := rival or await find_same_request(self._store, guarded):
                guarded.has_met_record = True
                await attempts.end_once(AttemptResult(claim, Event.NO_EFFECT))
            elif claim.is_tentative and not await attempts.confirm(claim):
                raise Unavailable("the claim's lease ran out before it could be confirmed")
        except (Unavailable, Overloaded):
            attempts.free_later(claim)
            raise
        return rival

    async def _place_fence(self, fence_id: bytes, claim: Claim) -> Record | None:
        """None once the fence stands; otherwise the record that another proxy has made there."""
        pauses_seen = self._store.pause.pauses_seen
        while not await self._store.fences.place(fence_id, claim):
            self._store.pause.require_none_since(pauses_seen)
            if (rival := await self._store.records.read(fence_id)) and not rival.is_fence:
                return rival
            await self._store.records.delete_if_expired(fence_id)
        return None

    async def _take_over(self, guarded: GuardedRequest, doubt: Record) -> Claim | None:
        """For `on_doubt: retry`. None if the record has changed meanwhile."""
        if guarded.reservation.is_over_quota:
            raise Overloaded("share")
        # The doubt is about to end, and could do so before the watcher has told `notify` of it.
        await self._store.events.announce(doubt.id)
        retry, identity = guarded.new_claim(), guarded.identity
        retry.fence_ids = tuple({identity.id, *identity.ids_to_fence} - {doubt.id})
        return await self._store.records.take_over(doubt, retry)

    async def _replay(self, guarded: GuardedRequest, record: Record) -> Reply:
        if record.response is None:  # It is large, and is read only once there is room for it.
            try:
                async with asyncio.timeout(_WAIT_FOR_MEMORY_S):
                    await guarded.reservation.reserve_for_response(record.response_size or 0)
            except TimeoutError:
                raise Overloaded("buffered") from None
        if (stored := await self._store.records.response_of(record)) is None:
            return Reply(Step.RESPONSE_UNAVAILABLE.value, record.attempt)
        rule, accept_encoding = guarded.rule, guarded.request.accept_encoding
        if rule.replay_merge or rule.replay_echo or replays.needs_decoding(stored, accept_encoding):
            stored = await self._inspector.adapt(guarded, stored)
        return Reply("replayed", record.attempt, replays.marked(stored, record.age_s))


async def find(store: Store, identity: Identity) -> list[Record]:
    """The live records under all of a request's key schemes, the oldest first.

    A fence counts only at the id that the request would claim, and only if there is no record.
    """
    found = await store.records.read_all(identity.ids)
    if records := [each for each in found if not each.is_fence]:
        return sorted(records, key=lambda each: each.age_s, reverse=True)
    return [each for each in found if each.id == identity.id]


async def find_without_claiming(store: Store, identity: Identity) -> list[Record]:
    """As `find`, less a fence whose records have all been freed, which a claim would remove."""
    found = await find(store, identity)
    if found and found[0].is_fence and await store.fences.remove_unneeded([identity.id]):
        return []
    return found


async def find_same_request(store: Store, guarded: GuardedRequest) -> Record | None:
    """A live record of this key and request, which its account made under another credential.

    It may be the fence of a record whose key scheme this proxy has not yet heard of.
    """
    if not (digests := guarded.request_digests):
        return None
    identity = guarded.identity
    marks = " ".join({identity.mark, *digests, *[each.mark for each in identity.others]})
    return await store.records.find_by_digest(digests.values(), identity.id, marks)


def another_callers(
    rule: Rule, identity: Identity, record: Record, *, is_lookup: bool = False
) -> Problem:
    """The error for a request that has met another caller's record. It logs why."""
    if "Authorization" not in identity.sources.headers and (
        scheme := auth_scheme_of(record.caller)
    ):
        # Some clients send their password only after a 401, and begin every retry without it.
        return Problem("scope_missing", challenge=f'{scheme} realm="api"')
    differs = identity.mismatch(record, is_lookup=is_lookup)
    fix = "set scope to what names the account, so that a new credential is the same caller"
    if differs == "host":
        fix = "if each host is a service of its own, set namespace: host:name"
    elif differs != CREDENTIAL:
        fix = "if that header says who is calling, add it to scope; if not, name another there"
    elif record.id not in identity.ids:
        fix += "; or, if each credential is an account of its own, credentials_change: false"
    log.warning(
        "a key was refused, since another caller may have used it",
        route=rule.name,
        key=identity.key.text,
        attempt=record.attempt,
        differs=differs,
        cure=fix,
    )
    return Problem("caller_changed")
