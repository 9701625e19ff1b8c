"""`doctor` against real servers, roles and records, each made wrong in one way."""

import base64
import json
import re

import pytest

from proxy.store import Store, inspection
from proxy.store.vault import Vault, key_id
from tests.rig import Backend, Cluster, Proxy, answer, eventually, free_port, sql
from tests.rig.production import findings_for, migrate, new_key, new_role, settings_from
from tests.rules.issuer import jwks

ADD_RECORDS = """
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, terms, fingerprint, answer,
    claimed_at, deadline_at, lease_until, completed_at, expires_at
)
SELECT sha256(gen_random_uuid()::text::bytea), gen_random_uuid(), 'completed', 'key', '/**', 'POST',
    '/payments', '{}', $2, $3, now(), now(), now(), now(), now() + make_interval(hours => $4)
FROM generate_series(1, $1)"""


@pytest.fixture
def doctor(tmp_path, backend):
    async def doctor(url, scan_s=30, database=None, **fields):
        database = {"url": url, **(database or {})}
        settings = settings_from(
            tmp_path, upstream={"url": backend.url}, database=database, **fields
        )
        return await findings_for(settings, scan_s)

    return doctor


async def add_records(url, count, *, claimed_under=None, answered_under=None, hours=2):
    def vault(key):
        return Vault([base64.b64decode(key)] if key else [])

    fingerprint = vault(claimed_under).seal_fingerprint(b"id", bytes(32))
    value = vault(answered_under or claimed_under).seal_remembered(b"id", {"any": "value"})
    await sql(url, ADD_RECORDS, count, fingerprint, value, hours)


async def test_the_exit_status_follows_the_findings_and_nothing_changes(database_url, backend):
    proxy = Proxy(backend.url, database_url)  # never started
    try:
        plain = await proxy.cli("doctor")
        assert (plain.returncode, plain.stderr) == (0, "")
        assert re.search(r"^warning +no-probe: On payments", plain.stdout, re.MULTILINE)

        strict = await proxy.cli("doctor", "--strict", "--json")
        report = json.loads(strict.stdout)
        assert (strict.returncode, report["passed"]) == (1, False)
        assert all(each["action"] or each["level"] == "ok" for each in report["findings"])

        warned = [each["check"] for each in report["findings"] if each["level"] == "warning"]
        accepted = await proxy.cli("doctor", "--strict", *(f"--accept={each}" for each in warned))
        assert accepted.returncode == 0
    finally:
        await proxy.close()
    assert not await sql(database_url, "SELECT FROM pg_class WHERE relname LIKE 'idempotency%'")
    assert (backend.connections, backend.ledger) == (3, [])


async def test_what_is_down_is_a_finding_and_the_rest_is_still_checked():
    database_url = f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/payments"
    proxy = Proxy(f"http://127.0.0.1:{free_port()}", database_url)
    try:
        result = await proxy.cli("doctor")
    finally:
        await proxy.close()
    assert (result.returncode, result.stderr) == (1, "")
    assert re.findall(r"^(?:error|warning) +([\w-]+):", result.stdout, re.MULTILINE) == [
        "database",
        "backend",
        "no-probe",
        "server-errors",
    ]
    assert "hunter2" not in result.stdout


async def test_a_silent_database_is_given_up_on(doctor, link):
    link.freeze()
    findings = await doctor(link.url, database={"timeout": "200ms"})
    assert findings.at("error") == {"database"}
    assert findings["backend"].level == "ok"


async def test_no_embedded_database_is_created(tmp_path, backend):
    data_dir = tmp_path / "data"
    fields = {"upstream": {"url": backend.url}, "database": {"data_dir": str(data_dir)}}
    findings = await findings_for(settings_from(tmp_path, **fields))
    assert "database-embedded" in findings.at("warning")
    assert not data_dir.exists()


async def test_durability_and_replication(doctor):
    async def verdict(url):
        findings = await doctor(url)
        [found] = findings.of("replication") + findings.of("standby-missing")
        return found.level

    async def becomes(level):
        async def holds():
            return await verdict(primary.url) == level

        await eventually(holds)

    async with Cluster(fsync="off", full_page_writes="off", autovacuum="off") as primary:
        await migrate(primary.url)
        await sql(primary.url, "ALTER TABLE idempotency_records SET UNLOGGED")
        findings = await doctor(primary.url)
        assert findings.at("error") == {"fsync", "unlogged"}
        assert {"full-page-writes", "autovacuum", "superuser"} <= findings.at("warning")
        assert findings["replication"].level == "note"
        await sql(primary.url, findings["unlogged"].action.removeprefix("Run: "))
        assert (await doctor(primary.url)).at("error") == {"fsync"}

        await sql(primary.url, "CREATE ROLE plain LOGIN")
        plain_url = primary.url.replace("postgres@", "plain@")
        standby = await primary.standby()
        assert await verdict(primary.url) == await verdict(plain_url) == "warning"
        assert "read-only" in (await doctor(standby.url))["database"].message

        for names, level in (("ANY 2 (*)", "error"), ("*", "ok")):
            await sql(primary.url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
            await sql(primary.url, "SELECT pg_reload_conf()")
            await becomes(level)
        assert await verdict(plain_url) == "note"  # it cannot see which standby is synchronous
        await standby.stop()
        await becomes("error")


async def test_neon_is_durable_without_fsync(doctor):
    """Only its settings are Neon's. It names a synchronous standby that Postgres does not show."""
    async with Cluster(fsync="off", full_page_writes="off") as cluster:
        await sql(cluster.url, "ALTER DATABASE postgres SET neon.timeline_id = '2414a61f'")
        await sql(cluster.url, "ALTER SYSTEM SET synchronous_standby_names = 'walproposer'")
        await sql(cluster.url, "SELECT pg_reload_conf()")
        findings = await doctor(cluster.url)
    assert not findings.at("error")
    assert findings["durability"].level == findings["replication"].level == "ok"


async def test_a_strangers_grants_are_reported(doctor, database_url):
    await migrate(database_url)
    async with new_role(database_url) as (role, its_url):
        await sql(database_url, f"GRANT SELECT (answer) ON idempotency_records TO {role}")
        assert not (await doctor(its_url)).of("other-grants")
        await sql(database_url, "GRANT SELECT ON idempotency_audit TO PUBLIC")
        finding = (await doctor(database_url))["other-grants"]
        assert role in finding.message and "PUBLIC" in finding.message
        await sql(database_url, finding.action.partition("run: ")[2])
        assert not (await doctor(database_url)).of("other-grants")


async def test_records_of_another_upstream_are_reported(doctor, proxy, database_url):
    await proxy.pay("ours")
    assert not (await doctor(database_url)).of("several-upstreams")
    async with Backend() as other, Proxy(other.url, database_url) as its_proxy:
        await its_proxy.pay("theirs")
    assert (await doctor(database_url))["several-upstreams"].level == "warning"


async def test_the_schema_is_compared_with_this_release(doctor, database_url):
    assert (await doctor(database_url))["schema"].level == "note"
    assert (await doctor(database_url, database={"migrate": False}))["schema"].level == "error"
    async with new_role(database_url) as (_, url):
        await sql(database_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        assert "may not apply them" in (await doctor(url))["schema"].message
    await migrate(database_url)
    assert (await doctor(database_url))["schema"].level == "ok"
    await sql(database_url, "INSERT INTO idempotency_migrations VALUES ('9999_later')")
    assert "9999_later" in (await doctor(database_url))["schema"].message


async def test_the_grants_that_it_prints_are_the_cure(doctor, database_url):
    await migrate(database_url)
    await sql(database_url, "REVOKE EXECUTE ON FUNCTION idempotency_state FROM PUBLIC")
    async with new_role(database_url) as (_, url):
        findings = await doctor(url)
        assert findings.at("error") == {"privileges"}
        for grant in re.findall(r"GRANT [^;]+", findings["privileges"].action):
            await sql(database_url, grant)
        findings = await doctor(url)
        assert {"privileges", "schema", "key-change", "durability"} <= findings.at("ok")


async def test_a_change_that_would_be_refused_is_found(doctor, database_url, tmp_path):
    await migrate(database_url)
    by_token = {"scope": "jwt:sub", "jwt": {"secret": "s" * 32}}
    settings = settings_from(tmp_path, database={"url": database_url}, defaults=by_token)
    database = Store.connect(database_url, settings)
    await database.route_tables.join(settings.rules)
    database.close()
    assert not (await doctor(database_url, defaults=by_token)).of("earlier-schemes")

    findings = await doctor(database_url, defaults=by_token | {"scope": "header:X-Shop"})
    assert findings["key-change"].level == "ok"
    assert "scope was [jwt:sub], now [header:x-shop] (until" in findings["earlier-schemes"].lines[0]
    finding = (await doctor(database_url, defaults={"scope": "header:X-Shop"}))["key-change"]
    assert finding.level == "error"
    assert "keep `jwt`" in finding.lines[0]


async def test_live_records_are_counted_by_each_key_that_they_need(doctor, database_url):
    new, old, unused, lost = (new_key() for _ in range(4))
    await migrate(database_url)
    await add_records(database_url, 3)
    await add_records(database_url, 2 * inspection.BATCH_ROWS, claimed_under=new)
    await add_records(database_url, 5, claimed_under=old, answered_under=new, hours=30)
    await add_records(database_url, 7, claimed_under=unused, hours=-1)
    await add_records(database_url, 1, answered_under=lost)
    encryption = {"keys": [new, old, unused]}

    findings = await doctor(database_url, encryption=encryption)
    assert [(f.level, f.message.partition(": ")[2]) for f in findings.of("encryption-key")] == [
        ("ok", "4,005 live records, for up to 30 more hours."),
        ("ok", "5 live records, for up to 30 more hours."),
        ("note", "no live record."),
    ]
    assert ": 3 live records" in findings["encryption"].message
    assert key_id(base64.b64decode(lost)).hex() in findings["encryption-key-missing"].message
    assert not any(key in str(findings) for key in encryption["keys"])

    # Out of time after one batch: it says how much it read, and calls no key unused.
    sample = await doctor(database_url, scan_s=0, encryption=encryption)
    assert 40 < float(re.search(r"([\d.]+)%", sample["encryption-sample"].message)[1]) < 60
    assert {finding.level for finding in sample.of("encryption-key")} == {"ok"}


async def test_odd_rows_are_counted_like_any_other(doctor, database_url):
    await migrate(database_url)
    for value in (b"", b"\x01", b"\xff"):
        await sql(database_url, ADD_RECORDS, 1, b"", value, 2)
    await sql(database_url, "UPDATE idempotency_records SET remembered = '', terms = 'odd'")
    findings = await doctor(database_url)
    assert ": 2 live records" in findings["encryption"].message
    assert "1 live record," in findings["encryption-key-missing"].message


async def test_a_key_set_and_a_probes_database_are_tried(doctor, database_url, backend):
    backend.on("/keys", answer(200, jwks("one")))

    def route(name, keys, url):
        probe = {"database_url": url, "sql": "SELECT {attempt}"}
        return {"path": name, "jwt": {"jwks_url": backend.url + keys}, "probe": probe}

    nowhere = f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/payments"
    routes = [route("/good", "/keys", database_url), route("/bad", "/wrong?hunter2", nowhere)]
    findings = await doctor(database_url, routes=routes)
    for check in ("jwks", "probe-database"):
        assert [finding.level for finding in findings.of(check)] == ["ok", "error"]
    assert "hunter2" not in str(findings)
