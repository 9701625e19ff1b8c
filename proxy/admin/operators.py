"""What an operator can see and decide. The API and the `records` command both call this.

It translates between the public models (inputs.py and views.py) and the code that does the work:
proxy/store/search.py for listings, and proxy/doubts/decisions.py for decisions.
"""

from collections.abc import Sequence
from contextlib import suppress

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
    HistoryLoss,
    HistoryLosses,
    RecordPage,
    RecordView,
    Resumed,
    cursor,
    id_after_reopening,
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
from proxy.store.search import RecordDetails
from proxy.templates import CannotFill, fill_body, fill_headers, is_json, names_in

_STATE_AFTER = {"release": "absent", "reopen": "in_doubt"}


class Operator:
    def __init__(self, name: str, role: OperatorRole, store: Store, settings: Settings) -> None:
        self.name, self.role, self.store = name, role, store
        self._max_body_bytes = settings.limits.response_body
        self._remembered_names = {name for rule in settings.rules for name in rule.remember}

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
        query = wanted.query(parse_id(wanted.record)[0] if wanted.record else None)
        rows, end = await self.store.search.list_audit(query, limit=wanted.limit, after=start)
        return AuditPage(entries=[Entry.of(row) for row in rows], next=cursor(end, "audit", keys))

    async def decide(self, public_id: str, action: Action, given: WithReason) -> Decided:
        [result] = await self._run([(public_id, action, given)], given.reason)
        shown = {
            "action": action,
            "id": id_after_reopening(result) or public_id,
            "key": _record_or_raise(result).key,
            "state": _STATE_AFTER.get(action, "completed"),
            "decided": Entry.of(result.earlier) if result.earlier else None,
        }
        return Decided.model_validate(shown)

    async def decide_many(self, bulk: Bulk) -> BulkResults:
        asked = [(item.id, item.action, item) for item in bulk.decisions]
        results = await self._run(asked, bulk.reason, is_dry_run=bulk.dry_run)
        shown = [
            BulkResult.of(item.id, item.action, results[index])
            for index, item in enumerate(bulk.decisions)
        ]
        return BulkResults(dry_run=bulk.dry_run, results=shown)

    async def losses(self) -> HistoryLosses:
        losses = [HistoryLoss.of(each) for each in await self.store.history.losses()]
        return HistoryLosses(paused=any(each.stops_payments for each in losses), losses=losses)

    async def resume(self, given: WithReason) -> Resumed:
        losses = await self.store.history.resume(self.name, given.reason)
        return Resumed(losses=[str(each) for each in losses])

    def response_to_store(self, given: ResponseInput) -> Response:
        body = given.body.encode()
        if len(body) > self._max_body_bytes:
            limit = f"{self._max_body_bytes} bytes (limits.response_body)"
            raise OperatorError("invalid", f"body: expected at most {limit}")
        headers = [(name.encode(), value.strip().encode()) for name, value in given.headers.items()]
        return Response(given.status, headers, body)

    async def _run(
        self,
        asked: Sequence[tuple[str, Action, StrictInput]],
        reason: str,
        *,
        is_dry_run: bool = False,
    ) -> list[DecisionResult]:
        """Takes each decision's public id, action and fields. An invalid one fails alone."""
        results: dict[int, DecisionResult] = {}
        valid: dict[int, ManualDecision] = {}
        records = await self._records_to_fill_from(asked)
        for index, (public_id, action, given) in enumerate(asked):
            try:
                decision = ManualDecision(action, *parse_id(public_id))
                if isinstance(given, WithForce):
                    decision = decision._replace(force=given.force)
                elif isinstance(given, ResponseInput):
                    record = records.get(decision.id)
                    # If the attempt is over, the runner refuses the decision and says why.
                    is_current = record is not None and record.attempt == decision.attempt
                    filled = self._filled_in(given, record) if record and is_current else given
                    decision = decision._replace(response=self.response_to_store(filled))
                valid[index] = decision
            except OperatorError as error:
                results[index] = DecisionResult(None, Rejection(error.code, error.detail))
        runner = DecisionRunner(self.store, self.name, reason)
        run = runner.dry_run if is_dry_run else runner.apply
        results.update(zip(valid, await run(list(valid.values())), strict=True))
        return [results[index] for index in range(len(asked))]

    async def _records_to_fill_from(
        self, asked: Sequence[tuple[str, Action, StrictInput]]
    ) -> dict[bytes, RecordDetails]:
        ids = []
        for public_id, _, given in asked:
            if isinstance(given, ResponseInput) and any(names_in([given.headers, given.body])):
                with suppress(OperatorError):
                    ids.append(parse_id(public_id)[0])
        return {record.id: record for record in await self.store.search.details(ids)}

    def _filled_in(self, given: ResponseInput, record: RecordDetails) -> ResponseInput:
        """Braces around a name that no route remembers stay, as in a link's template."""
        values = {**(record.remembered or {}), "key": record.key, "attempt": record.attempt}
        for field, template in (("headers", given.headers), ("body", given.body)):
            for name in names_in(template):
                may_be_remembered = name in self._remembered_names or record.remembered is None
                if may_be_remembered and name not in values:
                    detail = f"{field}: this payment has no value for {{{name}}}"
                    raise OperatorError("invalid", detail)
        try:
            headers = fill_headers(given.headers, values)
        except CannotFill as error:
            raise OperatorError("invalid", f"headers: {error}") from None
        content_type = {n.lower(): v for n, v in headers.items()}.get("content-type", "")
        body = fill_body(given.body, values, content_type)
        if body != given.body and "json" in content_type.lower() and not is_json(given.body):
            detail = 'body: expected JSON, with each placeholder in quotes, as in {"id": "{key}"}'
            raise OperatorError("invalid", detail)
        return ResponseInput.parse({"status": given.status, "headers": headers, "body": body})


def _record_or_raise(result: DecisionResult) -> RecordDetails:
    record, rejection, earlier, _ = result
    if rejection:
        members = {"decided": Entry.of(earlier).model_dump(mode="json")} if earlier else {}
        raise OperatorError(rejection.code, rejection.detail, **members)
    assert record
    return record
