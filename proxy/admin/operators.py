"""What an operator can see and decide, through the API and on the command line alike."""

from collections.abc import Sequence

from proxy.admin import references
from proxy.admin.decisions import Bulk, Forcible, GivenAnswer, Reasoned, Strict
from proxy.admin.inputs import AuditFilter, RecordFilter
from proxy.admin.obstacles import refusal_of
from proxy.admin.refusals import Refusal
from proxy.admin.views import (
    AuditPage,
    BulkResult,
    BulkResults,
    Decided,
    Entry,
    RecordPage,
    RecordView,
)
from proxy.config import Settings
from proxy.config.admin import OperatorRole
from proxy.core.transitions import State
from proxy.doubts.decisions import Action, Decider, Effect, Obstacle, Ruling
from proxy.store import Store
from proxy.store.search import RecordDetails

_STATE_AFTER = {"release": "absent", "reopen": "in_doubt"}


class Operator:
    def __init__(self, name: str, role: OperatorRole, store: Store, settings: Settings) -> None:
        self.name, self.role, self.store = name, role, store
        self._largest_body = settings.limits.response_body

    async def records(self, wanted: RecordFilter) -> RecordPage:
        keys = wanted.spellings
        start = references.parse_cursor(wanted.cursor, "records", keys)
        rows, end = await self.store.search.list_records(
            wanted.sought(), limit=wanted.limit, after=start
        )
        shown = await self._shown(rows)
        return RecordPage(records=shown, next=references.cursor(end, "records", keys))

    async def record(self, public_id: str) -> RecordView:
        record_id, attempt = references.parse_id(public_id)
        rows = await self.store.search.details([record_id])
        if rows and rows[0].attempt == attempt:
            return (await self._shown(rows))[0]
        earlier = (await self.store.search.last_decisions([record_id])).get((record_id, attempt))
        missing = Effect(None, Obstacle.NEW_ATTEMPT if rows else Obstacle.GONE, earlier)
        refusal = refusal_of("release", missing)
        assert refusal
        raise refusal

    async def audit(self, wanted: AuditFilter) -> AuditPage:
        keys = wanted.spellings
        start = references.parse_cursor(wanted.cursor, "audit", keys)
        rows, end = await self.store.search.list_audit(keys=keys, limit=wanted.limit, after=start)
        shown = [Entry.of(row) for row in rows]
        return AuditPage(entries=shown, next=references.cursor(end, "audit", keys))

    async def decide(self, public_id: str, action: Action, order: Reasoned) -> Decided:
        ruling = self.ruling(public_id, action, order)
        [effect] = await Decider(self.store, self.name, order.reason).carry_out([ruling])
        if refusal := refusal_of(action, effect):
            raise refusal
        assert effect.record
        state = _STATE_AFTER.get(action, "completed")
        return Decided.model_validate(
            {"action": action, "id": public_id, "key": effect.record.key, "state": state}
        )

    async def decide_many(self, bulk: Bulk) -> BulkResults:
        results: dict[int, BulkResult] = {}
        rulings: dict[int, Ruling] = {}
        for place, item in enumerate(bulk.decisions):
            try:
                rulings[place] = self.ruling(item.id, item.action, item)
            except Refusal as refusal:
                results[place] = _result(item.id, item.action, Effect(None), refusal)
        ruled = await self.rule(list(rulings.values()), bulk.reason, dry_run=bulk.dry_run)
        results.update(zip(rulings, ruled, strict=True))
        return BulkResults(dry_run=bulk.dry_run, results=[results[n] for n in sorted(results)])

    async def rule(
        self, rulings: Sequence[Ruling], reason: str, *, dry_run: bool = False
    ) -> list[BulkResult]:
        decider = Decider(self.store, self.name, reason)
        effects = await (decider.predict if dry_run else decider.carry_out)(rulings)
        return [
            _result(references.public_id(r.id, r.attempt), r.action, e, refusal_of(r.action, e))
            for r, e in zip(rulings, effects, strict=True)
        ]

    def ruling(self, public_id: str, action: Action, order: Strict) -> Ruling:
        answer = order.answer() if isinstance(order, GivenAnswer) else None
        if answer and len(answer.body) > self._largest_body:
            limit = f"{self._largest_body} bytes (limits.response_body)"
            raise Refusal("invalid", f"body: expected at most {limit}")
        force = isinstance(order, Forcible) and order.force
        return Ruling(action, *references.parse_id(public_id), force, answer)

    async def _shown(self, rows: list[RecordDetails]) -> list[RecordView]:
        completed = [row.id for row in rows if row.state is State.COMPLETED]
        reopenable = await self.store.decisions.reopenable(completed) if completed else set()
        return [RecordView.of(row, can_reopen=(row.id, row.attempt) in reopenable) for row in rows]


def _result(public_id: str, action: Action, effect: Effect, refusal: Refusal | None) -> BulkResult:
    known = effect.record or effect.earlier
    return BulkResult(
        id=public_id,
        action=action,
        ok=refusal is None,
        code=refusal.code if refusal else None,
        detail=refusal.detail if refusal else None,
        key=known.key if known else None,
        decided=Entry.of(effect.earlier) if effect.earlier else None,
    )
