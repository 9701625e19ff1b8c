"""Upgrades from the real earlier releases, each with the file that it ran on."""

import asyncio
import uuid

import pytest

from tests.rig import citus, release, reset, run, sql
from tests.rig.production import ROOT, new_key

RULE = {"remember": {"order": "body:reference"}, "ignore": ["sent_at"], "wait": "20s"}
BODY = {"reference": "A-17", "amount": 10.50}


async def record(proxy, key):
    [found] = (await proxy.api("GET", f"/api/records?key={key}")).json["records"]
    return found


async def leave_records(proxy, backend, name):
    """Completed ones, a doubt, and two decisions. Returns the answers by key."""
    keys = (f"{name}-paid", str(uuid.uuid4()), f"{name}, {name}")
    answers = {key: (await proxy.pay(key, BODY)).body for key in keys}
    backend.script(reset, reset, reset)
    for kind in ("doubt", "released", "decided"):
        assert (await proxy.pay(f"{name}-{kind}", BODY)).code == "upstream_failed"
    await decide(proxy, f"{name}-released", "release")
    await decide(proxy, f"{name}-decided", "complete", status=201, body="by hand")
    return {**answers, f"{name}-decided": (await proxy.pay(f"{name}-decided", BODY)).body}


async def decide(proxy, key, action, **fields):
    target = f"/api/records/{(await record(proxy, key))['id']}/{action}"
    reply = await proxy.api("POST", target, {"reason": key, **fields})
    assert reply.status == 200, reply.body


async def check_records(proxy, backend, name, answers):
    charges = len(backend.ledger)
    for key, body in answers.items():
        replay = await proxy.pay(key, BODY | {"sent_at": 2})
        assert (replay.status, replay.body, replay.replayed) == (201, body, True)
        assert (await proxy.pay(key, {"amount": 1})).code == "key_reused"
    assert (await proxy.pay(f"{name}-doubt", BODY)).code == "outcome_unknown"
    assert (await record(proxy, f"{name}-doubt"))["remembered"] == {"order": "A-17"}
    audit = (await proxy.api("GET", "/api/audit")).json["entries"]
    decisions = {(each["action"], each["reason"], each["actor"]) for each in audit}
    assert ("release", f"{name}-released", "alice") in decisions
    assert ("complete", f"{name}-decided", "alice") in decisions
    assert len(backend.ledger) == charges

    await decide(proxy, f"{name}-decided", "reopen")
    assert (await proxy.pay(f"{name}-decided", BODY)).code == "outcome_unknown"
    await decide(proxy, f"{name}-doubt", "release")
    for kind in ("doubt", "released"):
        assert (await proxy.pay(f"{name}-{kind}", BODY)).status == 201
    assert len(backend.ledger) == charges + 2


plain_and_sealed = pytest.mark.parametrize("keys", [[], [new_key()]], ids=["plain", "sealed"])
FILES = [
    pytest.param(1, {}, id="release 1"),
    pytest.param(2, {}, id="release 2"),
    pytest.param(2, {"edition": 2}, id="release 2, edition 2"),
]


@pytest.mark.skipif(not citus.is_installed(), reason=citus.MISSING)
async def test_what_release_2_stored_on_citus_opens(released, start, backend):
    async with citus.Citus(workers=2, shards=4, distributed=False) as cluster:
        arguments = ("migrate", "--distribute", "--database-url", cluster.url)
        assert (await run(*arguments, command=released(2))).returncode == 0
        fields = {"defaults": RULE, "database": {"url": cluster.url}}
        old = await start(command=released(2), **fields)
        answers = await leave_records(old, backend, "old")
        await old.stop()
        new = await start(**fields)
        await check_records(new, backend, "old", answers)
        await new.stop()


@plain_and_sealed
@pytest.mark.parametrize(("number", "file"), FILES)
async def test_what_a_release_stored_opens(
    released, start, backend, database_url, number, file, keys
):
    fields = {"defaults": RULE, "encryption": {"keys": keys}, **file}
    old = await start(command=released(number), **fields)
    answers = await leave_records(old, backend, "old")
    assert await old.stop() == 0

    new = await start(**fields)
    [[applied]] = await sql(database_url, "SELECT count(*) FROM idempotency_migrations")
    assert applied == len(list((ROOT / "migrations").glob("*.sql")))
    await check_records(new, backend, "old", answers)
    assert not new.logged(level="error")


@plain_and_sealed
async def test_release_2_serves_beside_this_one_until_it_stops(released, start, backend, keys):
    fields = {"edition": 2, "defaults": RULE, "encryption": {"keys": keys}}
    old = await start(command=released(2), **fields)
    of_old = await leave_records(old, backend, "old")
    new = await start(**fields)  # it migrates under the old one's open connections
    await check_records(new, backend, "old", of_old)

    charges, raced = len(backend.ledger), [str(uuid.uuid4()) for _ in range(30)]
    replies = await asyncio.gather(*(each.pay(key, BODY) for key in raced for each in (old, new)))
    assert {reply.status for reply in replies} == {201}
    assert len({reply.body for reply in replies}) == len(backend.ledger) - charges == len(raced)

    of_new = await leave_records(new, backend, "new")
    await check_records(old, backend, "new", of_new)
    assert not new.logged(level="error") and not old.logged(level="error")

    # It cannot see the schemes that the database remembers, so it must not start again.
    assert await old.stop() == 0
    await old.start(ready=False)
    assert await old.ended() == 1


async def test_a_rolling_restart_from_release_2_with_no_edition(released, start, backend):
    """The two releases find records differently, so a retry at the old one may be refused."""
    old = await start(command=released(2))
    paid = {key: await old.pay(key) for key in ("old", str(uuid.uuid4()))}
    new = await start()
    paid |= {key: await new.pay(key) for key in ("new", str(uuid.uuid4()))}
    paid |= {key: await old.pay(key) for key in ("later", str(uuid.uuid4()))}
    for key, first in paid.items():
        assert (first.status, (await new.pay(key)).body) == (201, first.body)
        at_old = await old.pay(key)
        assert at_old.status == 409 or at_old.body == first.body
    assert len(backend.ledger) == len(paid)


async def test_the_routes_of_release_2_keep_their_order_and_their_schemes(released, start, backend):
    routes = [
        {"path": "/v1/{shop}/pay:{how}", "namespace": ["path:shop", "path:how"]},
        {"path": "/v1/**", "scope": "header:X-Shop", "also_look_up": {"key": "body:reference"}},
        {"path": "/removed", "namespace": "path:**"},
        {"path": "/**", "namespace": "body:currency"},
    ]
    requests = {"a": "/v1/7/pay:card", "b": "/v1/refunds", "c": "/removed", "d": "/other"}
    old, shop = await start(command=released(2), routes=routes), {"X-Shop": "1"}
    paid = {key: await old.pay(key, path=path, headers=shop) for key, path in requests.items()}
    await old.reconfigure(routes=[*routes[:2], routes[2] | {"mode": "off"}, routes[3]])
    await old.stop()

    new = await start(routes=[{"path": "/**", "namespace": "header:X-Shop"}])
    for key, path in requests.items():
        assert (await new.pay(key, path=path, headers=shop)).body == paid[key].body
    assert len(backend.ledger) == len(requests)


def test_without_history_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(release, "ROOT", tmp_path)
    with pytest.raises(release.NoHistory, match="shallow clone"):
        release._archive(2)
