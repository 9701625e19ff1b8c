"""Paths and selectors."""

import json
from itertools import product
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from proxy.bodies.fingerprint import examine
from proxy.messages import Body
from proxy.rules.keys import unquoted
from proxy.rules.paths import PathPattern, readings
from proxy.rules.selectors import Selector, Sources
from tests.bodies.support import FORM, JSON, multipart, seeded, terms

words = st.text("abé1-", min_size=1, max_size=3)
paths = st.lists(words, min_size=1, max_size=3)


def matches(pattern, path):
    folded = ([segment.casefold() for segment in reading] for reading in readings(path))
    return any(map(PathPattern.parse(pattern).matches, folded))


def disguised(segments, random):
    path = ""
    for segment in segments:
        path += random.choice(["/", "//", "/./", "/x/../", "/%2e/"])
        for letter in random.choice([segment, segment.upper()]):
            path += random.choice([letter, "".join(f"%{byte:02x}" for byte in letter.encode())])
        path += random.choice(["", "", ";v=1"])
    return path + random.choice(["", "/", "//", "/.", "#fragment"])


@seeded
@given(paths, paths, st.randoms())
def test_no_spelling_escapes_its_route_or_reaches_another(segments, other, random):
    path = disguised(segments, random)
    assert matches("/" + "/".join(segments), path)
    assert matches("/" + "/".join(other), path) == (other == segments)


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("/pay/{id}/refund", "/pay/1/refund", True),
        ("/pay/{id}/refund", "/pay/a%2Fb/refund", True),
        ("/pay/{id}/refund", "/pay%2F1%2Frefund", True),
        ("/pay/{id}/refund", "/pay/refund", False),
        ("/pay/*", "/pay/1/2", False),
        ("/v1/**", "/v1", True),
        ("/v1/**", "/v1/a/b", True),
        ("/v1/**", "/v1/a/../../b", True),
        ("/v1/**", "/v10/a", False),
        ("/pay", "/pay.json", False),
        ("/pay/{id}:capture", "/pay/7%3ACapture", True),
        ("/pay/{id}:capture", "/pay/:capture", False),
        ("/pay/{id}:capture", "/pay/7:capture2", False),
        ("/pay/{id}.json", "/pay/7.json;v=1", True),
        ("/a{x}a", "/aa", False),
        ("/a%2Ab", "/axb", False),
    ],
)
def test_wildcards(pattern, path, expected):
    assert matches(pattern, path) == expected


@pytest.mark.parametrize(
    ("pattern", "segment", "values"),
    [
        ("/{id}:capture", "Pay:1:CAPTURE", {"id": "Pay:1"}),
        ("/v{n}", "V2", {"n": "2"}),
        ("/{id}.{format}", ".a.tar.gz", {"id": ".a", "format": "tar.gz"}),
        ("/straße-{id}.json", "Straße-Maß.json", {"id": "Maß"}),
    ],
)
def test_a_name_beside_text_has_its_own_part_as_sent(pattern, segment, values):
    assert PathPattern.parse(pattern).values([segment]) == values


def test_covers_and_overlaps_agree_with_trying_every_segment():
    written = ["a", "ab", "*", "a{x}", "{x}a", "{x}b", "ab{x}", "a{x}b", "{x}a{y}", "{x}ab{y}a"]
    patterns = [PathPattern.parse(f"/{each}") for each in written]
    segments = ["".join(each) for size in range(1, 8) for each in product("abc", repeat=size)]
    matched = {p: {each for each in segments if p.matches([each])} for p in patterns}
    for one, other in product(patterns, repeat=2):
        assert one.covers(other) == (matched[one] >= matched[other]), (one.text, other.text)
        assert one.overlaps(other) == bool(matched[one] & matched[other]), (one.text, other.text)
    for pattern in patterns:
        stored = PathPattern.from_stored(pattern.stored_shape)
        assert stored.segments == pattern.segments
        assert stored.matches(pattern.example_path.split("/")[1:])


def test_a_name_reads_another_value_once_text_stands_beside_it():
    written = ("/p/{id}", "/p/{id}.json", "/p/{id}.{f}", "/p/{f}.{id}")
    places = [PathPattern.parse(each).place_of("id") for each in written]
    assert places[0] == "1"  # as release 1 stored it
    assert len(set(places)) == len(written)


def test_many_names_in_a_segment_cause_no_backtracking():
    pattern = PathPattern.parse("/" + "a".join(f"{{n{n}}}" for n in range(30)) + "b{last}")
    assert not pattern.matches(["a" * 60_000])


@seeded
@given(st.text(min_size=1, max_size=12))
def test_a_selector_reads_the_value_that_was_sent(value):
    sources = Sources(CIMultiDict(), urlencode({"other": "x", "id": value}), {})
    assert sources.values(Selector.parse("query:id")) == [value]
    if value not in (".", ".."):
        assert readings(f"/pay/{quote(value, safe='')}")[0] == ["pay", value]
    for content, content_type in (
        (json.dumps({"id": 0, "order": {"id": value}}).encode(), JSON),
        (urlencode({"id": 0, "order[id]": value}).encode(), FORM),
        multipart(b"a-long-boundary", (b"id", b"0"), (b"order[id]", value.encode())),
    ):
        examined = examine(Body(content, content_type), terms(), ("order.id",))
        assert examined.fields == {"order.id": [value]}


def test_a_huge_body_value_is_cut_short_but_stays_distinct():
    bodies = (Body(b"id=" + b"a" * 100_000 + end, FORM) for end in (b"1", b"2"))
    [one], [other] = (examine(body, terms(), ("id",)).fields["id"] for body in bodies)
    assert one != other
    assert len(one) == 16384 + 64


def test_headers_ignore_letter_case_and_cookies_do_not():
    headers = CIMultiDict([("X-SHOP", "a"), ("Cookie", "Sid=1; sid=2"), ("cookie", "xsid=3")])
    sources = Sources(headers, "", {})
    assert sources.values(Selector.parse("header:x-Shop")) == ["a"]
    assert sources.values(Selector.parse("cookie:sid")) == ["2"]


@seeded
@given(st.text(min_size=1, max_size=8))
def test_a_quoted_key_is_the_key_itself(key):
    assert unquoted('"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"') == key


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("/orders/{id}/pay", "/orders/A7;2/pay", "A7;2"),
        ("/orders/{id}/pay", "/Orders;v=1/A7%3B2/pay;v=1", "A7;2"),
        ("/orders/{id}/pay", "//orders/x/../A7#2/pay/", "A7#2"),
        ("/orders/{id}/pay", "/orders%2FA7;2%2Fpay", "A7;2"),
        ("/orders/{id}/**", "/orders/a%2Fb%2523/c", "a/b%23"),
        ("/orders/{id}:capture", "/orders/A7;2:capture", "A7;2"),
        ("/orders/{id}:capture", "/orders/A7:capture;v=1", "A7"),
        ("/orders/{id}/pay", "/orders/;x/A7;2/pay", None),
    ],
)
def test_a_value_in_a_path_as_it_was_sent(pattern, path, expected):
    pattern = PathPattern.parse(pattern)
    segments = pattern.segments_as_sent(path)
    assert (segments and pattern.values(segments)["id"]) == expected


@pytest.mark.parametrize("text", ["/%2A{n}", "/a%2Fb/{n}/**", "/{a}:x/*", "/é/%2A"])
def test_a_stored_pattern_matches_what_the_original_does(text):
    pattern = PathPattern.parse(text)
    stored = PathPattern.from_stored(pattern.stored_shape)
    assert (stored.segments, stored.open_ended) == (pattern.segments, pattern.open_ended)
