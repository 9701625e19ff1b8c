"""`verify` against a real backend. What it reports is compared with that backend's ledger."""

import asyncio
import json
import signal
from collections import Counter

import psutil
import pytest
import yaml

from proxy.config.loader import load_with_origins
from proxy.doubts.probes import prober
from proxy.onboarding import verify
from proxy.onboarding.http_file import read_sample
from proxy.onboarding.verify_proxy import temporary_proxy
from proxy.onboarding.verify_report import Advisor, SampleRefused
from tests.rig import COMMAND, Gate, answer, charge, free_port, reset, run
from tests.rig.proxy import environment

SAMPLE = """POST https://production.invalid/pay
Authorization: Bearer first
Idempotency-Key: {{key}}

{"amount": 100}
"""
NEW_TOKEN = ("Authorization", "Bearer second")


@pytest.fixture
def files(tmp_path, backend):
    def write(route, sample=SAMPLE, **more):
        fields = {"upstream": {"url": backend.url}, **more}
        fields["routes"] = [{"path": "/pay", **route}]
        (tmp_path / "proxy.yaml").write_text(yaml.safe_dump(fields))
        (tmp_path / "payment.http").write_text(sample)
        return "--config", tmp_path / "proxy.yaml", "--request", tmp_path / "payment.http"

    return write


@pytest.fixture
def play(files, database_url):
    """The cases through the rules, by name. It spares the command's start and its database."""

    async def play(route, sample=SAMPLE, credential=None, other_caller=None, **more):
        _, config, _, request = files(route, sample, **more)
        loaded = load_with_origins(config)
        sample = read_sample(request, loaded.settings.upstream.url)
        async with temporary_proxy(loaded.settings, database_url, 30) as proxy:
            played = verify.CaseRunner(proxy, loaded.settings, sample, Advisor(loaded, sample))
            cases = [case async for case in played.cases(credential, other_caller)]
        return {case.name: case for case in cases if case.through == "rules"}

    return play


def suggested_fixes(cases, *, failed=True):
    return {
        name: case.advice[0].yaml
        for name, case in cases.items()
        if case.failed == failed and case.advice
    }


def leftovers(folder):
    running = psutil.process_iter(["cmdline"])
    return [*folder.iterdir(), *(p for p in running if str(folder) in str(p.info["cmdline"]))]


async def test_it_counts_what_the_ledger_has_and_touches_nothing_else(files, backend, folder):
    async def status(exchange):
        paid = backend.received(exchange.path.rpartition("/")[2])
        exchange.answer(200 if paid else 404, {"id": 1})

    backend.on("/status", status)
    arguments = files(
        {"mode": "shadow", "probe": {"path": "/status/{key}"}},
        listen=f"127.0.0.1:{backend.port}",
        database={"url": "${NOT_SET}"},
        notify=[{"url": f"{backend.url}/events", "secret": "whsec_" + "A" * 32}],
    )
    unasked = await run("verify", *arguments)
    assert (unasked.returncode, backend.ledger) == (2, [])
    assert "real payments" in unasked.stderr

    more = ("--yes", "--json", "--other-credential", ": ".join(NEW_TOKEN))
    result = await run("verify", *arguments, *more, env={"TMPDIR": str(folder)}, timeout=120)
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (0, True), result.stderr
    assert [(each["name"], each["stored"], each["differed"]) for each in report["cases"]] == [
        ("lost_answer", 2, True),
        ("at_once", 8, True),
        ("lost_answer", 1, False),
        ("at_once", 1, False),
        ("plain_key", 1, False),
        ("new_credential", 1, False),
        ("new_credential_plain_key", 1, False),
        ("probe", 1, False),
        ("probe_unpaid", 0, False),
    ]
    assert report["cases"][7]["replies"][-1] == "200 replayed"
    charges = Counter(each.header("Idempotency-Key") for each in backend.received())
    assert list(charges.values()) == [2, 8, 1, 1, 1, 1, 1, 1]
    assert {each.header("Host") for each in backend.ledger} == {f"127.0.0.1:{backend.port}"}
    assert "Bearer" not in result.stdout + result.stderr
    assert leftovers(folder) == []


async def test_a_failure_shows_the_line_to_change(files):
    arguments = files({"mode": "off"})
    result = await run("verify", *arguments, "--yes", timeout=120)
    line = arguments[1].read_text().splitlines().index("- mode: 'off'") + 1
    assert result.returncode == 1
    assert f"mode: enforce  # {arguments[1]}:{line}" in result.stdout
    assert "with these rules, 8 times" in result.stdout


async def test_ctrl_c_leaves_nothing(files, backend, folder):
    backend.script(gate := Gate())
    env = environment({"TMPDIR": str(folder)})
    process = await asyncio.create_subprocess_exec(COMMAND, "verify", *files({}), "--yes", env=env)
    try:
        await gate.reached()
        assert leftovers(folder)
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        status = await process.wait()
    assert (status, leftovers(folder), len(backend.ledger)) == (130, [], 1)


async def test_risky_rules_fail_with_a_suggested_fix(play):
    cases = await play({"credentials_change": False, "on_doubt": "retry"}, credential=NEW_TOKEN)
    assert suggested_fixes(cases) == {
        "new_credential_plain_key": "credentials_change: true",  # A UUID is safe even so.
        "broken_connection": "on_doubt: hold",
    }


@pytest.mark.parametrize(
    ("route", "header", "failed"),
    [
        ({}, "Authorization", []),
        ({"scope": "header:X-Shop", "unique_keys": "never"}, "X-Shop", []),
        ({"scope": []}, "Authorization", ["other_caller", "other_caller_plain_key"]),
        ({}, "X-Merchant", ["other_caller"]),
    ],
)
async def test_another_customer_may_pay_but_is_not_shown_the_response(play, route, header, failed):
    cases = await play(route, other_caller=(header, "other"))
    assert "other_caller_plain_key" in cases
    assert suggested_fixes(cases) == dict.fromkeys(failed, f"scope: header:{header}")
    assert [name for name, case in cases.items() if case.failed] == failed


async def test_a_backend_may_insist_on_uuids(play, backend):
    async def only_uuids(exchange):
        exchange.answer(201 if len(exchange.header("Idempotency-Key")) == 36 else 400, {})

    backend.default = only_uuids
    cases = await play({}, credential=NEW_TOKEN)
    assert not any(case.failed for case in cases.values())
    assert "must send UUIDs" in cases["plain_key"].advice[0].why


async def test_rules_that_guard_nothing_fail_although_the_backend_refuses_copies(play, backend):
    async def refuse_copies(exchange):
        first = backend.received(exchange.header("Idempotency-Key"))[0]
        exchange.answer(201 if exchange is first else 409, {})

    backend.default = refuse_copies
    cases = await play({"mode": "off"})
    assert {case.stored for case in cases.values()} == {1}
    assert suggested_fixes(cases) == dict.fromkeys(cases, "mode: enforce")


async def test_no_payment_is_sent_again_unasked(play, backend):
    """A client that keeps connections would resend the second request when its own breaks."""
    backend.script(charge, reset)
    await play({})
    first_key = backend.ledger[0].header("Idempotency-Key")
    assert len(backend.received(first_key)) == 2


async def test_a_key_that_no_rule_reads_is_located(play, backend):
    sample = 'POST /v1/pay\n\n{"order": {"key": "{{key}}"}}'
    cases = await play({}, sample, upstream={"url": f"{backend.url}/api"})
    assert set(suggested_fixes(cases).values()) == {
        "- {path: /v1/pay, methods: [POST], key: body:order.key}"
    }
    assert {each.path for each in backend.ledger} == {"/api/v1/pay"}


async def test_a_rewritten_host_names_the_backend_and_not_the_relay(play, backend):
    await play({}, upstream={"url": backend.url, "host": "rewrite"})
    assert {each.header("Host") for each in backend.ledger} == {f"127.0.0.1:{backend.port}"}


async def test_a_probe_that_frees_a_paid_key_fails(play, backend, monkeypatch):
    monkeypatch.setattr(verify, "_PROBE_S", 60)  # the case ends as soon as the key is freed
    backend.on("/status", answer(404))
    probe = {"path": "/status/{key}", "absent_after": "0s", "control": False}
    cases = await play({"deadline": "3s", "probe": probe})
    assert suggested_fixes(cases)["probe"] == "control: true  # under probe"


async def test_a_probe_that_finds_nothing_fails(play, backend, monkeypatch):
    monkeypatch.setattr(verify, "_PROBE_S", 1)
    backend.on("/status", answer(403))
    case = (await play({"probe": {"path": "/status/{key}"}}))["probe"]
    assert case.failed
    assert "the backend answered 403" in case.advice[0].why


@pytest.mark.parametrize("control", [True, False])
async def test_a_probe_that_finds_anything_fails(play, backend, monkeypatch, control):
    monkeypatch.setattr(verify, "_PROBE_S", 1)
    backend.on("/status", answer(200, {"id": 1}))
    route = {"probe": {"path": "/status/{key}", "control": control}}
    cases = await play(route, credential=("X-Shop", "b"))
    assert cases["probe_unpaid"].failed
    assert "never made" in cases["probe_unpaid"].fault
    assert suggested_fixes(cases, failed=False)["new_credential"] == "scope: header:X-Shop"


async def test_a_probe_that_outlasts_the_retry_is_judged_by_its_result(play, backend, monkeypatch):
    monkeypatch.setattr(verify, "_PROBE_S", 0)
    monkeypatch.setattr(prober, "_RETRY_WAITS_S", 0)

    async def finds_anything_slowly(exchange):
        await asyncio.sleep(0.5)
        exchange.answer(200, {"id": 1})

    backend.on("/status", finds_anything_slowly)
    cases = await play({"probe": {"path": "/status/{key}", "control": False}})
    assert [name for name, case in cases.items() if case.failed] == ["probe_unpaid"]


@pytest.mark.parametrize(
    ("route", "behaviour", "cause", "fix", "payments"),
    [
        ({"key": "header:X-Key"}, reset, "key_missing", "key: header:Idempotency-Key", 0),
        ({}, answer(401), "with 401", None, 1),
        ({"store_statuses": "2xx"}, answer(303), "with 303", "store_statuses: [2xx, 303]", 1),
        ({"store_statuses": 200}, answer(201), "charged again", "store_statuses: [2xx]", 1),
        ({}, reset, "gave no response", None, 1),
    ],
)
async def test_a_refused_sample_stops_the_run(
    play, backend, route, behaviour, cause, fix, payments
):
    backend.default = behaviour
    with pytest.raises(SampleRefused) as refusal:
        await play(route)
    assert cause in refusal.value.advice.why
    assert (refusal.value.advice.yaml, len(backend.ledger)) == (fix, payments)


async def test_a_backend_that_is_down_exits_with_2(files):
    arguments = files({}, upstream={"url": f"http://127.0.0.1:{free_port()}"})
    result = await run("verify", *arguments, "--yes", timeout=120)
    assert result.returncode == 2
    assert "Connection refused" in result.stdout
