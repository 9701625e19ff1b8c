"""Work on bodies (compare, classify, adapt a replay), kept off the event loop if they are large."""

from proxy.bodies import replays
from proxy.bodies.fingerprint import ParsedBody, RecentBodies, examine, fingerprint, label_of
from proxy.bodies.pool import INLINE_BYTES, ParsingPool
from proxy.core.decision import Step, decide
from proxy.core.records import Record, RecordPolicy
from proxy.core.transitions import Event
from proxy.engine.capacity import Reservation
from proxy.engine.request import GuardedRequest
from proxy.errors import Overloaded
from proxy.messages import Body, Request, Response
from proxy.rules.classify import classify
from proxy.store import Store


class BodyInspector:
    def __init__(self, store: Store, offloader: ParsingPool, max_answer_bytes: int) -> None:
        self._store, self._offloader, self._max_answer_bytes = store, offloader, max_answer_bytes
        self._small, self._large = RecentBodies(), RecentBodies()  # lest the many evict the dear

    def check_room(
        self, size: int, terms: RecordPolicy, wanted: tuple[str, ...], reservation: Reservation
    ) -> None:
        """Raises Overloaded if `examine` would, for a body of this size."""
        if size > INLINE_BYTES:  # a small one is spared finding its parties
            self._offloader.check_room(_parsed_bytes(size, terms, wanted), reservation.parties)

    async def examine(
        self, body: Body, terms: RecordPolicy, wanted: tuple[str, ...], reservation: Reservation
    ) -> ParsedBody:
        if not (size := _parsed_bytes(len(body.content), terms, wanted)):
            return examine(body, terms, wanted)
        label = label_of(body, terms, wanted)
        recent = self._small if size <= INLINE_BYTES else self._large
        if (examined := recent.get(label)) is None:
            if size <= INLINE_BYTES:  # as the offloader would, less its coroutine
                examined = examine(body, terms, wanted)
            else:
                self._offloader.check_room(size, parties := reservation.parties)
                examined = await self._offloader.run(size, parties, examine, body, terms, wanted)
            recent.keep(label, examined)
        return examined

    async def decide(self, call: GuardedRequest, record: Record, *, may_ask: bool = False) -> Step:
        """A request is compared by the record's own terms, whatever the rule says now."""
        is_same, now, then = None, call.rule.policy, record.policy
        if then is not None:
            fingerprint = call.fingerprint
            if now.compare != then.compare or now.ignore != then.ignore:
                examined = await self.examine(call.request.body, then, (), call.reservation)
                fingerprint = fingerprint_of(call.request, examined)
            is_same = self._store.records.has_fingerprint(record, fingerprint)
        return decide(record, is_own=call.identity.owns(record), is_same=is_same, may_ask=may_ask)

    async def choose(self, call: GuardedRequest, records: list[Record]) -> Record | None:
        """The first record that was made for this request, or else the first of all.

        After a scope has widened, a caller can have a record of its own under the old scheme, and
        meet somebody else's under the new one.
        """
        for record in records if len(records) > 1 else ():
            if await self.decide(call, record) not in (Step.CALLER_CHANGED, Step.KEY_REUSED):
                return record
        return records[0] if records else None

    async def classify(self, call: GuardedRequest, response: Response, *, is_whole: bool) -> Event:
        rule, most = call.rule, self._max_answer_bytes
        if not (rule.outcomes and is_whole and any(each.reads_body for each in rule.outcomes)):
            return classify(rule, response, most, is_whole=is_whole)
        size = min(replays.plain_size_bound(response), most)
        try:  # with no check for room: the backend has acted, and its answer must be read
            return await self._offloader.run(
                size, call.reservation.parties, classify, rule, response, most
            )
        except Overloaded:
            return classify(rule, response, most, is_whole=False)

    async def adapt(self, call: GuardedRequest, stored: Response) -> Response:
        """A stored answer as this caller can read it, with the route's `replay_merge`."""
        decode = replays.needs_decoding(stored, call.request.accept_encoding)
        most, parties, merge = (
            self._max_answer_bytes,
            call.reservation.parties,
            call.rule.replay_merge,
        )
        size = min(replays.plain_size_bound(stored), most)
        self._offloader.check_room(size, parties)
        return await self._offloader.run(
            size, parties, replays.adapted, stored, decode, merge, most
        )


def fingerprint_of(request: Request, examined: ParsedBody) -> bytes:
    return fingerprint(request.method, request.path, request.query, examined.digest)


def _parsed_bytes(size: int, terms: RecordPolicy, wanted: tuple[str, ...]) -> int:
    """Hashing alone is quicker than handing the body to another process."""
    return size if wanted or terms.compare == "canonical" else 0
