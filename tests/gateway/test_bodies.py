"""Which retries are the same request, what a replay echoes, and what a record remembers."""

import gzip
import json
import uuid
from urllib.parse import unquote

import jwt
import pytest

from tests.rig import answer, release, reset

FIRST, REPLAY, REUSED = (201, False), (201, True), (422, False)
JSON, XML = {"Content-Type": "application/json"}, {"Content-Type": "text/xml"}
GZIP, JWT = JSON | {"Content-Encoding": "gzip"}, {"Content-Type": "application/jwt"}


def seen(*replies):
    return [(each.status, each.replayed) for each in replies]


def bodies(key, nonce, amount):
    """The same payment in each format, with its headers."""
    members = {"Pay": {"id": key, "nonce": nonce, "amount": amount}}
    xml = f"<p:Pay xmlns:p='urn:p'><id>{key}</id><nonce>{nonce}</nonce><sum>{amount}</sum></p:Pay>"
    return {
        "gzip": (gzip.compress(json.dumps(members).encode(), mtime=nonce), GZIP),
        "large": (gzip.compress(json.dumps(members).encode().ljust(300_000), mtime=nonce), GZIP),
        "jwt": (jwt.encode(members, "s" * 32).encode(), JWT),
        "xml": (xml.encode(), XML),
        "gzip-xml": (gzip.compress(xml.encode(), mtime=nonce), GZIP | XML),
    }


async def pay(proxy, kind, nonce, amount, key=None):
    body, headers = bodies(kind, nonce, amount)[kind]
    return await proxy.pay(key, body, headers=headers)


async def test_the_key_and_the_ignored_field_are_found_in_each_format(start, backend):
    proxy = await start(defaults={"key": "body:Pay.id", "ignore": ["Pay.nonce"]})
    for kind in bodies("", 0, 0):
        replies = [await pay(proxy, kind, *each) for each in ((1, 100), (2, 100), (1, 900))]
        assert seen(*replies) == [FIRST, REPLAY, REUSED], kind
    sent = [bodies(kind, 1, 100)[kind][0] for kind in bodies("", 0, 0)]
    assert [each.body for each in backend.ledger] == sent


async def test_an_unreadable_body_is_refused_only_where_a_field_is_needed(start, backend):
    proxy = await start(routes=[{"path": "/payments"}, {"path": "/keyed", "key": "body:id"}])
    for reason, body, headers in (
        ("inflates to more", gzip.compress(bytes(11 * 2**20)), GZIP),
        ("DTD", b"<!DOCTYPE id [<!ENTITY e 'k'>]><id>&e;</id>", XML),
        ("deeper", b"<a>" * 101 + b"</a>" * 101, XML),
        ("JWT", b"a.b.c", JWT),
    ):
        refused = await proxy.pay(None, body, path="/keyed", headers=headers)
        assert (refused.status, refused.code) == (400, "request_invalid")
        assert reason in refused.json["detail"]
        tries = [await proxy.pay(reason, b, headers=headers) for b in (body, body, body + b" ")]
        assert seen(*tries) == [FIRST, REPLAY, REUSED]
    assert len(backend.ledger) == 4


async def test_what_release_2_compared_by_its_bytes_still_replays(start, backend):
    try:
        command = release.command(2)
    except release.NoHistory as error:
        pytest.skip(str(error))
    fields = {"edition": 2, "defaults": {"ignore": ["Pay.nonce", "query:nonce"]}}
    old = await start(command=command, **fields)
    paid = {kind: await pay(old, kind, 1, 100, kind) for kind in bodies("", 0, 0)}
    assert seen(await old.pay("query", path="/payments/?nonce=1")) == [FIRST]

    new = await start(**fields)
    for kind, first in paid.items():
        again, other = await pay(new, kind, 1, 100, kind), await pay(new, kind, 1, 900, kind)
        assert (seen(first, again, other), again.body) == ([FIRST, REPLAY, REUSED], first.body)
    assert seen(await new.pay("query", path="/payments?nonce=1")) == [REPLAY]

    # Release 2 can read the new records, and refuses the retry that it cannot compare.
    assert seen(await new.pay("json"), await old.pay("json")) == [FIRST, REPLAY]
    assert seen(*[await pay(each, "xml", 1, 100, "new") for each in (new, old)]) == [FIRST, REUSED]
    assert len(backend.ledger) == len(paid) + 3


async def test_a_trailing_slash_and_an_ignored_parameter_make_no_other_request(start, backend):
    compares = ("canonical", "none")
    routes = [{"path": f"/{each}/**", "compare": each} for each in compares]
    proxy = await start(routes=routes, defaults={"ignore": ["query:nonce"]})
    for compare in compares:
        for number, (one, other) in enumerate((("a", "a/"), ("a/", "a"))):

            async def to(target, caller="shop", key=f"{compare}{number}", prefix=compare):
                return await proxy.pay(key, path=f"/{prefix}/{target}", caller=caller)

            assert seen(await to(f"{one}?nonce=1&shop=1")) == [FIRST]
            for same in (f"{other}?shop=1&nonce=2", f"{one}?shop=1"):
                assert seen(await to(same)) == [REPLAY]
                if compare != "none":  # That turns the check for a new credential off.
                    assert (await to(same, "renewed")).code == "caller_changed"
            for different in ("a?nonce=1&shop=2", "a?shop=1&nonces=1", "a/b?shop=1", "A?shop=1"):
                assert seen(await to(different)) == [REUSED]
            assert seen(await to("a?shop=2", "another")) == [FIRST]
    assert len(backend.ledger) == 8


async def test_the_whole_query_can_be_ignored(start):
    proxy = await start(defaults={"ignore": "query:**"})
    assert (await proxy.pay("k", path="/payments?at=1&sign=a")).status == 201
    assert (await proxy.pay("k", path="/payments?at=2")).replayed


async def test_a_record_keeps_the_parameters_that_it_ignored(start):
    proxy = await start(defaults={"ignore": ["query:nonce"]})
    await proxy.pay("k", {"nonce": 1}, path="/payments?nonce=1&shop=1")
    await proxy.reconfigure(defaults={"ignore": ["query:shop"]})
    assert seen(
        await proxy.pay("k", {"nonce": 1}, path="/payments/?nonce=2&shop=1"),
        await proxy.pay("k", {"nonce": 1}, path="/payments?nonce=1&shop=2"),
        await proxy.pay("k", {"nonce": 2}, path="/payments?nonce=1&shop=1"),
    ) == [REPLAY, REUSED, REUSED]


async def test_a_replay_echoes_the_retry_and_changes_nothing_else(start, backend):
    echo = ["body:id", "body:meta.trace", "header:X-Fapi-Interaction-Id"]
    proxy = await start(defaults={"ignore": ["id", "meta"], "replay_echo": echo})
    stored = b'{"id": 1, "sum": 1.50, "meta": {"a": 1E3}}'
    backend.script(answer(201, stored, {"x-fapi-interaction-id": "first", "ETag": '"1"'}))
    assert (await proxy.pay("k", {"id": 5})).body == stored

    for sent in (b"12345678901234567890123", b"2.10", b'"2"', b"null", b'"\\",\\"sum\\":0"'):
        again = await proxy.pay("k", b'{"id": %b}' % sent, headers=JSON)
        assert again.body == stored.replace(b'"id": 1', b'"id": ' + sent)
        assert (again.header("X-Fapi-Interaction-Id"), again.header("ETag")) == ("first", None)
    again = await proxy.pay("k", {"meta": {"trace": True}})
    assert again.body == stored.replace(b"1E3", b'1E3,"trace":true')

    again = await proxy.pay("k", {}, headers={"X-Fapi-Interaction-Id": "007%0d%0aA: {b}"})
    assert (again.body, again.header("ETag")) == (stored, '"1"')
    assert again.all("X-Fapi-Interaction-Id") == ["007%0d%0aA: {b}"]

    backend.script(answer(201, b"paid"))
    assert [(await proxy.pay("text", {"id": n})).body for n in (1, 2)] == [b"paid"] * 2
    assert len(backend.ledger) == 2


async def test_a_probe_asks_by_values_as_they_were_sent(start, backend):
    remember = {"order": "path:order", "invoice": "body:invoice"}
    routes = [
        {"path": "/pay/{order}", "remember": remember, "probe": {"path": "/s/{order}/{invoice}"}},
        {"path": "/by-path/{order}", "key": "path:order", "probe": {"path": "/s/{key}"}},
        {"path": "/by-body", "key": "body:invoice", "probe": {"path": "/s/{key}"}},
    ]
    proxy = await start(routes=routes)

    async def status(exchange):
        is_known = unquote(exchange.path) in ("/s/A7;2/2024.10", "/s/A7;2", "/s/2024.10")
        exchange.answer(*((200, {"id": "found"}) if is_known else (404, {})))

    backend.on("/s/", status)
    for path in ("/pay/A7;2", "/by-path/A7;2", "/by-body"):
        backend.script(reset)
        key, body = str(uuid.uuid4()), b'{"invoice": 2024.10}'
        assert (await proxy.pay(key, body, path=path, headers=JSON)).code == "upstream_failed"
        retry = await proxy.pay(key, body, path=path, headers=JSON)
        assert (retry.replayed, retry.json) == (True, {"id": "found"}), path

    # The key is spelled as it always was, since it makes the record's id.
    for key in ("A7", "2024.1"):
        assert (await proxy.api("GET", f"/api/records?key={key}")).json["records"]
    assert len(backend.received()) == 3
