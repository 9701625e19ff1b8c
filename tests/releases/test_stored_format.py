"""The rows that each release stored must open, whole, after every later migration."""

from pathlib import Path

import asyncpg
import pytest

from proxy.store import schema
from tests.rig import answer, eventually, sql
from tests.rig.production import migrate

SEALED_WITH = {"keys": ["MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="]}
SAME = {"reference": "order-1", "currency": "EUR", "amount": 1000, "sent_at": "ignored"}
UUID = "3f2b8c1e-0000-4000-8000-00000000abcd"


@pytest.fixture
def restore(database_url, monkeypatch):
    """Puts a release's rows into the schema that it had, which is its first `migrations` files."""

    async def restore(release, migrations):
        files = schema.shipped()[:migrations]
        monkeypatch.setattr(schema, "shipped", lambda: files)
        await migrate(database_url)
        connection = await asyncpg.connect(database_url)
        await connection.execute(
            Path(__file__).with_name(f"release_{release}_rows.sql").read_text()
        )
        await connection.close()

    return restore


async def check_replay(proxy, key, **options):
    replay = await proxy.pay(key, SAME, **options)
    assert (replay.status, replay.json, replay.replayed) == (201, {"id": key}, True)
    assert replay.header("Location") == "/payments/1"
    assert (await proxy.pay(key, {**SAME, "amount": 1}, **options)).code == "key_reused"


async def check_doubt(proxy, key):
    assert (await proxy.pay(key, SAME)).code == "outcome_unknown"
    [doubt] = (await proxy.api("GET", f"/api/records?key={key}")).json["records"]
    assert doubt["remembered"] == {"order": "order-1"}


async def test_the_rows_of_release_1(restore, start, backend):
    await restore(1, migrations=1)
    proxy = await start(encryption=SEALED_WITH)
    for kind in ("plain", "sealed"):
        await check_replay(proxy, kind)
        await check_doubt(proxy, f"{kind}-doubt")
    assert not backend.ledger


async def test_the_rows_of_release_2(restore, start, backend, database_url):
    await restore(2, migrations=5)
    rule = {"namespace": "header:X-Account", "remember": {"order": "body:reference"}}
    proxy = await start(edition=2, encryption=SEALED_WITH, defaults=rule)
    for kind in ("plain", "sealed"):
        await check_replay(proxy, kind)
        await check_replay(proxy, f"{kind}-{UUID}")
        await check_replay(proxy, f"{kind}-account-{UUID}", headers={"X-Account": "acct_1"})
        assert (await proxy.pay(f"{kind}-{UUID}", SAME, caller="other")).code == "caller_changed"
        await check_doubt(proxy, f"{kind}-doubt")
    assert not backend.ledger

    await proxy.pay("new", SAME)
    assert len(await sql(database_url, "SELECT DISTINCT keying FROM idempotency_records")) == 1


async def test_a_probe_asks_about_release_2s_doubts_as_they_were_sent(restore, start, backend):
    await restore(2, migrations=5)
    rule = {
        "namespace": "header:X-Account",
        "remember": {"order": "body:reference"},
        "probe": {"path": "/status/{order}/{key}"},
    }
    asked = set()

    def not_found(exchange):
        asked.add((exchange.header("Host"), exchange.target))
        return answer(404)(exchange)

    backend.on("/status", not_found)
    await start(edition=2, encryption=SEALED_WITH, defaults=rule)
    expected = {
        ("pay.example", f"/status/order-1/{quote}{kind}-doubt{quote}")
        for kind in ("plain", "sealed")
        for quote in ("", "%22")
    }
    await eventually(lambda: asked == expected)
