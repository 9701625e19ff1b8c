"""Which key a request has, and which record it meets."""

from hashlib import sha256

import pytest

from proxy.core.digests import scope_digest
from proxy.core.records import Record
from proxy.core.transitions import State
from proxy.rules.identity import may_be_anonymous
from proxy.rules.keys import Key, KeyScheme
from proxy.rules.paths import PathPattern
from proxy.rules.remembered import Origin, read_origin, stored_origin
from tests.rules.support import UUID, identity, key_in, key_scheme, rule, sources

UNIQUE = rule(scheme=key_scheme(namespace="header:x-shop", unique_keys="uuids"))


@pytest.mark.parametrize(
    ("sent", "key"),
    [
        ("k, k", "k"),
        ("k,k , k", "k"),
        ('"k", k', "k"),
        ('"k";p=1', "k"),
        ('"k"; a;b="x;y"', "k"),
        ('"k";p=1, "k";p=2', "k"),
        ('"a,b", "a,b"', "a,b"),
        ("a, b, a, b", "a, b"),
        ("a, b", "a, b"),
        ("k;p=1", "k;p=1"),
        ('"k"x', '"k"x'),
        (",", ","),
    ],
)
def test_lenient_spellings(sent, key):
    assert key_in(key_scheme(key_spelling="lenient"), sources(sent)) == Key(
        key, (sent,)[: sent != key]
    )
    assert key_in(key_scheme(), sources(sent)).text == sent


def record_of(who):
    return Record(who.id, State.COMPLETED, "", 1, who.owner, b"", None, 0)


@pytest.mark.parametrize(
    ("key", "is_unique"),
    [
        (UUID, True),
        (UUID.upper(), True),
        (f"retry-{UUID}-2", True),
        ("00000000-0000-0000-0000-000000000000", True),
        (UUID.replace("-", ""), False),
        (UUID[:-1], False),
        ("order-1", False),
    ],
)
def test_only_a_key_that_holds_a_uuid_is_one_record_for_all_callers(key, is_unique):
    one, other = (identity(UNIQUE, key, authorization=name) for name in "ab")
    assert (one.id == other.id) == is_unique
    assert is_unique == (one.owner != other.owner)
    assert not one.mismatch(record_of(one)) and one.mismatch(record_of(other))
    assert identity(UNIQUE, key, authorization="a", x_shop="2").id != one.id


def test_a_unique_key_never_meets_the_record_of_a_caller_with_no_scope_value():
    assert identity(UNIQUE, UUID).id != identity(rule(), UUID).id


def test_the_stored_digests_of_a_unique_key():
    """These are in users' databases. Never edit them."""
    found = identity(UNIQUE, UUID, authorization="Bearer a", x_shop="1")
    assert found.id.hex() == "93ada3fde925daf804870b31c34bea932b264987857bf8b261c608c144530bce"
    assert found.owner.hex() == "933094dc02b618cba06a7e74c77b602e"
    assert UNIQUE.scheme_mark == "93e671fb"

    shop, key = ("header:x-shop", "1"), UUID.encode()
    start, rest = sha256(key).digest(), sha256(b"unique" + scope_digest([shop]) + key).digest()
    assert found.id == start[:8] + rest[8:]
    scope = scope_digest([("header:authorization", "Bearer a"), shop])
    assert found.owner == sha256(b"owner" + scope + key).digest()[:16]


def test_a_stored_scheme_reads_back_as_it_was():
    pattern = PathPattern.parse("/{shop}/{id}:{verb}")
    scheme = key_scheme("header:a jwt:sub", namespace="path:verb path:**", key_spelling="lenient")
    stored = scheme.stored(pattern)
    shape = PathPattern.from_stored(pattern.stored_shape, KeyScheme.path_places(stored))
    assert KeyScheme.from_stored(stored).stored(shape) == stored
    assert shape.values(["s", "7:capture"])["verb"] == "capture"


@pytest.mark.parametrize(
    ("key", "cookie", "scope", "is_allowed"),
    [
        ("cart-1", "session=1", "header:authorization", False),
        (f"buy-{UUID}", "session=1", "header:authorization", False),
        (UUID.replace("-4000-", "-1000-"), "session=1", "header:authorization", False),
        (UUID.upper(), "session=1", "header:authorization", True),
        (UUID.replace("-4000-", "-7000-"), "session=1", "header:authorization", True),
        ("cart-1", "", "header:authorization", True),
        ("cart-1", "session=1", "", True),
    ],
)
def test_a_session_with_no_scope_value_needs_an_unguessable_key(key, cookie, scope, is_allowed):
    found = sources(key, cookie=cookie)
    assert may_be_anonymous(rule(scheme=key_scheme(scope)), found, Key(key)) == is_allowed


def test_an_origin_is_stored_as_it_always_was_and_keeps_nothing_unbounded():
    remembering = rule(remember={"order": "body:reference"})
    stored = stored_origin(remembering, "shop.example", ("K", "k," * 1000))
    assert stored == (
        '{"host":"shop.example","spellings":["K",""],"remembered_from":{"order":"body:reference"}}'
    )
    assert read_origin(stored) == Origin(
        host="shop.example", spellings=("K", ""), remembered_from={"order": "body:reference"}
    )
    assert read_origin('{"from": "a later release"}') is None
