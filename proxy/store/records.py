"""Claiming keys and reading records, and what shadow mode stores in place of claims."""

import asyncio
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from proxy.core.digests import RequestDigest
from proxy.core.records import AttemptResult, Claim, Record, RecordPolicy
from proxy.core.transitions import State
from proxy.errors import Unavailable
from proxy.messages import Response
from proxy.store import statements
from proxy.store.attempts import BULKY_BYTES, Attempts
from proxy.store.batcher import Batcher, Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Row
from proxy.store.pause import Pause
from proxy.store.vault import Vault

SQL = statements.load("claims") | statements.load("shadows")

# A claim is tried again only if someone else has just changed its record. The limit is arbitrary.
_MAX_TRIES = 100

_STATES = {state.value: state for state in State}


class Records:
    def __init__(self, database: Nodes, vault: Vault, attempts: Attempts, pause: Pause) -> None:
        self._pause = pause
        self._database, self._vault, self._attempts = database, vault, attempts
        self._claims = Batchers(database, self._claim_or_read, self._free_if_won)
        self._reads = Batchers(database, self._read)
        self._digest_reads = Batcher(self._find_by_digest, database.timeout_s)
        self._deletions = Batchers(database, self._delete_expired)

    async def claim(self, claim: Claim) -> Record | None:
        """Returns None once the claim is committed, or else the record that holds the key.

        Raises Overloaded if the queue is too long. After Unavailable the claim must not be used
        again, because it is being freed in the background.
        """
        batcher, pauses_seen = self._claims.admit(claim.id), self._pause.pauses_seen
        for _ in range(_MAX_TRIES):
            found = await batcher.submit(claim, len(claim.path))
            if found is claim:
                return None
            if isinstance(found, Record):
                if found.state is not State.EXPIRED:
                    return found
                await self.delete_if_expired(claim.id)
            self._pause.require_none_since(pauses_seen)
        raise Unavailable("the record keeps changing")

    async def take_over(self, doubtful: Record, retry: Claim) -> Claim | None:
        """Claims a record that is in doubt, under the policy that the record was made with."""
        if (policy := doubtful.policy) is None:
            return None
        claim = replace(retry, id=doubtful.id, policy=policy, is_takeover=True)
        statement = SQL["take_over_if_doubtful"](
            id=claim.id,
            doubtful_attempt=doubtful.attempt,
            attempt=claim.attempt,
            deadline_s=policy.deadline_s,
            lease_s=self._database.lease_s,
            ttl_s=policy.ttl_s,
        )
        try:
            rows = await self._database.fetch(*statement)
        except Unavailable as error:
            if error.maybe_committed:
                self._attempts.free_later(claim)
            raise
        if not rows:
            return None
        claim.claimed_at, claim.began_at, claim.attempts, claim.owner, claim.scheme_mark = rows[0]
        return claim

    async def read(self, record_id: bytes) -> Record | None:
        """None if the key is free."""
        found = await self._reads.admit(record_id).submit(record_id)
        return None if found is None or found.state is State.EXPIRED else found

    async def read_all(self, ids: list[bytes]) -> list[Record]:
        """Returns the records that are live. Those on one node are read in one batch."""
        batchers = [self._reads.admit(each) for each in ids]
        found = await asyncio.gather(*map(Batcher.submit, batchers, ids))
        return [each for each in found if each is not None and each.state is not State.EXPIRED]

    async def find_by_digest(
        self, digests: Collection[RequestDigest], asker: bytes, marks: str
    ) -> Record | None:
        """A live record of the same request and account, other than the one with the id `asker`.

        A fence counts unless `marks`, with spaces between, names all the schemes behind it.
        """
        for _ in range(_MAX_TRIES):
            found = await self._digest_reads.submit((digests, asker, marks))
            if found is None or found.state is not State.EXPIRED:
                return found
            await self.delete_if_expired(found.id)  # Only then is it sure not to be forwarded.
        raise Unavailable("the record keeps changing")

    async def delete_if_expired(self, record_id: bytes) -> None:
        await self._deletions.of(record_id).submit(record_id)

    def has_fingerprint(self, record: Record, fingerprint: bytes) -> bool | None:
        """Returns None if the encryption key of the record's fingerprint is lost."""
        return self._vault.fingerprint_matches(record.id, record.fingerprint, fingerprint)

    async def response_of(self, record: Record) -> Response | None:
        """None if it is gone, or cannot be opened."""
        stored = record.response
        if stored is None:
            statement = SQL["read_response"](id=record.id, attempt=record.attempt)
            if (record.response_size or 0) >= BULKY_BYTES:
                rows = await self._database.fetch_at_once(*statement, is_bulky=True)
            else:
                rows = await self._database.fetch(*statement)
            stored = rows[0]["answer"] if rows else None
        if stored is None or record.status is None:
            return None
        return self._vault.open_response(record.id, record.attempt, record.status, stored)

    async def _claim_or_read(self, claims: list[Claim]) -> list[Claim | Record | None]:
        """Returns, for each claim, the claim that won its key or the record that already held it.

        A claim must be tried again if it gets None, or another claim of the same batch.
        """
        by_id = {claim.id: claim for claim in reversed(claims)}  # The first for each key.
        sent = [by_id[record_id] for record_id in sorted(by_id)]
        statement = SQL["claim_or_read"](
            **self._vault.claim_columns(sent),
            deadline_s=[each.policy.deadline_s for each in sent],
            doubt_ttl_s=[0 if each.is_tentative else each.policy.doubt_ttl_s for each in sent],
            lease_s=self._database.lease_s,
        )
        try:
            rows = await self._database.fetch_at_once(*statement)
        except Unavailable as error:
            if error.maybe_committed:
                for claim in sent:
                    self._attempts.free_later(claim)
            raise
        except MemoryError:
            if len(claims) == 1:  # A larger batch is sent again in halves.
                self._attempts.free_later(claims[0])
            raise
        found: dict[bytes, Claim | Record] = {}
        for row in self._pause.sift(rows):
            claim, is_winner = by_id[row["id"]], row["state"] is None
            if is_winner:
                found[claim.id] = claim
                claim.claimed_at = claim.began_at = row["age_s"]  # A winner's row has a time there.
            elif row["attempt"] == claim.attempt:
                # A claim finds its own record if its batch was committed, and then sent again
                # because memory ran out while the rows were read.
                found[claim.id] = claim
                clock = self._database.server(self._database.node_of(claim.id)).clock
                claim.claimed_at = claim.began_at = clock.predicted() - row["age_s"]
            elif claim.id not in found:
                found[claim.id] = _record_of(row)
        return [found.get(claim.id) for claim in claims]

    def _free_if_won(self, claim: Claim, outcome: Claim | Record | None) -> None:
        if outcome is claim:
            self._attempts.free_later(claim)

    async def _read(self, ids: list[bytes]) -> list[Record | None]:
        rows = await self._database.fetch_at_once(*SQL["read"](ids=ids))
        return _in_order(ids, self._pause.sift(rows))

    async def _find_by_digest(
        self, searches: list[tuple[Collection[RequestDigest], bytes, str]]
    ) -> list[Record | None]:
        ranges = [
            (number, asker, marks, *bounds)
            for number, (digests, asker, marks) in enumerate(searches)
            for digest in digests
            for bounds in self._vault.ranges_like(digest)
        ]
        number, asker, marks, lowest, highest = zip(*ranges, strict=True)
        statement = SQL["find_by_digest"](
            number=number, asker=asker, marks=marks, lowest=lowest, highest=highest
        )
        rows = await self._database.fetch_everywhere(*statement, needs_all=True)
        found = {row[0]: _record_of(row[1:]) for row in self._pause.sift(rows)}
        return [found.get(each) for each in range(len(searches))]

    async def _delete_expired(self, ids: list[bytes]) -> list[None]:
        await self._database.fetch_at_once(*SQL["delete_if_expired"](ids=ids))
        return [None] * len(ids)


class Shadow:
    """Stores responses that `enforce` can replay later, and doubts that `enforce` ignores."""

    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault
        self._additions = Batchers(database, self._add_completed)
        self._doubt_reads = Batchers(database, self._read_doubts)

    async def add_completed(self, result: AttemptResult) -> None:
        """Stores a response that was obtained without a claim, unless its key is taken."""
        additions = self._additions.admit(result.claim.id)
        await additions.submit(result, len(result.response.body) if result.response else 0)

    async def note_doubt(self, claim: Claim) -> None:
        statement = SQL["note_doubt"](
            id=claim.id,
            owner=claim.owner,
            fingerprint=self._vault.seal_fingerprint(claim.id, claim.fingerprint),
            terms=claim.policy.stored,
            ttl_s=claim.policy.ttl_s,
        )
        await self._database.fetch(*statement)

    async def read_doubt(self, record_id: bytes) -> Record | None:
        """The record in doubt that `enforce` would have made."""
        return await self._doubt_reads.admit(record_id).submit(record_id)

    async def _add_completed(self, results: list[AttemptResult]) -> list[None]:
        results = sorted(results, key=lambda result: result.claim.id)
        claims = [each.claim for each in results]
        await self._database.fetch_at_once(
            *SQL["delete_if_expired"](ids=[each.id for each in claims])
        )
        statement = SQL["add_completed_if_absent"](
            **self._vault.claim_columns(claims),
            ttl_s=[each.policy.ttl_s for each in claims],
            status=[each.status for each in results],
            answer=[self._vault.seal_result(each) for each in results],
        )
        await self._database.fetch_at_once(*statement)
        return [None] * len(results)

    async def _read_doubts(self, ids: list[bytes]) -> list[Record | None]:
        return _in_order(ids, await self._database.fetch(*SQL["read_doubts"](ids=ids)))


def _in_order(ids: list[bytes], rows: list[Row]) -> list[Record | None]:
    found = {row["id"]: _record_of(row) for row in rows}
    return [found.get(record_id) for record_id in ids]


def _record_of(row: Row | tuple[Any, ...]) -> Record:
    """Never raises, since one damaged row would fail its whole batch. Its request fails later."""
    record_id, state, attempt, attempts, owner, fingerprint, terms, age_s, *rest = row
    if terms == "fence":
        return Record(record_id, State.IN_FLIGHT, attempt, 1, None, b"", None, age_s, is_fence=True)
    state, policy = _STATES.get(state), RecordPolicy.from_stored(terms)
    if state is None:
        state, policy = State.IN_DOUBT, None
    return Record(record_id, state, attempt, attempts, owner, fingerprint, policy, age_s, *rest)
