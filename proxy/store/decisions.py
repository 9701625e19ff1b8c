"""Writing the decisions of probes and operators, and noting a success that came too late.

Each decision returns True if it applied, and it is then in the audit trail. It returns False if the
record is gone, has a new attempt, has been reopened since the decision was prepared, or is in the
wrong state.
"""

from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from proxy.core.records import Claim
from proxy.messages import Response
from proxy.store import statements
from proxy.store.batcher import Batchers
from proxy.store.citus import Nodes
from proxy.store.database import Unavailable
from proxy.store.events import Events
from proxy.store.vault import Vault

SQL = statements.load("decisions")


class Decision(NamedTuple):
    id: bytes
    attempt: str
    actor: str
    reason: str
    # The record's, when the decision was prepared. Probes and reports give none, and so they leave
    # a reopened record to a person.
    reopened_at: datetime | None = None


class Decisions:
    """Releases and completions that are made at the same time share one statement."""

    def __init__(self, database: Nodes, vault: Vault, events: Events) -> None:
        self._database, self._vault, self._events = database, vault, events
        self._releases = Batchers(database, partial(self._write_batch, "release_if_doubtful"))
        self._completions = Batchers(database, partial(self._write_batch, "complete_if_doubtful"))

    async def release(self, decision: Decision, *, force: bool = False) -> bool:
        return await self._releases.of(decision.id).submit({**decision._asdict(), "force": force})

    async def complete(self, decision: Decision, response: Response, ttl_s: float) -> bool:
        sealed = self._vault.seal_response(decision.id, decision.attempt, response)
        row = {**decision._asdict(), "status": response.status, "answer": sealed, "ttl_s": ttl_s}
        return await self._completions.of(decision.id).submit(row, len(sealed))

    async def reopen(self, decision: Decision) -> datetime | None:
        """Takes back a completion by a probe or an operator, and never the backend's own.

        Returns the record's new `reopened_at`, or None if the decision did not apply.
        """
        if rows := await self._database.fetch(*SQL["reopen_if_decided"](**decision._asdict())):
            with suppress(Unavailable):  # The next scan makes up for it.
                await self._events.queue_opened([decision.id])
        return rows[0]["reopened_at"] if rows else None

    async def erase(self, decision: Decision) -> bool:
        """Also returns False if somebody has already erased it."""
        return bool(await self._database.fetch(*SQL["erase_if_completed"](**decision._asdict())))

    async def note_late_success(self, claim: Claim, status: int) -> tuple[int | None, bool] | None:
        """Marks the attempt's record as paid, so that only force frees it.

        Gives its stored status and whether it was ever reopened; None if there is no such record.
        """
        statement = SQL["note_late_success"](id=claim.id, attempt=claim.attempt, status=status)
        rows = await self._database.fetch(*statement)
        return (rows[0]["status"], rows[0]["was_reopened"]) if rows else None

    async def audit_late_success(self, claim: Claim, status: int, after: str) -> None:
        statement = SQL["audit_late_success"](
            id=claim.id,
            attempt=claim.attempt,
            key=claim.key,
            route=claim.route,
            reason=f"the backend answered {status} after {after}",
            status=status,
            remembered=self._vault.seal_remembered(claim.id, claim.remembered),
            receivers=self._events.receivers_of("late_success"),
        )
        await self._database.fetch(*statement)

    async def _write_batch(self, name: str, batch: list[dict[str, Any]]) -> list[bool]:
        # The statement returns the ids of the audit entries that it wrote, one for each change.
        rows = [{**each, "entry": uuid4().hex} for each in batch]
        columns = {column: [row[column] for row in rows] for column in rows[0]}
        ids = columns.pop("id")
        # A doubt may be settled before the background job has sent its event, so queue that first.
        await self._events.announce_all(ids)
        statement = SQL[name](ids=ids, record_id=ids, **columns)
        applied = {entry.hex for (entry,) in await self._database.fetch_at_once(*statement)}
        return [row["entry"] in applied for row in rows]
