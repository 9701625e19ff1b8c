"""The engine's work on bodies: parsing a request, comparing it with a record, classifying a
response and adapting a replay. Each runs on the event loop if the body is small, and in the
parsing pool if it is large."""

from proxy.bodies import replays
from proxy.bodies.fingerprint import ParsedBody, RecentBodies, examine, fingerprint, label_of
from proxy.bodies.pool import INLINE_BYTES, ParsingPool
from proxy.core.decision import Step, Whose, decide
from proxy.core.records import Record, RecordPolicy
from proxy.core.transitions import Event
from proxy.engine.capacity import Reservation
from proxy.engine.request import GuardedRequest
from proxy.errors import Overloaded
from proxy.messages import Body, Response
from proxy.rules.classify import classify
from proxy.rules.rule import Rule
from proxy.store import Store


class BodyInspector:
    def __init__(self, store: Store, pool: ParsingPool, max_response_bytes: int) -> None:
        self._store, self._pool, self._max_response_bytes = store, pool, max_response_bytes
        # A retry usually has the very same bytes, and hashing is much quicker than parsing.
        self._recent = RecentBodies()

    def check_room(self, size: int, rule: Rule, reservation: Reservation) -> None:
        """Raises Overloaded if `parse` would, for a body of this size."""
        if size > INLINE_BYTES and (rule.body_fields or rule.compare == "canonical"):
            self._pool.check_room(size, reservation.quota_keys)

    async def parse(
        self, body: Body, policy: RecordPolicy, wanted: tuple[str, ...], reservation: Reservation
    ) -> ParsedBody:
        """The body's digest, and the values of the `wanted` fields."""
        size = len(body.content)
        # A body that is only hashed takes less time than handing it to another process would.
        if size <= INLINE_BYTES or not (wanted or policy.compare == "canonical"):
            return examine(body, policy, wanted)
        label = label_of(body, policy, wanted)
        if (parsed := self._recent.get(label)) is None:
            self._pool.check_room(size, keys := reservation.quota_keys)
            parsed = await self._pool.run(size, keys, examine, body, policy, wanted)
            self._recent.keep(label, parsed)
        return parsed

    async def decide(self, guarded: GuardedRequest, record: Record, may_ask: bool = False) -> Step:
        identity, whose = guarded.identity, Whose.OWN
        if identity.mismatch(record):
            whose = Whose.OTHER if record.id in identity.ids else Whose.SAME_ACCOUNT
        is_same = await self._is_same_request(guarded, record)
        return decide(record, whose, is_same, may_ask=may_ask)

    async def choose(self, guarded: GuardedRequest, records: list[Record]) -> Record | None:
        """The first record that was made for this request, or else the first of all.

        After a scope has widened, a caller can have a record of its own under the old scheme, and
        meet somebody else's under the new one.
        """
        for record in records if len(records) > 1 else ():
            if await self.decide(guarded, record) not in (Step.CALLER_CHANGED, Step.KEY_REUSED):
                return record
        return records[0] if records else None

    async def classify(self, guarded: GuardedRequest, response: Response, is_whole: bool) -> Event:
        rule, limit = guarded.rule, self._max_response_bytes
        if not (rule.outcomes and is_whole and any(each.reads_body for each in rule.outcomes)):
            return classify(rule, response, limit, is_whole=is_whole)
        size, keys = min(replays.plain_size_bound(response), limit), guarded.reservation.quota_keys
        try:
            # There is no check for room, since the backend has acted and its response must be read.
            return await self._pool.run(size, keys, classify, rule, response, limit)
        except Overloaded:
            return classify(rule, response, limit, is_whole=False)

    async def adapt(self, guarded: GuardedRequest, stored: Response) -> Response:
        """A stored response as this caller can read it, with the route's `replay_merge`."""
        decode = replays.needs_decoding(stored, guarded.request.accept_encoding)
        limit, merge = self._max_response_bytes, guarded.rule.replay_merge
        size, keys = replays.cost_of_adapting(stored, limit), guarded.reservation.quota_keys
        self._pool.check_room(size, keys)
        return await self._pool.run(size, keys, replays.adapted, stored, decode, merge, limit)

    async def _is_same_request(self, guarded: GuardedRequest, record: Record) -> bool | None:
        """Compared by the record's own policy, whatever the rule says now. None if unreadable."""
        now, then, request = guarded.rule.policy, record.policy, guarded.request
        if then is None:
            return None
        digest = guarded.fingerprint
        if now.compare != then.compare or now.ignore != then.ignore:
            parsed = await self.parse(request.body, then, (), guarded.reservation)
            digest = fingerprint(request.method, request.path, request.query, parsed.digest)
        return self._store.records.has_fingerprint(record, digest)
