"""The `verify` command: repeats a real payment, without and with the rules, and counts.

Each case in `CaseRunner` makes one payment with a new key, and sends it more than once in a way
that happens in production. `run`, at the end, is the command. It runs the cases against a temporary
proxy, and removes that however the run ends.
"""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

import typer
import uvloop

from proxy.config import Settings
from proxy.config.loader import SettingsWithOrigins, load_with_origins
from proxy.core.transitions import Event
from proxy.doubts.probes.controls import FOUND_DECOY
from proxy.doubts.probes.queries import TIMEOUT_S as PROBE_TIMEOUT_S
from proxy.errors import NotSent, SetupError, printable
from proxy.http.client import Client
from proxy.messages import Response, joined
from proxy.onboarding.files import BadInput
from proxy.onboarding.http_file import Header, Sample, header_of, read_sample
from proxy.onboarding.sandbox import temporary_database
from proxy.onboarding.verify_proxy import Loss, Payment, TemporaryProxy, fetch, temporary_proxy
from proxy.onboarding.verify_report import (
    Advice,
    Advisor,
    Case,
    Reply,
    Report,
    SampleRefused,
    Through,
)
from proxy.rules.classify import classify
from proxy.rules.values import StatusSet
from proxy.store.search import SearchQuery
from proxy.telemetry import logs

AT_ONCE = 8  # Arbitrary. The case's title says "eight".
# If the rules stop nothing: a lost response and AT_ONCE copies, both without and with the rules;
# two for a key that is no UUID; two each for a new credential and another caller, with both kinds
# of key; two for a broken connection; and one for a lost request.
MAX_PAYMENTS = 2 * (2 + AT_ONCE) + 2 + 2 * (2 + 2) + 2 + 1

_UUID_LENGTH = 36
_PLAIN_KEY = "verify-"  # How a key that is no UUID starts.
# These times are arbitrary. They keep a run under a minute or so.
_PAUSE_S = 0.25  # Between retries.
_PROBE_S = 5.0  # For the probe to find a payment, in case the backend lists it late.
_FIRST_RESULT_S = 4 * PROBE_TIMEOUT_S  # For a slow probe and its controls to give any result.
_LONGEST_ABSENCE_S = 30.0  # If a probe can free a key within this time, wait and see.
_MIN_TIMEOUT_S = 30.0  # For the backend to respond, if the rule's own `timeout` is shorter.

_SHOWN_TO_ANOTHER = "another customer was shown the response"
_MISSED_PAID = "the probe did not find a payment that was made"
_FOUND_UNPAID = "the probe found a payment that was never made"


class CaseRunner:
    def __init__(
        self, proxy: TemporaryProxy, settings: Settings, sample: Sample, advisor: Advisor
    ) -> None:
        self._proxy, self._advisor, self._limits = proxy, advisor, settings.limits
        # Where no rule applies, a 2xx counts.
        self._rule = advisor.rule or settings.rules[0].with_changes(
            outcomes=(),
            store_statuses=StatusSet.of((range(200, 300),)),
            doubt_statuses=StatusSet(),
            probe=None,
        )
        if "Host" not in sample.headers or settings.upstream.host == "rewrite":
            sample = sample.with_header("Host", proxy.relay.backend_host)
        self._sample = sample

    async def cases(
        self, credential: Header | None, other_caller: Header | None
    ) -> AsyncIterator[Case]:
        """Run the cases, and yield each result as it ends. Raises SampleRefused."""
        # The relay drops this copy, so a refusal by the rules shows before anything is paid.
        trial = self._begin(lose="request")
        await self._send(trial)
        if not trial.copies:
            raise SampleRefused(self._advisor.for_proxys_refusal(trial.replies[0]))
        for through in ("backend", "rules"):
            yield await self._lost_response(self._begin(through))
            yield await self._at_once(self._begin(through))
        kinds = [False]  # The values of `is_plain` to try.
        if self._rule.format == "any" and self._rule.max_key_length >= _UUID_LENGTH:
            # The rules protect a random UUID in ways that they cannot protect `order-1042`.
            yield (case := await self._plain_key(self._begin(is_plain=True)))
            kinds += [True] if case.stored else []
        for is_plain in kinds:
            if credential:
                yield await self._new_credential(self._begin(is_plain=is_plain), credential)
            if other_caller:
                yield await self._other_caller(self._begin(is_plain=is_plain), other_caller)
        yield await self._broken_connection(self._begin(lose="response"))
        if self._rule.probe and self._rule.mode != "off":
            yield await self._lost_request(self._begin(lose="request"))

    async def _lost_response(self, payment: Payment) -> Case:
        """The caller hangs up after the backend has responded, and then retries."""
        async with asyncio.TaskGroup() as tasks:
            payment.hangs_up = tasks.create_task(self._send(payment))
        payment.replies = payment.replies or [Reply()]
        await self._require_accepted(payment)
        await self._retry(payment, "in_progress", self._proxy.relay.timeout_s)
        return await self._count(payment, "lost_answer", "a retry after a lost response")

    async def _at_once(self, payment: Payment) -> Case:
        await asyncio.gather(*(self._send(payment) for _ in range(AT_ONCE)))
        await self._require_accepted(payment)
        return await self._count(payment, "at_once", "eight at once")

    async def _plain_key(self, payment: Payment) -> Case:
        """The rules or the backend may refuse such a key, which is safe."""
        got = await self._send(payment)
        if await self._accepted(payment):
            await self._retry(payment, "in_progress", self._proxy.relay.timeout_s)
        case = await self._count(payment, "plain_key", "a retry with a key that is no UUID")
        if not case.stored:
            case.advice.append(Advice(f"Such a key got {got}, so clients must send UUIDs."))
        return case

    async def _new_credential(self, payment: Payment, header: Header) -> Case:
        title = "a retry with a new credential"
        case = await self._repeat_with(payment, header, "new_credential", title)
        got = payment.replies[-1]
        if case.failed:
            case.advice = case.advice if case.unguarded else [self._advisor.for_new_credential()]
        elif got.kind == "replayed":
            case.advice += filter(None, [self._advisor.for_shared_response(header[0])])
        elif got.kind != "caller_changed":
            why = f"The new credential got {got}, so this does not show what a good one gets."
            case.advice.append(Advice(why))
        return case

    async def _other_caller(self, payment: Payment, header: Header) -> Case:
        title = "the same request from another customer"
        case = await self._repeat_with(payment, header, "other_caller", title)
        got = payment.replies[-1]
        case.callers, case.advice = 2, []  # Each of them may pay once.
        if got.kind == "replayed":
            case.fail(_SHOWN_TO_ANOTHER, self._advisor.for_other_caller(header[0]))
        elif got.kind != "caller_changed" and case.stored < 2:
            why = f"The other customer got {got}, so this does not show what a real one gets."
            case.advice.append(Advice(why))
        return case

    async def _repeat_with(self, payment: Payment, header: Header, name: str, title: str) -> Case:
        """Pay, and then send the same request with one header changed."""
        got = await self._send(payment)
        await self._require_accepted(payment)
        if got.kind == "upstream_timeout":  # The response came late, and is being stored.
            await self._retry(payment, "in_progress", _PROBE_S)
        await self._send(payment, self._sample.with_header(*header))
        if payment.key.startswith(_PLAIN_KEY):
            name, title = f"{name}_plain_key", f"{title}, and a key that is no UUID"
        return await self._count(payment, name, title)

    async def _broken_connection(self, payment: Payment) -> Case:
        """The backend's response never reaches the proxy, which leaves the key in doubt."""
        await self._send(payment)
        await self._require_accepted(payment)
        if (probe := self._rule.probe) is None:
            await self._send(payment)
            title = "a retry after the backend's connection broke"
            return await self._count(payment, "broken_connection", title)
        wait_s = _PROBE_S
        if probe.absent_after is not None:
            freed_after_s = self._rule.policy.deadline_s + probe.absent_after
            wait_s += freed_after_s if freed_after_s <= _LONGEST_ABSENCE_S else 0
        got, result = await self._retry_through_probe(payment, wait_s)
        case = await self._count(payment, "probe", "a retry through the probe")
        if got.kind == "outcome_unknown":
            if FOUND_DECOY in result:
                case.fail(_FOUND_UNPAID, self._advisor.for_false_positive_probe())
            else:
                case.fail(_MISSED_PAID, self._advisor.for_false_negative_probe(probe, result))
        return case

    async def _lost_request(self, payment: Payment) -> Case:
        """The request never reaches the backend, so the probe must not find a payment."""
        await self._send(payment)
        got, result = await self._retry_through_probe(payment, 0)
        title = "the probe, for a request that never arrived"
        case = await self._count(payment, "probe_unpaid", title)
        is_found = got.kind == "replayed" and not payment.forwards
        if is_found or FOUND_DECOY in result:
            case.fail(_FOUND_UNPAID, self._advisor.for_false_positive_probe())
        return case

    def _begin(
        self, through: Through = "rules", *, lose: Loss = None, is_plain: bool = False
    ) -> Payment:
        longest = self._rule.max_key_length
        key = str(uuid.uuid4()) if longest >= _UUID_LENGTH else secrets.token_hex(8)[:longest]
        if is_plain:
            key = _PLAIN_KEY + secrets.token_hex(6)
        self._proxy.relay.payment = payment = Payment(key, self._sample.request(key), through, lose)
        return payment

    async def _send(self, payment: Payment, changed: Sample | None = None) -> Reply:
        request = changed.request(payment.key) if changed else payment.request
        url = self._proxy.url if payment.through == "rules" else self._proxy.relay.url
        timeout_s = 2 * self._proxy.relay.timeout_s + self._rule.wait
        # A client may resend a request on a reused connection, so none is kept for reuse.
        reply = Reply.of(await fetch(Client(url, keepalive_s=0), request, timeout_s))
        payment.replies.append(reply)
        return reply

    async def _retry(self, payment: Payment, code: str, for_s: float) -> Reply:
        """Retry for up to `for_s` seconds, while the proxy responds with the error `code`."""
        give_up = time.monotonic() + for_s
        while True:
            got = await self._send(payment)
            if payment.through == "backend" or got.kind != code or time.monotonic() >= give_up:
                return got
            await asyncio.sleep(_PAUSE_S)

    async def _retry_through_probe(self, payment: Payment, for_s: float) -> tuple[Reply, str]:
        """The last reply and, if the key is still in doubt, what the probe found.

        A retry is not held until a slow probe ends, so its refusal alone says nothing of the probe.
        """
        got = await self._retry(payment, "outcome_unknown", for_s)
        give_up = time.monotonic() + _FIRST_RESULT_S
        while got.kind == "outcome_unknown" and time.monotonic() < give_up:
            query = SearchQuery(state="in_doubt")
            doubts, _ = await self._proxy.store.search.list_records(query, limit=AT_ONCE)
            doubt = next((each for each in doubts if payment.key in each.key), None)
            if doubt and doubt.probe_result:
                return got, doubt.probe_result
            await asyncio.sleep(_PAUSE_S)
            if doubt is None:  # The probe has settled it since.
                got = await self._send(payment)
        return got, "it was not asked"

    async def _accepted(self, payment: Payment) -> list[Response]:
        """Wait for the backend, and return those of its responses that the rule stores."""
        responses = [each for each in await payment.results() if isinstance(each, Response)]
        limit = self._limits.response_body
        return [each for each in responses if classify(self._rule, each, limit) is Event.SUCCEED]

    async def _require_accepted(self, payment: Payment) -> None:
        if await self._accepted(payment):
            return
        if results := await payment.results():
            raise SampleRefused(self._advisor.for_backends_refusal(results[0]))
        raise SampleRefused(self._advisor.for_proxys_refusal(payment.replies[-1]))

    async def _count(self, payment: Payment, name: str, title: str) -> Case:
        stored = await self._accepted(payment)
        distinct = {(each.status, each.body, joined(each.headers, b"location")) for each in stored}
        case = Case(
            name,
            title,
            payment.through,
            sent=len(payment.replies),
            reached=sum(not isinstance(each, NotSent) for each in await payment.results()),
            stored=len(stored),
            differed=len(distinct) > 1,
            unguarded=payment.unguarded,
            replies=list(map(str, payment.replies)),
        )
        was_lost = payment.lose == "response"
        if case.unguarded and case.reached > 1:
            case.advice.append(self._advisor.for_unguarded())
        elif case.failed or (was_lost and case.reached > 1):
            # Within its TTL, a key cannot have expired. It was in doubt, because the first
            # response came too late to be stored.
            is_recent = time.monotonic() - payment.began_at < self._rule.policy.ttl_s
            case.advice.append(self._advisor.for_freed_key(was_in_doubt=was_lost or is_recent))
        return case


class Interrupted(SetupError):
    exit_status = 130


def _other_header(flag: str, text: str | None, sample: Sample) -> Header | None:
    if text is None:
        return None
    if (header := header_of(text)) is None:
        raise BadInput(flag, "expected a header, as 'NAME: VALUE'")
    if sample.headers.get(header[0]) == header[1]:
        raise BadInput(flag, f"expected another value than the sample's own {header[0]}")
    return header


async def _verify(
    loaded: SettingsWithOrigins,
    sample: Sample,
    credential: Header | None,
    other_caller: Header | None,
    report: Report,
) -> None:
    advisor = Advisor(loaded, sample)
    timeout_s = max(advisor.rule.timeout if advisor.rule else 0, _MIN_TIMEOUT_S)
    try:
        with temporary_database("idempotency-verify-") as (_, url):
            async with temporary_proxy(loaded.settings, url, timeout_s) as proxy:
                runner = CaseRunner(proxy, loaded.settings, sample, advisor)
                async for case in runner.cases(credential, other_caller):
                    report.add(case)
    except SampleRefused as refusal:
        report.refusal = refusal.advice
    except asyncio.CancelledError:
        raise Interrupted("Stopped. Payments that had been sent may have been made.") from None


def run(
    config: Path | None,
    flags: dict[str, str | None],
    request: Path,
    other_credential: str | None,
    other_caller: str | None,
    *,
    yes: bool,
    as_json: bool,
) -> int:
    """Run the command, and return its exit status."""
    report = Report(as_json=as_json)
    try:
        # The file's database is never used, so a variable that it names need not be set.
        loaded = load_with_origins(config, flags | {"database_url": "postgresql://unused.invalid"})
        url = loaded.settings.upstream.url
        sample = read_sample(request, url)
        credential = _other_header("--other-credential", other_credential, sample)
        caller = _other_header("--other-caller", other_caller, sample)
        payments = f"up to {MAX_PAYMENTS} of {sample.method} {sample.path} at {url}"
        warning = printable(f"This makes real payments: {payments}.")
        if not yes:
            raise SetupError(f"{warning} If that is a staging backend, add --yes.")
        typer.echo(f"{warning}\nStarting a proxy with a temporary database.", err=True)
        logs.configure("text", "error")
        uvloop.run(_verify(loaded, sample, credential, caller, report))
    except SetupError as error:
        error.exit_status = max(error.exit_status, 2)  # 1 means that the rules failed.
        if as_json:
            typer.echo(json.dumps({"passed": False, "error": str(error), "cases": []}, indent=2))
        raise
    report.conclude()
    return report.exit_status
