"""Claiming keys, and reading the records of keys that are taken."""

import asyncio
from dataclasses import replace
from functools import cached_property
from typing import Any

from proxy.core.records import Claim, Record, RecordPolicy
from proxy.core.transitions import State
from proxy.messages import Response
from proxy.store import statements
from proxy.store.attempts import BULKY_BYTES, Attempts
from proxy.store.batcher import Batcher, Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Row, Unavailable
from proxy.store.vault import Vault

SQL = statements.load("claims")

# Each further look follows another proxy's change to the same record.
_MAX_LOOKS = 100

_STATES = {state.value: state for state in State}


class Records:
    def __init__(self, database: Nodes, vault: Vault, attempts: Attempts) -> None:
        self._database, self._vault, self._attempts = database, vault, attempts

    async def claim(self, claim: Claim) -> Record | None:
        """None if the key is won and that is committed; otherwise the record that holds it.

        Raises Overloaded if it could not have its turn in time. After `Unavailable` the claim must
        not be used again: it is being given back.
        """
        bids = self._bids.admit(claim.id)
        for _ in range(_MAX_LOOKS):
            found = await bids.submit(claim, len(claim.path))
            if isinstance(found, Claim):
                return None
            if found is not None:
                if found.state is not State.EXPIRED:
                    return found
                await self.delete_if_expired(claim.id)
        raise Unavailable("the record keeps changing")

    async def take_over(self, doubtful: Record, bid: Claim) -> Claim | None:
        """The claim to a record that was in doubt, under the terms that it was first made with."""
        if (terms := doubtful.policy) is None:
            return None
        claim = replace(bid, id=doubtful.id, policy=terms, is_retry=True)
        statement = SQL["take_over_if_doubtful"](
            id=claim.id,
            doubtful_attempt=doubtful.attempt,
            attempt=claim.attempt,
            deadline_s=terms.deadline_s,
            lease_s=self._database.lease_s,
            ttl_s=terms.ttl_s,
        )
        try:
            return claim if await self._database.fetch(*statement) else None
        except Unavailable as error:
            if error.maybe_committed:
                self._attempts.disown(claim)
            raise

    async def read(self, record_id: bytes) -> Record | None:
        """None if the key is free."""
        found = await self._reads.admit(record_id).submit(record_id)
        return None if found is None or found.state is State.EXPIRED else found

    async def read_all(self, ids: list[bytes]) -> list[Record]:
        """Those that are live. On one node they travel in one batch."""
        batchers = [self._reads.admit(each) for each in ids]
        found = await asyncio.gather(*map(Batcher.submit, batchers, ids))
        return [each for each in found if each is not None and each.state is not State.EXPIRED]

    async def delete_if_expired(self, record_id: bytes) -> None:
        await self._deletions.of(record_id).submit(record_id)

    def has_fingerprint(self, record: Record, fingerprint: bytes) -> bool | None:
        """None if the key that the record's is sealed with is lost."""
        return self._vault.fingerprint_matches(record.id, record.fingerprint, fingerprint)

    async def response_of(self, record: Record) -> Response | None:
        """None if it is gone, or cannot be opened."""
        stored = record.response
        if stored is None:
            statement = SQL["read_answer"](id=record.id, attempt=record.attempt)
            if (record.response_size or 0) < BULKY_BYTES:
                rows = await self._database.fetch(*statement)
            else:
                rows = await self._attempts.fetch_bulky(
                    record.id, statement, self._database.timeout_s
                )
            stored = rows[0]["answer"] if rows else None
        if stored is None or record.status is None:
            return None
        return self._vault.open_answer(record.id, record.attempt, record.status, stored)

    @cached_property
    def _bids(self) -> Batchers[Claim, Claim | Record | None]:
        return Batchers(self._database, self._claim_or_read, self._give_back_if_won)

    @cached_property
    def _reads(self) -> Batchers[bytes, Record | None]:
        return Batchers(self._database, self._read)

    @cached_property
    def _deletions(self) -> Batchers[bytes, None]:
        return Batchers(self._database, self._delete_expired)

    async def _claim_or_read(self, claims: list[Claim]) -> list[Claim | Record | None]:
        """For each claim: itself if it won, the record that beat it, or None to look again."""
        bidders = {claim.id: claim for claim in reversed(claims)}  # the first for each key
        bids = [bidders[record_id] for record_id in sorted(bidders)]
        statement = SQL["claim_or_read"](
            **columns_of(self._vault, bids),
            deadline_s=[each.policy.deadline_s for each in bids],
            doubt_ttl_s=[each.policy.doubt_ttl_s for each in bids],
            lease_s=self._database.lease_s,
        )
        try:
            rows = await self._database.fetch_at_once(*statement)
        except Unavailable as error:
            if error.maybe_committed:
                for bid in bids:
                    self._attempts.disown(bid)
            raise
        except MemoryError:
            if len(claims) == 1:  # or else they are sent again, in halves
                self._attempts.disown(claims[0])
            raise
        found: dict[bytes, Claim | Record] = {}
        for row in rows:
            bid = bidders[row[0]]
            # It meets its own record if the batch is sent again, memory having run out after it.
            if row[1] is None or row[2] == bid.attempt:
                found[bid.id] = bid
            elif bid.id not in found:
                found[bid.id] = record_of(row)
        if len(bids) == len(claims):
            return [found.get(claim.id) for claim in claims]
        outcomes = [found.get(claim.id) for claim in claims]
        return [
            None if isinstance(outcome, Claim) and outcome is not claim else outcome
            for claim, outcome in zip(claims, outcomes, strict=True)
        ]

    def _give_back_if_won(self, claim: Claim, outcome: Claim | Record | None) -> None:
        if outcome is claim:
            self._attempts.disown(claim)

    async def _read(self, ids: list[bytes]) -> list[Record | None]:
        return in_order(ids, await self._database.fetch_at_once(*SQL["read"](ids=ids)))

    async def _delete_expired(self, ids: list[bytes]) -> list[None]:
        await self._database.fetch_at_once(*SQL["delete_if_expired"](ids=ids))
        return [None] * len(ids)


def in_order(ids: list[bytes], rows: list[Row]) -> list[Record | None]:
    found = {row["id"]: record_of(row) for row in rows}
    return [found.get(record_id) for record_id in ids]


def record_of(row: Row) -> Record:
    """Never raises, or one odd row would fail its whole batch. It is refused by itself later."""
    record_id, state, attempt, attempts, owner, fingerprint, terms, age_s, status, size, body = row
    if terms == "fence":
        return Record(record_id, State.IN_FLIGHT, attempt, 1, None, b"", None, age_s, is_fence=True)
    state, terms = _STATES.get(state), RecordPolicy.from_stored(terms)
    if state is None:
        state, terms = State.IN_DOUBT, None
    return Record(
        record_id, state, attempt, attempts, owner, fingerprint, terms, age_s, status, size, body
    )


def columns_of(vault: Vault, claims: list[Claim]) -> dict[str, Any]:
    """The parameters of the fragment `claims`."""
    return {
        "id": [each.id for each in claims],
        "attempt": [each.attempt for each in claims],
        "key": [each.key for each in claims],
        "route": [each.route for each in claims],
        "method": [each.method for each in claims],
        "path": [each.path for each in claims],
        "terms": [each.policy.stored for each in claims],
        "keying": [each.scheme_mark for each in claims],
        "origin": [each.origin for each in claims],
        "owner": [each.owner for each in claims],
        "fingerprint": [vault.seal_fingerprint(each.id, each.fingerprint) for each in claims],
        "remembered": [vault.seal_remembered(c.id, c.remembered) for c in claims],
    }
