"""The engine's work on bodies: parsing a request, comparing it with a record, classifying a
response and adapting a replay. Each runs on the event loop if the body is small, and in the
parsing pool if it is large."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from proxy.admission import QuotaKeys
from proxy.bodies import compression, replays
from proxy.bodies.fingerprint import (
    MAX_INFLATED_BYTES,
    ParsedBody,
    RecentBodies,
    examine,
    fingerprint,
    json_at,
    label_of,
    was_compared_by_bytes,
)
from proxy.bodies.pool import INLINE_BYTES, ParsingPool
from proxy.core.decision import Step, Whose, decide
from proxy.core.records import Record, RecordPolicy
from proxy.core.transitions import Event
from proxy.engine.capacity import Reservation
from proxy.engine.request import GuardedRequest
from proxy.errors import Overloaded
from proxy.messages import Body, Request, Response
from proxy.rules.classify import classify, reads_body
from proxy.rules.keys import KeyScheme
from proxy.rules.rule import Rule
from proxy.store import Store

_INFLATING_SPEEDUP = 20  # Inflating a byte takes less than a twentieth of the time to parse one.


class BodyInspector:
    def __init__(self, store: Store, pool: ParsingPool, max_response_bytes: int) -> None:
        self._store, self._pool, self._max_response_bytes = store, pool, max_response_bytes
        # A retry usually has the very same bytes, and hashing is much quicker than parsing.
        self._recent = RecentBodies()

    def check_room(self, size: int, rule: Rule, reservation: Reservation) -> None:
        """Raises Overloaded if `parse` would, for a large body of this size."""
        if rule.parses_body:
            self._pool.check_room(size, reservation.quota_keys)

    def expect(self, size: int, rule: Rule, reservation: Reservation) -> bool:
        """False if a large body that has just arrived could not be parsed in time."""
        return not rule.parses_body or self._pool.expect(size, reservation.quota_keys)

    async def parse(
        self, body: Body, policy: RecordPolicy, wanted: tuple[str, ...], reservation: Reservation
    ) -> ParsedBody:
        """The body's digest, and the values of the `wanted` fields."""
        is_small = len(body.content) <= INLINE_BYTES and not body.content_encoding
        # A body that is only hashed takes less time than handing it to another process would.
        if is_small or not (wanted or policy.compare == "canonical"):
            return examine(body, policy, wanted)
        label = label_of(body, policy, wanted)
        if (parsed := self._recent.get(label)) is None:
            size = await self._admit(body, keys := reservation.quota_keys)
            parsed = await self._pool.run(size, keys, examine, body, policy, wanted)
            self._recent.keep(label, parsed)
        return parsed

    async def fingerprint_without_credentials(
        self,
        request: Request,
        body: ParsedBody,
        policy: RecordPolicy,
        scheme: KeyScheme,
        reservation: Reservation,
    ) -> bytes:
        """Neither a rotated API key nor a trailing slash makes a retry another request."""
        if scheme.body_credentials:
            policy = replace(policy, ignore=policy.ignore + scheme.body_credentials)
            body = await self.parse(request.body, policy, (), reservation)
        path, ignore = request.path.removesuffix("/"), policy.ignore + scheme.query_credentials
        return fingerprint(request.method, path, request.query, body.digest, ignore)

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
        if not (is_whole and reads_body(rule, response.status)):
            return classify(rule, response, limit, is_whole=is_whole)
        size, keys = min(replays.plain_size_bound(response), limit), guarded.reservation.quota_keys
        try:
            # There is no check for room, since the backend has acted and its response must be read.
            return await self._pool.run(size, keys, classify, rule, response, limit)
        except Overloaded:
            return classify(rule, response, limit, is_whole=False)

    async def adapt(self, guarded: GuardedRequest, stored: Response) -> Response:
        """A stored response as this caller can read it, with `replay_merge` and `replay_echo`."""
        rule, request, keys = guarded.rule, guarded.request, guarded.reservation.quota_keys
        echo = []
        if paths := tuple(each.name for each in rule.replay_echo if each.source == "body"):
            size = await self._admit(request.body, keys)
            echo = await self._pool.run(size, keys, json_at, request.body, paths)
        decode = replays.needs_decoding(stored, request.accept_encoding)
        limit, merge = self._max_response_bytes, rule.replay_merge
        if decode or merge or echo:
            size = replays.cost_of_adapting(stored, limit, echoes=bool(echo))
            size += sum(len(text) for _, text in echo)
            self._pool.check_room(size, keys)
            work = replays.adapted
            stored = await self._pool.run(size, keys, work, stored, decode, merge, limit, echo)
        names = {each.name for each in rule.replay_echo if each.source == "header"}
        fields = [
            (name.encode(), value.encode(errors="surrogateescape"))
            for name, value in request.headers.items()
            if name.lower() in names
        ]
        return replays.with_headers(stored, fields)

    async def _admit(self, body: Body, keys: QuotaKeys) -> int:
        """The size that the pool should count for parsing this body. Raises Overloaded.

        A compressed body counts as what it inflates to. Finding that out is a job for the pool too,
        unless the body is small both before and after.
        """
        content, size = body.content, len(body.content)
        if coding := compression.coding_in(body.content_encoding):
            measure = compression.inflated_size
            if size <= INLINE_BYTES and measure(content, coding, INLINE_BYTES) is not None:
                return size
            at_most = min(size * compression.MAX_RATIO, MAX_INFLATED_BYTES)
            size = max(size, at_most // _INFLATING_SPEEDUP)
            self._pool.check_room(size, keys)
            plain = await self._pool.run(size, keys, measure, content, coding, MAX_INFLATED_BYTES)
            size = size if plain is None else max(plain, len(content))
        self._pool.check_room(size, keys)
        return size

    async def _is_same_request(self, guarded: GuardedRequest, record: Record) -> bool | None:
        """Compared by the record's own policy, whatever the rule says now. None if unreadable."""
        now, then, request = guarded.rule.policy, record.policy, guarded.request
        if then is None:
            return None
        has_fingerprint = self._store.records.has_fingerprint
        is_same_policy = now.compare == then.compare and now.ignore == then.ignore
        if is_same_policy and (found := has_fingerprint(record, guarded.fingerprint)) is not False:
            return found
        parsed = await self.parse(request.body, then, (), guarded.reservation)
        for digest in _fingerprints_of(request, then, parsed.digest):
            if (found := has_fingerprint(record, digest)) is not False:
                return found
        return False


def _fingerprints_of(request: Request, policy: RecordPolicy, body_digest: bytes) -> Iterator[bytes]:
    """Every fingerprint that a record of this request can have under this policy.

    A record has the path as it was first sent, with or without a trailing slash. If an earlier
    release made it, it has the whole query, and perhaps the digest of the body's bytes.
    """
    bare, body_digests = request.path.removesuffix("/"), [body_digest]
    if policy.compare == "canonical" and was_compared_by_bytes(request.body):
        body_digests.append(examine(request.body, replace(policy, compare="bytes")).digest)
    for path, digest, ignore in product((bare, f"{bare}/"), body_digests, {policy.ignore, ()}):
        yield fingerprint(request.method, path, request.query, digest, ignore)
