"""The `verify` command: repeats a real payment, without and with the rules, and counts.

Each case in `CaseRunner` makes one payment with a new key, and sends it more than once in a way
that happens in production. `Verification` runs the cases against a temporary proxy, and removes
that however the run ends. `run`, at the end, is the command.
"""

import asyncio
import json
import secrets
import signal
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import typer
import uvloop

from proxy.config import Settings
from proxy.config.loader import SettingsWithOrigins, load_with_origins
from proxy.core.transitions import Event
from proxy.doubts.probes.controls import FOUND_DECOY
from proxy.errors import NoResponse, NotSent, SetupError, printable
from proxy.http.client import Client, OutboundClient
from proxy.messages import Response, joined
from proxy.onboarding.files import BadInput
from proxy.onboarding.http_file import Sample, header_of, read_sample
from proxy.onboarding.verify_proxy import (
    MAX_RESPONSE_BYTES,
    InjectedFailure,
    TemporaryProxy,
    Traffic,
    temporary_database,
    temporary_proxy,
)
from proxy.onboarding.verify_report import (
    Advice,
    Advisor,
    Case,
    ProgressPrinter,
    Report,
    SampleRefused,
    report_as_json,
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
# These times are arbitrary. They keep a run under a minute or so.
_PAUSE_S = 0.25  # Between retries.
_PROBE_S = 5.0  # For the probe to find a payment, in case the backend lists it late.
_LONGEST_ABSENCE_S = 30.0  # If a probe can free a key within this time, wait and see.
_OWN_TYPE = "urn:idempotency-proxy:"

_SHOWN_TO_ANOTHER = "another customer was shown the response"
_MISSED_PAID = "the probe did not find a payment that was made"
_FOUND_UNPAID = "the probe found a payment that was never made"

Header = tuple[str, str]


class Reply(NamedTuple):
    """What a caller got."""

    status: int | None
    kind: str = ""  # "replayed", or the code of one of the proxy's errors
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status} {self.kind}".strip() if self.status else "no answer"


def backend_timeout_s(advisor: Advisor) -> float:
    """How long to wait for the backend. The least, 30 seconds, is arbitrary."""
    return max(advisor.rule.timeout if advisor.rule else 0, 30)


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
        if sample.header("Host") is None or settings.upstream.host == "rewrite":
            sample = sample.with_header("Host", proxy.relay.backend_host.decode())
        self._sample = sample
        # A client may resend a request on a reused connection, so none is kept for reuse.
        self._direct = OutboundClient(Client(proxy.relay.url, keepalive_s=0))
        self._guarded = OutboundClient(Client(proxy.proxy_url, keepalive_s=0))

    async def cases(
        self, credential: Header | None, other_caller: Header | None = None
    ) -> AsyncIterator[Case]:
        """Run the cases, and yield each result as it ends. Raises SampleRefused."""
        await self._check_sample_is_forwarded()
        for client in (self._direct, self._guarded):
            yield await self._lost_response(client)
            yield await self._at_once(client)
        kinds = [False]
        if self._rule.format == "any" and self._rule.max_key_length >= _UUID_LENGTH:
            # The rules protect a random UUID in ways that they cannot protect `order-1042`.
            yield (case := await self._plain_key())
            kinds += [True] if case.stored else []
        for is_plain in kinds:
            if credential:
                yield await self._new_credential(credential, is_plain=is_plain)
            if other_caller:
                yield await self._other_caller(other_caller, is_plain=is_plain)
        yield await self._broken_connection()
        if self._rule.probe and self._rule.mode != "off":
            yield await self._lost_request()

    async def _check_sample_is_forwarded(self) -> None:
        """Send a copy that the relay drops, so that a refusal shows before anything is paid."""
        key, traffic = self._begin("request lost")
        got = await self._send(self._guarded, key)
        if not traffic.copies:
            raise SampleRefused(self._refusal(got))

    async def _lost_response(self, client: OutboundClient) -> Case:
        """The caller hangs up after the backend has responded, and then retries."""
        key, traffic = self._begin("late")
        first = asyncio.create_task(self._send(client, key))
        responded = asyncio.create_task(traffic.responded.wait())
        try:
            await asyncio.wait([first, responded], return_when=asyncio.FIRST_COMPLETED)
            got = [first.result() if first.done() else Reply(None)]
        finally:
            first.cancel()  # the caller hangs up
            responded.cancel()
            traffic.release.set()
        await self._stored(traffic, got[0])
        got += await self._retry(client, key, "in_progress", backend_timeout_s(self._advisor))
        return await self._case("lost_answer", "a retry after a lost answer", client, traffic, got)

    async def _at_once(self, client: OutboundClient) -> Case:
        key, traffic = self._begin()
        got = await asyncio.gather(*(self._send(client, key) for _ in range(AT_ONCE)))
        return await self._case("at_once", "eight at once", client, traffic, got)

    async def _plain_key(self) -> Case:
        """The rules or the backend may refuse such a key, which is safe."""
        (key, traffic), client = self._begin(is_plain=True), self._guarded
        got = [await self._send(client, key)]
        if await self._stored(traffic, None):
            got += await self._retry(client, key, "in_progress", backend_timeout_s(self._advisor))
        title = "a retry with a key that is no UUID"
        case = await self._case("plain_key", title, client, traffic, got, must_pay=False)
        if not case.stored:
            case.advice.append(Advice(f"Such a key got {got[0]}, so clients must send UUIDs."))
        return case

    async def _new_credential(self, header: Header, *, is_plain: bool) -> Case:
        title = "a retry with a new credential"
        case, got = await self._repeat_with(header, "new_credential", title, is_plain=is_plain)
        if case.failed:
            case.advice = case.advice if case.unguarded else [self._advisor.for_new_credential()]
        elif got.kind == "replayed":
            case.advice += filter(None, [self._advisor.for_shared_response(header[0])])
        elif got.kind != "caller_changed":
            why = f"The new credential got {got}, so this does not show what a good one gets."
            case.advice.append(Advice(why))
        return case

    async def _other_caller(self, header: Header, *, is_plain: bool) -> Case:
        title = "the same request from another customer"
        case, got = await self._repeat_with(header, "other_caller", title, is_plain=is_plain)
        case.callers, case.advice = 2, []  # Each of them may pay once.
        if got.kind == "replayed":
            case.fail(_SHOWN_TO_ANOTHER, self._advisor.for_other_caller(header[0]))
        elif got.kind != "caller_changed" and case.stored < 2:
            why = f"The other customer got {got}, so this does not show what a real one gets."
            case.advice.append(Advice(why))
        return case

    async def _repeat_with(
        self, header: Header, name: str, title: str, *, is_plain: bool
    ) -> tuple[Case, Reply]:
        """Pays, and then sends the same request with one header changed."""
        (key, traffic), client = self._begin(is_plain=is_plain), self._guarded
        got = [await self._send(client, key)]
        await self._stored(traffic, got[0])
        if got[0].kind == "upstream_timeout":  # The response came late, and is being stored.
            got += await self._retry(client, key, "in_progress", _PROBE_S)
        got.append(await self._send(client, key, self._sample.with_header(*header)))
        if is_plain:
            name, title = f"{name}_plain_key", f"{title}, and a key that is no UUID"
        return await self._case(name, title, client, traffic, got), got[-1]

    async def _broken_connection(self) -> Case:
        """The backend's response never reaches the proxy, which leaves the key in doubt."""
        (key, traffic), client, probe = (
            self._begin("response lost"),
            self._guarded,
            self._rule.probe,
        )
        got = [await self._send(client, key)]
        await self._stored(traffic, got[0])
        wait_s = _PROBE_S if probe else 0
        if probe and probe.absent_after is not None:
            freed_after_s = self._rule.policy.deadline_s + probe.absent_after
            wait_s += freed_after_s if freed_after_s <= _LONGEST_ABSENCE_S else 0
        got += await self._retry(client, key, "outcome_unknown", wait_s)
        name, title = "broken_connection", "a retry after the backend's connection broke"
        if probe:
            name, title = "probe", "a retry through the probe"
        case = await self._case(name, title, client, traffic, got, was_in_doubt=True)
        if probe and got[-1].kind == "outcome_unknown":
            if FOUND_DECOY in (note := await self._probe_result(key) or "it was not asked"):
                case.fail(_FOUND_UNPAID, self._advisor.for_false_positive_probe())
            else:
                case.fail(_MISSED_PAID, self._advisor.for_false_negative_probe(note))
        return case

    async def _lost_request(self) -> Case:
        """The request never reaches the backend, so the probe must not find a payment."""
        (key, traffic), client = self._begin("request lost"), self._guarded
        got = [await self._send(client, key), await self._send(client, key)]
        title = "the probe, for a request that never arrived"
        case = await self._case("probe_unpaid", title, client, traffic, got, must_pay=False)
        is_found = got[1].kind == "replayed" and not traffic.responses
        if is_found or FOUND_DECOY in (await self._probe_result(key) or ""):
            case.fail(_FOUND_UNPAID, self._advisor.for_false_positive_probe())
        return case

    def _begin(
        self, injected: InjectedFailure | None = None, *, is_plain: bool = False
    ) -> tuple[str, Traffic]:
        longest = self._rule.max_key_length
        key = str(uuid.uuid4()) if longest >= _UUID_LENGTH else secrets.token_hex(8)[:longest]
        if is_plain:
            key = f"verify-{secrets.token_hex(6)}"
        return key, self._proxy.relay.watch(self._sample.request(key), injected)

    async def _send(self, client: OutboundClient, key: str, sample: Sample | None = None) -> Reply:
        request = (sample or self._sample).request(key)
        timeout_s = 2 * backend_timeout_s(self._advisor) + self._rule.wait
        try:
            return _reply_of(
                await client.fetch(
                    request._replace(timeout_s=timeout_s, max_response_bytes=MAX_RESPONSE_BYTES)
                )
            )
        except NoResponse:
            return Reply(None)

    async def _retry(
        self, client: OutboundClient, key: str, code: str, for_s: float
    ) -> list[Reply]:
        """Retry for up to `for_s` seconds, while the proxy responds with the error `code`."""
        give_up, got = time.monotonic() + for_s, [await self._send(client, key)]
        while client is self._guarded and got[-1].kind == code and time.monotonic() < give_up:
            await asyncio.sleep(_PAUSE_S)
            got.append(await self._send(client, key))
        return got

    async def _stored(self, traffic: Traffic, got: Reply | None) -> list[Response]:
        """Wait for the backend, and return those of its responses that the rule stores.

        If there are none and `got` is given, raise SampleRefused with the reason.
        """
        for forward in traffic.forwards:
            await forward.wait()
        most = self._limits.response_body
        stored = [
            each for each in traffic.responses if classify(self._rule, each, most) is Event.SUCCEED
        ]
        if stored or got is None:
            return stored
        if traffic.responses:
            raise SampleRefused(self._advisor.for_backends_refusal(traffic.responses[0]))
        if traffic.failures:
            raise SampleRefused(Advice(f"The backend gave no answer: {traffic.failures[0]}."))
        raise SampleRefused(self._refusal(got))

    async def _case(
        self,
        name: str,
        title: str,
        client: OutboundClient,
        traffic: Traffic,
        got: list[Reply],
        *,
        was_in_doubt: bool = False,
        must_pay: bool = True,
    ) -> Case:
        stored = await self._stored(traffic, got[-1] if must_pay else None)
        arrived = sum(not isinstance(each, NotSent) for each in traffic.failures)
        case = Case(
            name,
            title,
            "rules" if client is self._guarded else "backend",
            sent=len(got),
            reached=len(traffic.responses) + arrived,
            stored=len(stored),
            differed=len({(a.status, a.body, joined(a.headers, b"location")) for a in stored}) > 1,
            unguarded=client is self._guarded and traffic.unguarded > 0,
            replies=list(map(str, got)),
        )
        if case.through == "rules" and case.reached > 1:
            if case.unguarded:
                case.advice.append(self._advisor.for_unguarded())
            elif case.failed or was_in_doubt:
                # If the TTL has not passed, the key cannot have expired. It was in doubt,
                # because the first response came too late to be stored.
                was_in_doubt |= time.monotonic() - traffic.began_at < self._rule.policy.ttl_s
                case.advice.append(self._advisor.for_freed_key(was_in_doubt=was_in_doubt))
        return case

    def _refusal(self, got: Reply) -> Advice:
        if got.detail:
            return self._advisor.for_proxys_refusal(got.kind, got.detail)
        return Advice(f"The rules did not forward the sample, which got {got}.")

    async def _probe_result(self, key: str) -> str | None:
        rows, _ = await self._proxy.store.search.list_records(
            SearchQuery(state="in_doubt"), limit=AT_ONCE
        )
        return next((row.probe_result for row in rows if key in row.key), None)


def _reply_of(response: Response) -> Reply:
    if joined(response.headers, b"idempotent-replayed"):
        return Reply(response.status, "replayed")
    if response.body.startswith(b'{"type": "%b' % _OWN_TYPE.encode()):
        problem = json.loads(response.body)
        return Reply(response.status, problem["code"], problem["detail"])
    return Reply(response.status)


class Interrupted(SetupError):
    exit_status = 130


class Verification:
    def __init__(
        self,
        loaded: SettingsWithOrigins,
        sample: Sample,
        credential: Header | None,
        other_caller: Header | None,
    ) -> None:
        self._settings, self._sample = loaded.settings, sample
        self._credential, self._other_caller = credential, other_caller
        self._advisor = Advisor(loaded, sample)
        self._is_interrupted = False
        self._cases_task: asyncio.Task[None] | None = None

    def run(self, on_case: Callable[[Case], None]) -> Report:
        """Run every case, calling `on_case` after each. Raises SetupError."""
        report = Report()
        with self._deferring_signals(), temporary_database() as url:
            uvloop.run(self._run_cases(url, report, on_case))
        if self._is_interrupted:
            raise Interrupted("Stopped. Payments that had been sent may have been made.")
        return report

    async def _run_cases(self, url: str, report: Report, on_case: Callable[[Case], None]) -> None:
        async def run_all(runner: CaseRunner) -> None:
            try:
                async for case in runner.cases(self._credential, self._other_caller):
                    report.cases.append(case)
                    on_case(case)
            except SampleRefused as refusal:
                report.refusal = refusal.advice

        async with temporary_proxy(self._settings, url, backend_timeout_s(self._advisor)) as proxy:
            runner = CaseRunner(proxy, self._settings, self._sample, self._advisor)
            self._cases_task = asyncio.create_task(run_all(runner))
            if self._is_interrupted:
                self._cases_task.cancel()
            with suppress(asyncio.CancelledError):
                await self._cases_task

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Let a signal cancel only the cases, so that it cannot interrupt the clean-up."""

        def note(*_: object) -> None:
            self._is_interrupted = True
            if (task := self._cases_task) and not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _other_header(flag: str, text: str | None, sample: Sample) -> Header | None:
    if text is None:
        return None
    if (header := header_of(text)) is None:
        raise BadInput(flag, "expected a header, as 'NAME: VALUE'")
    if sample.header(header[0]) == header[1]:
        raise BadInput(flag, f"expected another value than the sample's own {header[0]}")
    return header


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
    try:
        # The file's database is never used, so a variable that it names need not be set.
        loaded = load_with_origins(
            config, flags | {"database_url": "postgresql://database.invalid"}
        )
        url = loaded.settings.upstream.url
        sample = read_sample(request, url)
        credential = _other_header("--other-credential", other_credential, sample)
        caller = _other_header("--other-caller", other_caller, sample)
        warning = printable(
            f"This makes real payments: up to {MAX_PAYMENTS} of {sample.method} {sample.path} "
            f"at {url}."
        )
        if not yes:
            raise SetupError(f"{warning} If that is a staging backend, add --yes.")
        typer.echo(f"{warning}\nStarting a proxy with a temporary database.", err=True)
        logs.configure("text", "error")
        progress = ProgressPrinter(to_stderr=as_json)
        report = Verification(loaded, sample, credential, caller).run(progress.show)
    except SetupError as error:
        error.exit_status = max(error.exit_status, 2)  # 1 means that the rules failed
        if as_json:
            typer.echo(json.dumps({"passed": False, "error": str(error), "cases": []}, indent=2))
        raise
    progress.conclude(report)
    if as_json:
        typer.echo(json.dumps(report_as_json(report), indent=2))
    return report.exit_status
