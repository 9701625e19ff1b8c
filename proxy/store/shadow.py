"""What shadow mode keeps: answers that `enforce` can replay, and doubts that it ignores."""

from functools import cached_property

from proxy.core.records import AttemptResult, Claim, Record
from proxy.store import statements
from proxy.store.attempts import sealed_answer
from proxy.store.batcher import Batchers
from proxy.store.citus import Nodes
from proxy.store.records import SQL as RECORDS_SQL
from proxy.store.records import columns_of, in_order
from proxy.store.vault import Vault

SQL = statements.load("shadows")


class Shadow:
    def __init__(self, database: Nodes, vault: Vault) -> None:
        self._database, self._vault = database, vault

    async def add_completed(self, ending: AttemptResult) -> None:
        """Store an answer that was obtained without a claim, unless its key is taken."""
        additions = self._additions.admit(ending.claim.id)
        await additions.submit(ending, len(ending.response.body) if ending.response else 0)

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

    @cached_property
    def _additions(self) -> Batchers[AttemptResult, None]:
        return Batchers(self._database, self._add_completed)

    @cached_property
    def _doubt_reads(self) -> Batchers[bytes, Record | None]:
        return Batchers(self._database, self._read_doubts)

    async def _add_completed(self, endings: list[AttemptResult]) -> list[None]:
        endings = sorted(endings, key=lambda ending: ending.claim.id)
        claims = [each.claim for each in endings]
        await self._database.fetch_at_once(
            *RECORDS_SQL["delete_if_expired"](ids=[each.id for each in claims])
        )
        statement = SQL["add_completed_if_absent"](
            **columns_of(self._vault, claims),
            ttl_s=[each.policy.ttl_s for each in claims],
            status=[each.status for each in endings],
            answer=[sealed_answer(self._vault, each) for each in endings],
        )
        await self._database.fetch_at_once(*statement)
        return [None] * len(endings)

    async def _read_doubts(self, ids: list[bytes]) -> list[Record | None]:
        return in_order(ids, await self._database.fetch(*SQL["read_doubts"](ids=ids)))
