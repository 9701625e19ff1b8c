"""What an operator can see and decide. The API and the `records` command both call this.

It translates between the public models (inputs.py and views.py) and the code that does the work:
proxy/store/search.py for listings, and proxy/doubts/decisions.py for decisions.
"""

from proxy.admin.inputs import (
    AuditFilter,
    Bulk,
    OperatorError,
    RecordFilter,
    ResponseInput,
    StrictInput,
    WithForce,
    WithReason,
)
from proxy.admin.views import (
    AuditPage,
    BulkResult,
    BulkResults,
    Decided,
    Entry,
    RecordPage,
    RecordView,
    cursor,
    parse_cursor,
    parse_id,
)
from proxy.config import Settings
from proxy.config.admin import OperatorRole
from proxy.doubts.decisions import (
    Action,
    DecisionResult,
    DecisionRunner,
    ManualDecision,
    Rejection,
    look_up,
)
from proxy.messages import Response
from proxy.store import Store
from proxy.store.search import AuditQuery, RecordDetails

_STATE_AFTER = {"release": "absent", "reopen": "in_doubt"}


class Operator:
    def __init__(self, name: str, role: OperatorRole, store: Store, settings: Settings) -> None:
        self.name, self.role, self.store = name, role, store
        self._max_body_bytes = settings.limits.response_body

    async def records(self, wanted: RecordFilter) -> RecordPage:
        keys = wanted.spellings
        start = parse_cursor(wanted.cursor, "records", keys)
        rows, end = await self.store.search.list_records(
            wanted.query(), limit=wanted.limit, after=start
        )
        records = [RecordView.of(row) for row in rows]
        return RecordPage(records=records, next=cursor(end, "records", keys))

    async def record(self, public_id: str) -> RecordView:
        return RecordView.of(_record_or_raise(await look_up(self.store, *parse_id(public_id))))

    async def audit(self, wanted: AuditFilter) -> AuditPage:
        keys = wanted.spellings
        start = parse_cursor(wanted.cursor, "audit", keys)
        rows, end = await self.store.search.list_audit(
            AuditQuery(keys), limit=wanted.limit, after=start
        )
        return AuditPage(entries=[Entry.of(row) for row in rows], next=cursor(end, "audit", keys))

    async def decide(self, public_id: str, action: Action, given: WithReason) -> Decided:
        decision = self._decision(public_id, action, given)
        [result] = await DecisionRunner(self.store, self.name, given.reason).apply([decision])
        key, state = _record_or_raise(result).key, _STATE_AFTER.get(action, "completed")
        return Decided.model_validate(
            {"action": action, "id": public_id, "key": key, "state": state}
        )

    async def decide_many(self, bulk: Bulk) -> BulkResults:
        results: dict[int, DecisionResult] = {}
        valid: dict[int, ManualDecision] = {}
        for index, item in enumerate(bulk.decisions):
            try:
                valid[index] = self._decision(item.id, item.action, item)
            except OperatorError as error:
                results[index] = DecisionResult(None, Rejection(error.code, error.detail))
        runner = DecisionRunner(self.store, self.name, bulk.reason)
        run = runner.dry_run if bulk.dry_run else runner.apply
        results.update(zip(valid, await run(list(valid.values())), strict=True))
        shown = [
            BulkResult.of(item.id, item.action, results[index])
            for index, item in enumerate(bulk.decisions)
        ]
        return BulkResults(dry_run=bulk.dry_run, results=shown)

    def response_to_store(self, given: ResponseInput) -> Response:
        body = given.body.encode()
        if len(body) > self._max_body_bytes:
            limit = f"{self._max_body_bytes} bytes (limits.response_body)"
            raise OperatorError("invalid", f"body: expected at most {limit}")
        headers = [(name.encode(), value.strip().encode()) for name, value in given.headers.items()]
        return Response(given.status, headers, body)

    def _decision(self, public_id: str, action: Action, given: StrictInput) -> ManualDecision:
        response = self.response_to_store(given) if isinstance(given, ResponseInput) else None
        force = isinstance(given, WithForce) and given.force
        return ManualDecision(action, *parse_id(public_id), force, response)


def _record_or_raise(result: DecisionResult) -> RecordDetails:
    record, rejection, earlier = result
    if rejection:
        members = {"decided": Entry.of(earlier).model_dump(mode="json")} if earlier else {}
        raise OperatorError(rejection.code, rejection.detail, **members)
    assert record
    return record
