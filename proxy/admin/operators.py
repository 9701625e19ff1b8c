"""What an operator can see and decide. The API and the `records` command both call this.

It translates between the public models (inputs.py and views.py) and the code that does the work:
proxy/store/search.py for listings, and proxy/doubts/decisions.py for decisions. The signature and
the docstring of a method that is an endpoint become its description in the OpenAPI document.
"""

from collections.abc import Sequence
from contextlib import suppress

from proxy.admin import inputs, views
from proxy.admin.inputs import OperatorError, ResponseInput
from proxy.admin.views import Decided, Entry, cursor, parse_cursor, parse_id
from proxy.config import Settings
from proxy.config.admin import OperatorRole
from proxy.doubts import decisions
from proxy.doubts.decisions import Action, DecisionResult, ManualDecision, Rejection
from proxy.messages import Response
from proxy.store import Store
from proxy.store.search import AuditPosition, AuditQuery, Position, RecordDetails, SearchQuery
from proxy.templates import CannotFill, fill_body, fill_headers, is_json, names_in

_STATE_AFTER = {"release": "absent", "reopen": "in_doubt"}
_Asked = Sequence[tuple[str, Action, inputs.Input]]  # each decision's public id, action and fields


class Operator:
    def __init__(self, name: str, role: OperatorRole, store: Store, settings: Settings) -> None:
        self.name, self.role, self.store, self.settings = name, role, store, settings
        self.remembered_names = {name for rule in settings.rules for name in rule.remember}

    async def records(self, given: inputs.RecordFilter) -> views.RecordPage:
        """Open records, oldest first, then completed ones; a search by value lists oldest first"""
        query = SearchQuery(**given.conditions())
        start = parse_cursor(given.cursor, Position, query.keys) if given.cursor else None
        rows, end = await self.store.search.list_records(query, limit=given.limit, after=start)
        records = [views.Record.of(row) for row in rows]
        return views.RecordPage(records=records, next=cursor(end, query.keys) if end else None)

    async def record(self, public_id: str) -> views.Record:
        """One record"""
        result = await decisions.look_up(self.store, *parse_id(public_id))
        return views.Record.of(_record_or_raise(result))

    async def audit(self, given: inputs.AuditFilter) -> views.AuditPage:
        """Decisions and late successes, newest first"""
        record_id = parse_id(given.record)[0] if given.record else None
        query = AuditQuery(record_id, **given.conditions())
        start = parse_cursor(given.cursor, AuditPosition, query.keys) if given.cursor else None
        rows, end = await self.store.search.list_audit(query, limit=given.limit, after=start)
        entries = [Entry.of(row) for row in rows]
        return views.AuditPage(entries=entries, next=cursor(end, query.keys) if end else None)

    async def release(self, public_id: str, given: inputs.Release) -> Decided:
        """Free a key in doubt, so that its next retry reaches the backend"""
        return await self._decide(public_id, "release", given)

    async def complete(self, public_id: str, given: inputs.Completion) -> Decided:
        """Give a record in doubt the response to replay"""
        return await self._decide(public_id, "complete", given)

    async def erase(self, public_id: str, given: inputs.Erasure) -> Decided:
        """Drop a completed record's response and remembered values, and keep its key taken"""
        return await self._decide(public_id, "erase", given)

    async def reopen(self, public_id: str, given: inputs.Reopening) -> Decided:
        """Put a record that a probe or an operator completed back into doubt"""
        return await self._decide(public_id, "reopen", given)

    async def decide_many(self, given: inputs.Bulk) -> views.BulkResults:
        """Many decisions, each with a result of its own"""
        asked = [(item.id, item.action, item) for item in given.decisions]
        results = await self._run(asked, given.reason, given.dry_run)
        shown = [
            views.BulkResult.of(item.id, item.action, result)
            for item, result in zip(given.decisions, results, strict=True)
        ]
        return views.BulkResults(dry_run=given.dry_run, results=shown)

    async def losses(self) -> views.HistoryLosses:
        """The commits that the database lost in the last week, newest first"""
        losses = await self.store.history.losses()
        shown = [views.HistoryLoss.copied_from(each, summary=str(each)) for each in losses]
        return views.HistoryLosses(paused=any(each.stops_payments for each in shown), losses=shown)

    async def resume(self, given: inputs.Resumption) -> views.Resumed:
        """Accept new keys again, after a loss that the proxies could not wholly repair"""
        losses = await self.store.history.resume(self.name, given.reason)
        return views.Resumed(losses=[str(each) for each in losses])

    def response_to_store(self, given: ResponseInput) -> Response:
        body, limit = given.body.encode(), self.settings.limits.response_body
        if len(body) > limit:
            detail = f"body: expected at most {limit} bytes (limits.response_body)"
            raise OperatorError("invalid", detail)
        headers = [(name.encode(), value.strip().encode()) for name, value in given.headers.items()]
        return Response(given.status, headers, body)

    async def _decide(self, public_id: str, action: Action, given: inputs.WithReason) -> Decided:
        [result] = await self._run([(public_id, action, given)], given.reason, is_dry_run=False)
        return Decided.copied_from(
            _record_or_raise(result),
            action=action,
            id=views.id_after_reopening(result) or public_id,
            state=_STATE_AFTER.get(action, "completed"),
            decided=Entry.of(result.earlier) if result.earlier else None,
        )

    async def _run(self, asked: _Asked, reason: str, is_dry_run: bool) -> list[DecisionResult]:
        """A decision with an invalid id or response fails alone."""
        results: dict[int, DecisionResult] = {}
        valid: dict[int, ManualDecision] = {}
        records = await self._records_to_fill_from(asked)
        for index, (public_id, action, given) in enumerate(asked):
            try:
                decision = ManualDecision(action, *parse_id(public_id))
                if isinstance(given, inputs.WithForce):
                    decision = decision._replace(force=given.force)
                elif isinstance(given, ResponseInput):
                    # If the attempt is over, the runner refuses the decision and says why.
                    record = records.get((decision.id, decision.attempt))
                    filled = self._filled_in(given, record) if record else given
                    decision = decision._replace(response=self.response_to_store(filled))
                valid[index] = decision
            except OperatorError as error:
                results[index] = DecisionResult(None, Rejection(error.code, error.detail))
        runner = decisions.DecisionRunner(self.store, self.name, reason)
        run = runner.dry_run if is_dry_run else runner.apply
        results.update(zip(valid, await run(list(valid.values())), strict=True))
        return [results[index] for index in range(len(asked))]

    async def _records_to_fill_from(self, asked: _Asked) -> dict[tuple[bytes, str], RecordDetails]:
        """The records of the completions that have placeholders, by id and attempt."""
        ids = []
        for public_id, _, given in asked:
            if isinstance(given, ResponseInput) and any(names_in([given.headers, given.body])):
                with suppress(OperatorError):
                    ids.append(parse_id(public_id)[0])
        return {(each.id, each.attempt): each for each in await self.store.search.details(ids)}

    def _filled_in(self, given: ResponseInput, record: RecordDetails) -> ResponseInput:
        """Braces around a name that no route remembers stay, as in a link's template."""
        values = record.placeholders()
        for field, template in (("headers", given.headers), ("body", given.body)):
            for name in names_in(template):
                may_be_remembered = name in self.remembered_names or record.remembered is None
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
