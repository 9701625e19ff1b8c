"""The token verifier, with an issuer on a real socket and a clock that the test moves."""

import asyncio
import base64
import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from multidict import CIMultiDict

from proxy.errors import Problem
from proxy.http.client import OutboundClient
from proxy.rules import tokens
from proxy.rules.sections import Jwt
from proxy.rules.selectors import Selector
from proxy.rules.tokens import Verifier, claim, claim_texts
from tests.rig import Gate, answer, eventually, reset
from tests.rules.issuer import KEYS, jwk, jwks, token

INVALID, UNAVAILABLE = "token_invalid", "authorizer_unavailable"
SECRET = "s" * 32


class Issuer:
    def __init__(self, backend, fetch):
        self.backend, self.ahead_s = backend, 0
        self.now = int(time.time())  # It stands still, so that no pause ends on a slow machine.
        self.verifier = Verifier(fetch, lambda: self.now + self.ahead_s)
        self.check = Jwt(jwks_url=f"{backend.url}/keys")
        self.publish("one")

    def publish(self, *listed):
        self.backend.on("/keys", answer(200, jwks(*listed)))

    @property
    def fetches(self):
        return len(self.backend.ledger)

    async def who(self, *tokens, header="Authorization", **changes):
        headers = CIMultiDict((header, each) for each in tokens)
        try:
            return (await self.verifier.claims(self.check.model_copy(update=changes), headers))[
                "sub"
            ]
        except Problem as problem:
            return problem.code


@pytest.fixture
async def issuer(backend):
    client = OutboundClient()
    issuer = Issuer(backend, client.fetch)
    yield issuer
    issuer.verifier.apply([])
    client.close()


def b64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def unsigned(head):
    return f"{b64(json.dumps(head).encode())}.{b64(json.dumps({'sub': 'shop-a'}).encode())}"


async def test_tokens_as_issuers_make_them_and_clients_send_them(issuer):
    issuer.publish("one", "two", "three", "four")
    now, good = time.time(), token()
    for each in (
        token("two"),
        token("three"),
        token("four", kid=None),
        token(exp=None, aud="anyone", jti=7, iat=now + 600, nbf=now + 2),
        f"Bearer {good}",
        f"bearer  {good}",
        f"DPoP {good}",
    ):
        assert await issuer.who(each) == "shop-a"
    assert await issuer.who(token(sub=7)) == 7
    assert await issuer.who(good, f"Bearer {good}") == "shop-a"
    strict = {"issuer": "https://id", "audience": ("a", "b")}
    assert await issuer.who(token(iss="https://id", aud=["b", "c"]), **strict) == "shop-a"
    cookie = {"header": "Cookie", "source": Selector("cookie", "jwt")}
    assert await issuer.who(f'a=1; jwt="Bearer {good}"', **cookie) == "shop-a"
    assert await issuer.who(f"jwt={good}; jwt={token(sub='b')}", **cookie) == INVALID
    assert issuer.fetches == 1


async def test_bad_tokens_are_invalid(issuer):
    now, good = issuer.now, token()
    public = (
        KEYS["one"][1].public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    confused = unsigned({"alg": "HS256", "kid": "one"})
    for bad in (
        token(exp=now - 1),
        token(exp="soon"),
        token(exp=float("nan")),
        token(exp=10**400),
        token(nbf=now + 600),
        token("two", kid="one"),
        token(kid="other"),
        jwt.encode({"sub": "a"}, KEYS["one"][1], "RS512", {"kid": "one"}),
        f"{confused}.{b64(hmac.digest(public, confused.encode(), 'sha256'))}",
        unsigned({"alg": "none"}) + ".",
        unsigned({"alg": ["RS256"], "kid": ["one"]}) + ".",
        f"{b64(b'[' * 5000)}.e30.",
        f"{good.rpartition('.')[0]}.{token(sub='b').rpartition('.')[2]}",
        f"Basic {good}",
        "Bearer \udcff.é.",
        "",
    ):
        assert await issuer.who(bad) == INVALID, bad
    assert await issuer.who() == await issuer.who(good, token(sub="b")) == INVALID
    assert await issuer.who(good) == "shop-a"
    for stricter in ({"issuer": "https://id"}, {"audience": ("payments",)}):
        assert await issuer.who(good, **stricter) == INVALID  # although it is in the cache
        assert await issuer.who(token(iss="https", aud="pay"), **stricter) == INVALID


async def test_a_cached_token_ends_with_its_time_or_its_key(issuer, monkeypatch):
    monkeypatch.setattr(tokens, "REFRESH_S", 0.01)
    brief, long = token(exp=issuer.now + 600), token()
    assert await issuer.who(brief) == await issuer.who(long) == "shop-a"
    issuer.ahead_s = 601
    assert (await issuer.who(brief), await issuer.who(long)) == (INVALID, "shop-a")

    gate = Gate()
    issuer.backend.on("/keys", gate)
    await gate.reached()  # with no request to cause it
    assert await issuer.who(token(sub="meanwhile")) == "meanwhile"
    issuer.publish("two")
    gate.open()

    async def is_withdrawn():
        return await issuer.who(long) == INVALID

    await eventually(is_withdrawn)


async def test_the_cache_spares_the_signature_and_is_bounded(issuer, monkeypatch):
    issuer.publish("two")
    first, *others = (token("two", sub=str(number)) for number in range(4))
    monkeypatch.setattr(tokens, "CACHED_BYTES", int(len(first) * 2.5))
    decoded, decode = [], jwt.decode
    monkeypatch.setattr(jwt, "decode", lambda *a, **k: decoded.append(a[0]) or decode(*a, **k))
    for each in (first, first, *others, others[-1], first):
        await issuer.who(each)
    assert decoded == [first, *others, first]


async def test_an_unknown_key_is_fetched_once_in_ten_seconds_for_all(issuer):
    assert set(await asyncio.gather(*(issuer.who(token()) for _ in range(5)))) == {"shop-a"}
    issuer.publish("one", "two")
    assert (await issuer.who(token("two")), issuer.fetches) == (INVALID, 1)
    issuer.ahead_s = 10
    leaving, *staying = (asyncio.create_task(issuer.who(token("two"))) for _ in range(5))
    await asyncio.sleep(0)
    leaving.cancel()
    assert (set(await asyncio.gather(*staying)), issuer.fetches) == ({"shop-a"}, 2)


async def test_a_failing_source_gives_no_keys_and_takes_none_away(issuer):
    failures = (
        answer(500, jwks("two"), {"Connection": "close"}),
        reset,  # on a kept connection, it would be asked again
        answer(302, b"", {"Location": "/elsewhere"}),
        answer(200, b"<html>"),
        answer(200, b'{"keys": 1}'),
        answer(200, b"[" * 100_000),
        answer(200, jwks("two") + b" " * tokens.MAX_FILE_BYTES),
    )
    for expected in (UNAVAILABLE, "shop-a"):
        for failure in failures:
            issuer.backend.on("/keys", failure)
            issuer.ahead_s += 10
            before = issuer.fetches
            assert await issuer.who(token("two")) in (INVALID, UNAVAILABLE)
            issuer.verifier.apply([issuer.check])
            assert (await issuer.who(token()), issuer.fetches) == (expected, before + 1)
        issuer.publish("one")
        issuer.ahead_s += 10
        assert await issuer.who(token()) == "shop-a"


async def test_only_keys_for_signatures_count(issuer):
    shared = {"kty": "oct", "k": b64(SECRET.encode())}
    useless = (
        *(shared, None, {"kty": "new"}, {"kty": "RSA", "n": 1, "e": []}, jwk("one", alg="none")),
        *(jwk("one", use="enc"), jwk("one", alg="RSA-OAEP"), jwk("one", key_ops=["encrypt"])),
    )
    issuer.publish(*useless)
    assert await issuer.who(token()) == UNAVAILABLE
    issuer.publish(*useless, "two")
    issuer.ahead_s = 10
    assert await issuer.who(token("two")) == "shop-a"
    assert (
        await issuer.who(token()) == await issuer.who(jwt.encode({"sub": "a"}, SECRET)) == INVALID
    )


async def test_a_secret_and_a_file(issuer, tmp_path):
    issuer.check = Jwt(secret=SECRET)
    assert await issuer.who(jwt.encode({"sub": "a"}, SECRET, headers={"kid": "any"})) == "a"
    assert (
        await issuer.who(jwt.encode({"sub": "a"}, "t" * 32)) == await issuer.who(token()) == INVALID
    )

    issuer.check = issuer.check.model_copy(
        update={"secret": None, "jwks_file": tmp_path / "tokens.json"}
    )
    old, new = token(), token("two")
    assert await issuer.who(old) == UNAVAILABLE
    private = jwt.get_algorithm_by_name("ES256").to_jwk(KEYS["two"][1], True)
    for content, expected in (
        (b"\xef\xbb\xbf" + jwks("one"), ["shop-a", INVALID]),
        (jwks(private), [INVALID, "shop-a"]),
    ):
        issuer.check.jwks_file.write_bytes(content)
        issuer.verifier.apply([issuer.check])
        assert [await issuer.who(old), await issuer.who(new)] == expected


def test_a_claims_name_may_hold_dots():
    claims = {"https://shop.example/org": {"id": 7, "a.b": [True]}, "org": {"id": "x"}, "no": ""}
    assert claim_texts(claims, "https://shop.example/org.id") == ["7"]
    assert claim_texts(claims, "https://shop.example/org.a.b.0") == ["true"]
    assert claim(claims, "org") == {"id": "x"}
    for path in ("org", "no", "org.id.more", "https://shop.example/other", "org.0"):
        assert claim_texts(claims, path) == []


@pytest.mark.parametrize("algorithm", ["HS384", "HS512"])
async def test_a_secret_verifies_the_longer_hashes(issuer, algorithm):
    issuer.check = Jwt(secret=SECRET * 2)
    assert await issuer.who(jwt.encode({"sub": "a"}, SECRET * 2, algorithm)) == "a"
    assert await issuer.who(jwt.encode({"sub": "a"}, "t" * 64, algorithm)) == INVALID


async def test_client_id_is_the_audience_only_of_a_token_with_no_aud(issuer):
    assert await issuer.who(token(client_id="app"), audience=("app",)) == "shop-a"
    for claims in ({}, {"client_id": "ap"}, {"client_id": "app", "aud": "other"}, {"aud": [{}]}):
        assert await issuer.who(token(**claims), audience=("app",)) == INVALID


async def test_a_new_key_is_not_called_invalid_while_the_key_set_is_down(issuer):
    assert await issuer.who(token()) == "shop-a"
    issuer.backend.on("/keys", answer(500))
    issuer.ahead_s += 10
    tries = (token("two"), token("two", kid="one"), token())
    assert [await issuer.who(each) for each in tries] == [UNAVAILABLE, INVALID, "shop-a"]
    issuer.publish("one", "two")
    issuer.ahead_s += 10
    assert [await issuer.who(token(each)) for each in ("two", "four")] == ["shop-a", INVALID]
