"""The cases that `verify` plays. Each is one new payment, sent more than once."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple

from proxy.config import Settings
from proxy.core.transitions import Event
from proxy.errors import NoResponse, NotSent
from proxy.http.client import Client
from proxy.http.outbound import OutboundClient
from proxy.messages import Response, joined
from proxy.onboarding.cures import Cures
from proxy.onboarding.findings import Advice, Case, SampleRefused
from proxy.onboarding.samples import Sample
from proxy.onboarding.stages import Stage
from proxy.onboarding.taps import MAX_ANSWER_BYTES, Mishap, Tally
from proxy.rules.classify import classify
from proxy.rules.values import StatusSet
from proxy.store.search import SearchQuery

AT_ONCE = 8
MOST_PAYMENTS = 2 * (2 + AT_ONCE) + 2 + 2 + 1  # if the rules stop nothing

_UUID_LENGTH = 36
_PAUSE_S = 0.25
_PROBE_S = 5.0  # for a backend whose listing lags
_LONGEST_ABSENCE_S = 30.0  # a probe that would free a key sooner than this is waited for
_OWN_TYPE = "urn:idempotency-proxy:"


class Heard(NamedTuple):
    """What a caller got."""

    status: int | None
    kind: str = ""  # "replayed", or the code of one of the proxy's errors
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status} {self.kind}".strip() if self.status else "no answer"


def patience_s(cures: Cures) -> float:
    """How long the backend has to answer."""
    return max(cures.rule.timeout if cures.rule else 0, 30)


class Trials:
    def __init__(self, stage: Stage, settings: Settings, sample: Sample, cures: Cures) -> None:
        self._stage, self._cures, self._limits = stage, cures, settings.limits
        # Where no rule applies, a 2xx counts.
        self._rule = cures.rule or settings.rules[0].with_changes(
            outcomes=(),
            store_statuses=StatusSet.of((range(200, 300),)),
            doubt_statuses=StatusSet(),
            probe=None,
        )
        if sample.header("Host") is None or settings.upstream.host == "rewrite":
            sample = sample.with_header("Host", stage.tap.backend_host.decode())
        self._sample = sample
        # With no connection kept, nothing is ever resent unasked.
        self._straight = OutboundClient(Client(stage.tap.url, keepalive_s=0))
        self._guarded = OutboundClient(Client(stage.proxy_url, keepalive_s=0))

    async def cases(self, credential: tuple[str, str] | None) -> AsyncIterator[Case]:
        """Raises SampleRefused."""
        await self._rehearse()
        for way in (self._straight, self._guarded):
            yield await self._lost_answer(way)
            yield await self._at_once(way)
        if credential:
            yield await self._new_credential(*credential)
        yield await self._broken_connection()
        if self._rule.probe and self._rule.mode != "off":
            yield await self._lost_request()

    async def _rehearse(self) -> None:
        """If the rules refuse the sample, that shows before anything has been paid."""
        key, tally = self._begin("request lost")
        heard = await self._send(self._guarded, key)
        if not tally.copies:
            raise SampleRefused(self._refusal(heard))

    async def _lost_answer(self, way: OutboundClient) -> Case:
        key, tally = self._begin("late")
        first = asyncio.create_task(self._send(way, key))
        answered = asyncio.create_task(tally.answered.wait())
        try:
            await asyncio.wait([first, answered], return_when=asyncio.FIRST_COMPLETED)
            heard = [first.result() if first.done() else Heard(None)]
        finally:
            first.cancel()  # the caller hangs up
            answered.cancel()
            tally.release.set()
        await self._stored(tally, heard[0])
        heard += await self._retry(way, key, "in_progress", patience_s(self._cures))
        return await self._case("lost_answer", "a retry after a lost answer", way, tally, heard)

    async def _at_once(self, way: OutboundClient) -> Case:
        key, tally = self._begin()
        heard = await asyncio.gather(*(self._send(way, key) for _ in range(AT_ONCE)))
        return await self._case("at_once", "eight at once", way, tally, heard)

    async def _new_credential(self, name: str, value: str) -> Case:
        (key, tally), way = self._begin(), self._guarded
        heard = [await self._send(way, key)]
        await self._stored(tally, heard[0])
        heard.append(await self._send(way, key, self._sample.with_header(name, value)))
        title = "a retry with a new credential"
        case = await self._case("new_credential", title, way, tally, heard)
        if case.failed:
            case.advice = case.advice if case.unguarded else [self._cures.for_new_credential()]
        elif heard[1].kind == "replayed":
            case.advice += filter(None, [self._cures.for_shared_answer(name)])
        elif heard[1].kind != "caller_changed":
            why = f"The new credential got {heard[1]}, so this does not show what a good one gets."
            case.advice.append(Advice(why))
        elif self._rule.key_scheme.unique_keys == "uuids":
            why = "That holds because this key has a UUID. If your clients' keys have none:"
            case.advice.append(Advice(why, "unique_keys: always"))
        return case

    async def _broken_connection(self) -> Case:
        (key, tally), way, probe = self._begin("answer lost"), self._guarded, self._rule.probe
        heard = [await self._send(way, key)]
        await self._stored(tally, heard[0])
        wait_s = _PROBE_S if probe else 0
        if probe and probe.absent_after is not None:
            freed_after_s = self._rule.policy.deadline_s + probe.absent_after
            wait_s += freed_after_s if freed_after_s <= _LONGEST_ABSENCE_S else 0
        heard += await self._retry(way, key, "outcome_unknown", wait_s)
        name, title = "broken_connection", "a retry after the backend's connection broke"
        if probe:
            name, title = "probe", "a retry through the probe"
        case = await self._case(name, title, way, tally, heard, was_in_doubt=True)
        if probe and heard[-1].kind == "outcome_unknown":
            case.advice.append(self._cures.for_blind_probe(await self._probe_result(key)))
        return case

    async def _lost_request(self) -> Case:
        (key, tally), way = self._begin("request lost"), self._guarded
        heard = [await self._send(way, key), await self._send(way, key)]
        title = "the probe, for a request that never arrived"
        case = await self._case("probe_unpaid", title, way, tally, heard, must_pay=False)
        if heard[1].kind == "replayed" and not tally.answers:
            case.advice.append(self._cures.for_credulous_probe())
        return case

    def _begin(self, mishap: Mishap | None = None) -> tuple[str, Tally]:
        longest = self._rule.max_key_length
        key = str(uuid.uuid4()) if longest >= _UUID_LENGTH else secrets.token_hex(8)[:longest]
        return key, self._stage.tap.watch(self._sample.request(key), mishap)

    async def _send(self, way: OutboundClient, key: str, sample: Sample | None = None) -> Heard:
        request = (sample or self._sample).request(key)
        timeout_s = 2 * patience_s(self._cures) + self._rule.wait
        try:
            return _heard(
                await way.fetch(
                    request._replace(timeout_s=timeout_s, max_answer_bytes=MAX_ANSWER_BYTES)
                )
            )
        except NoResponse:
            return Heard(None)

    async def _retry(self, way: OutboundClient, key: str, code: str, for_s: float) -> list[Heard]:
        """As a patient client does, for as long as the proxy answers with `code`."""
        give_up, heard = time.monotonic() + for_s, [await self._send(way, key)]
        while way is self._guarded and heard[-1].kind == code and time.monotonic() < give_up:
            await asyncio.sleep(_PAUSE_S)
            heard.append(await self._send(way, key))
        return heard

    async def _stored(self, tally: Tally, heard: Heard | None) -> list[Response]:
        """The answers that the rule stores. With `heard`, having none is a refusal."""
        for passage in tally.passages:
            await passage.wait()
        most = self._limits.response_body
        stored = [
            each for each in tally.answers if classify(self._rule, each, most) is Event.SUCCEED
        ]
        if stored or heard is None:
            return stored
        if tally.answers:
            raise SampleRefused(self._cures.for_backends_refusal(tally.answers[0]))
        if tally.failures:
            raise SampleRefused(Advice(f"The backend gave no answer: {tally.failures[0]}."))
        raise SampleRefused(self._refusal(heard))

    async def _case(
        self,
        name: str,
        title: str,
        way: OutboundClient,
        tally: Tally,
        heard: list[Heard],
        *,
        was_in_doubt: bool = False,
        must_pay: bool = True,
    ) -> Case:
        stored = await self._stored(tally, heard[-1] if must_pay else None)
        arrived = sum(not isinstance(each, NotSent) for each in tally.failures)
        case = Case(
            name,
            title,
            "rules" if way is self._guarded else "backend",
            sent=len(heard),
            reached=len(tally.answers) + arrived,
            stored=len(stored),
            differed=len({(a.status, a.body, joined(a.headers, b"location")) for a in stored}) > 1,
            unguarded=way is self._guarded and tally.unguarded > 0,
            replies=list(map(str, heard)),
        )
        if case.through == "rules" and case.reached > 1:
            if case.unguarded:
                case.advice.append(self._cures.for_unguarded())
            elif case.failed or was_in_doubt:
                # If no answer can have expired yet, the first one came too late to be stored.
                was_in_doubt |= time.monotonic() - tally.began_at < self._rule.policy.ttl_s
                case.advice.append(self._cures.for_freed_key(was_in_doubt=was_in_doubt))
        return case

    def _refusal(self, heard: Heard) -> Advice:
        if heard.detail:
            return self._cures.for_proxys_refusal(heard.kind, heard.detail)
        return Advice(f"The rules did not forward the sample, which got {heard}.")

    async def _probe_result(self, key: str) -> str | None:
        rows, _ = await self._stage.store.search.list_records(
            SearchQuery(state="in_doubt"), limit=AT_ONCE
        )
        return next((row.probe_result for row in rows if key in row.key), None)


def _heard(answer: Response) -> Heard:
    if joined(answer.headers, b"idempotent-replayed"):
        return Heard(answer.status, "replayed")
    if answer.body.startswith(b'{"type": "%b' % _OWN_TYPE.encode()):
        problem = json.loads(answer.body)
        return Heard(answer.status, problem["code"], problem["detail"])
    return Heard(answer.status)
