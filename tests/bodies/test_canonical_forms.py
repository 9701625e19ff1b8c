"""Equal meanings give equal digests, and different meanings never do."""

import gzip
import json
from decimal import Decimal
from fractions import Fraction
from itertools import combinations
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.bodies.fingerprint import fingerprint
from proxy.core.digests import scope_digest
from tests.bodies.support import FORM, digest, multipart, seeded

numbers = st.builds(
    lambda digits, power: Decimal(f"{digits}e{power}"),
    st.integers(-(10**30), 10**30),
    st.integers(-30, 30),
)


def documents(texts, numbers):
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=8,
    )


# Made of the characters that a careless canonical form would confuse.
confusable = st.text('1e,:"-=&a', max_size=3)
near_neighbours = documents(confusable, st.sampled_from(["0", "1", "10", "0.1", "-1"]).map(Decimal))


def spelled(value, random):
    def space():
        return random.choice(["", " ", "\r\n\t"])

    if isinstance(value, Decimal):
        sign, digits, power = value.as_tuple()
        padded = f"{'-' * sign}{''.join(map(str, digits))}.00E{power:+}"
        return random.choice([str(value), format(value, "f"), padded])
    if isinstance(value, list):
        return "[" + ",".join(space() + spelled(item, random) for item in value) + space() + "]"
    if isinstance(value, dict):
        members = [f"{spelled(k, random)}{space()}:{spelled(v, random)}" for k, v in value.items()]
        return "{" + space() + ",".join(random.sample(members, len(members))) + "}"
    return json.dumps(value, ensure_ascii=random.random() < 0.5)


def meaning(value):
    if isinstance(value, list):
        return ("list", *map(meaning, value))
    if isinstance(value, dict):
        return frozenset((name, meaning(member)) for name, member in value.items())
    return ("number", Fraction(value)) if isinstance(value, Decimal) else value


@seeded
@given(documents(st.text(max_size=5), numbers), st.randoms())
def test_json_is_the_same_however_it_is_spelled(document, random):
    assert digest(spelled(document, random)) == digest(spelled(document, random))


@seeded
@given(st.lists(near_neighbours, min_size=6, max_size=6), st.randoms())
def test_json_digests_are_equal_only_for_equal_values(values, random):
    for one, other in combinations(values, 2):
        are_equal = digest(spelled(one, random)) == digest(spelled(other, random))
        assert are_equal == (meaning(one) == meaning(other))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("9007199254740993", "9007199254740992"),
        ("0.1", "0.10000000000000001"),
        ("1e400", "2e400"),
        ("1", '"1"'),
        ("1", "true"),
        ('{"a":1,"a":2}', '{"a":2}'),
        ('{"a":null}', "{}"),
        ("NaN", " NaN"),
        ('"é"', '"e\u0301"'),
    ],
)
def test_json_that_a_float_or_a_lenient_parser_would_confuse(one, other):
    assert digest(one) != digest(other)


def test_ignored_fields_alone_are_left_out():
    def of(body, content_type="application/json"):
        return digest(body, content_type, ignore=["meta.sent_at"])

    assert of('{"meta":{"sent_at":1,"x":1}}') == of('{"meta":{"x":1}}') != of('{"meta":{"x":2}}')
    assert of('{"sent_at":1}') != of('{"sent_at":2}')
    assert of("a=1&meta[sent_at]=1", FORM) == of("a=1&meta.sent_at=2", FORM) != of("a=2", FORM)


def test_a_compressed_body_is_compared_by_its_bytes_if_the_route_says_so():
    one, other = (gzip.compress(b"{}", mtime=time) for time in (1, 2))
    assert digest(one, encoding="gzip") == digest(other, encoding="gzip")
    assert len({digest(each, encoding="gzip", compare="bytes") for each in (one, other)}) == 2


pairs = st.lists(st.tuples(confusable | st.text(max_size=3), confusable), min_size=1, max_size=4)


def by_name(pairs):
    return {name: [value for each, value in pairs if each == name] for name, _ in pairs}


@seeded
@given(pairs, pairs, st.randoms())
def test_forms_and_queries_depend_only_on_the_values_of_each_name(one, unrelated, random):
    for other in (random.sample(one, len(one)), unrelated):
        first, second = urlencode(one), urlencode(other, quote_via=quote)
        are_equal = by_name(one) == by_name(other)
        assert (digest(first, FORM) == digest(second, FORM)) == are_equal
        queries = {fingerprint("POST", "/", query, b"") for query in (first, second)}
        assert (len(queries) == 1) == are_equal


@seeded
@given(*[st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.binary(max_size=9)), max_size=3)] * 2)
def test_multipart_depends_on_its_parts_and_not_on_its_boundary(one, other):
    first = digest(*multipart(b"first-boundary", *one))
    assert first == digest(*multipart(b"second-boundary", *one))
    assert (first == digest(*multipart(b"second-boundary", *other))) == (one == other)


def test_text_around_the_parts_counts_unless_it_is_blank():
    def of(boundary, before=b"", after=b""):
        content, content_type = multipart(boundary, (b"a", b"1"))
        return digest(before + content + after, content_type)

    assert of(b"one") == of(b"two", b"\r\n", b"\r\n")
    assert of(b"one", b"Hi\r\n", b"Bye") == of(b"two", b"Hi\r\n", b"Bye") != of(b"two", b"Hi\r\n")


@seeded
@given(st.text("1:a-", min_size=2, max_size=8))
def test_no_text_can_move_from_one_part_of_a_digest_to_the_next(text):
    cuts = [(text[:at], text[at:]) for at in range(len(text) + 1)]
    assert len({scope_digest([("header:a", a), ("header:b", b)]) for a, b in cuts}) == len(cuts)
    assert len({fingerprint("POST", path, query, b"") for path, query in cuts}) == len(cuts)
