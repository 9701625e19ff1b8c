"""Every body gets the reference digest, however it is cut up, and none takes much memory."""

import json
import random
import tracemalloc
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from msgspec.structs import astuple

from proxy.bodies import forms, json_paths, large_json, sorter
from proxy.bodies.fingerprint import (
    MAX_BODIES,
    ParsedBody,
    RecentBodies,
    examine,
    fingerprint,
    label_of,
)
from proxy.messages import Body
from tests.bodies.support import FORM, JSON, digest, terms
from tests.core import reference_digests

NAMES = ["a", "b", "0", "1", "", "é", "\ud800", "\uffff", "😀", "a\0", "a!", '"', "]"]
NAMES += ["\ud7ff", "\ud7ffd800", "\udfff", "\ue000", "\\ud800", "\\ud7ff", "\1", "10]"]
TEXTS = [*NAMES, "\\", '\\"', "\x7f", "\n\x1f", "{}", "[,]", "},\0,{", "\u2028", "10,", "x" * 40]
NUMBERS = [
    "0",
    "-0",
    "7",
    "-70",
    "1.50",
    "19.99",
    "0.05",
    "1500",
    "1e10",
    "1e-20",
    "1.5e1",
    "1" + "0" * 30,
    "0.0",
    "1E+2",
    "1e-9999",
    "9" * 18,
    "9" * 19,
    "-" + "9" * 19,
]
MALFORMED = ["1e10000", "1" * 1001, "NaN", "01", "tru", '"\t"', '"\\x"', "", "\ufeff1", "1 1"]
PATHS = ["a", "b", "0", "1", "01", "a.a", "a.0", "0.a", "1.b", "a.1.b", "0.0", "é", "\ud7ff"]
FIELDS = [
    b"a",
    b"b",
    b"a[a]",
    b"=",
    b"&",
    b"&",
    b"%",
    b"%61",
    b"%C3",
    b"%a9",
    b"\xc3",
    b"\xa9",
    b"+",
]


@contextmanager
def tiny_pieces(window):
    """So that a body of a few bytes takes every turn that one of megabytes would."""
    with (
        patch.multiple(large_json, WHOLE_BYTES=0, MIN_WINDOW=1, MAX_WINDOW=window),
        patch.object(forms, "_PIECE_BYTES", window),
        patch.object(sorter, "_BLOCK", 2),
    ):
        yield


def assert_as_the_reference(body, ignore=(), wanted=(), window=16):
    """A body with two errors may be refused for the other."""

    def outcome(examined):
        return examined.digest, examined.fields, bool(examined.unreadable)

    rule = terms(ignore=ignore)
    expected = outcome(reference_digests.examine(body, rule, wanted))
    assert outcome(examine(body, rule, wanted)) == expected, (body, ignore, wanted)
    with tiny_pieces(window):
        assert outcome(examine(body, rule, wanted)) == expected, (body, ignore, wanted, window)


def some_json(dice, depth=0):
    def text(choices):
        choice = dice.choice(choices[:4] if dice.random() < 0.7 else choices)
        return json.dumps(
            choice, ensure_ascii=choice in ("\ud800", "\udfff") or dice.random() < 0.5
        )

    kind, count = dice.random() + depth * 0.15, range(dice.randrange(5))
    if kind < 0.4:
        names = [text(NAMES) for _ in count]
        names = names if dice.random() < 0.1 else dict.fromkeys(names)
        value = "{" + ",".join(f"{name} :{some_json(dice, depth + 1)}" for name in names) + "}"
    elif kind < 0.8:
        value = "[" + ",".join(some_json(dice, depth + 1) for _ in count) + "]"
    elif dice.random() < 0.01:
        value = dice.choice(MALFORMED)
    else:
        value = dice.choice([text(TEXTS), dice.choice([*NUMBERS, "true", "false", "null"])])
    return dice.choice(["", "", " ", "\r\n\t"]) + value + dice.choice(["", "", " "])


def some_paths(dice):
    return [tuple(dice.sample(PATHS, dice.randrange(3))) for _ in ("ignore", "wanted")]


def test_json_has_the_digest_and_fields_of_the_reference():
    dice = random.Random(1)
    for _ in range(2500):
        content = (dice.choice(["", "", "\ufeff"]) + some_json(dice)).encode()
        if dice.random() < 0.15:
            at = dice.randrange(len(content) + 1)
            slip = dice.choice([b"", b",", b"]", b"}", b'"', b":", b"\xff", b"\\"])
            content = content[:at] + slip + content[at + dice.randrange(2) :]
        assert_as_the_reference(Body(content, JSON), *some_paths(dice), dice.choice([2, 16, 99]))


@pytest.mark.parametrize("depth", [99, 100, 101, 300, 5000])
@pytest.mark.parametrize("core", ["1", '"]"', '"\\ud800"'])
def test_the_depth_limit_is_that_of_the_reference(depth, core):
    for opening, closing in (("[", "]"), ('{"a":', "}")):
        nested = opening * (depth - 1) + core + closing * (depth - 1)
        for content in (f"[{nested}]", f'{{"b":"{"x" * 2000}","a":{nested}}}'):
            for ignore in ((), ("a",)):
                assert_as_the_reference(Body(content.encode(), JSON), ignore, window=4096)


def test_forms_and_queries_have_the_digest_and_fields_of_the_reference():
    dice = random.Random(2)
    for _ in range(1500):
        content = b"".join(dice.choices(FIELDS, k=dice.randrange(30)))
        assert_as_the_reference(Body(content, FORM), *some_paths(dice), dice.choice([1, 8]))
        request = ("POST", "/", content.decode(errors="surrogateescape"), b"")
        assert fingerprint(*request) == reference_digests.fingerprint(*request)
    for repeats in (100, 101, 150):
        assert_as_the_reference(Body(b"a=1&" * repeats, FORM), (), ("a",))


def test_bodies_of_real_size_have_the_digest_of_the_reference():
    items = {f"é{n:x}": {"fee": n / 100, "amount": n, "to": [str(n)]} for n in range(7000)}
    content = json.dumps({"items": items, "list": list(items.values()), "a": 1}).encode()
    paths = ("list.6999.fee", "items.é1b00.amount", "a")
    for body in (Body(content, JSON), Body(b"a=" + content.replace(b" ", b"&"), FORM)):
        rule = terms(ignore=paths)
        assert astuple(examine(body, rule, paths))[:3] == reference_digests.examine(
            body, rule, paths
        )


@pytest.mark.parametrize(
    ("content_type", "content"),
    [
        pytest.param(JSON, b"[" + b"[[[[[[[[]]]]]]]]," * 4000 + b"0]", id="lists"),
        pytest.param(JSON, b"{%b}" % b",".join(b'"%x":0' % n for n in range(8000)), id="members"),
        pytest.param(FORM, b"&".join(b"%x" % n for n in range(14000)), id="names"),
        pytest.param(FORM, b"%" * 64000, id="escapes"),
    ],
)
def test_the_worst_shapes_take_a_few_times_their_size(content_type, content):
    """At a 150th of 10 MiB, with pieces to match."""
    with tiny_pieces(1024), patch.object(sorter, "_BLOCK", 16):
        digest(b"[[1]]")  # compiles a pattern
        tracemalloc.start()
        try:
            digest(content, content_type)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 15 * len(content)


@pytest.mark.parametrize("label", ["text/plain", "Text/Plain; charset=UTF-8", ""])
def test_fields_are_read_from_json_that_is_not_labelled_so_but_its_bytes_are_compared(label):
    body, rule = Body(b'{"id": "m-1", "sent_at": 1}', label), terms(ignore=["sent_at"])
    stored = reference_digests.examine(body, rule).digest
    assert examine(body, rule, ("id",)) == ParsedBody(stored, {"id": ["m-1"]})
    assert examine(body, rule).digest == stored
    assert "not valid JSON" in examine(Body(b"id=m-1", label), rule, ("id",)).unreadable
    assert examine(Body(body.content, "text/xml", body.content_encoding), rule, ("id",)).unreadable


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (b'{"a":1,"b":2,"a":1}', b'{"a":true,"b":2,"a":true}'),
        (b'{"b":12,"b":1,"a":0}', b'{"b":12,"b":1,"a":true}'),
        ('{"é":"\\ud800é", "a":0 }'.encode(), '{"é":"\\ud800é", "a":true }'.encode()),
        (b'{"\\u0061":0,"b\\"":[]}', b'{"\\u0061":true,"b\\"":[]}'),
        (b'{"b":"\xff"}', b'{"b":"\xff"}'),
    ],
)
def test_members_are_set_in_objects_with_odd_names_and_text(stored, expected):
    assert json_paths.with_members(stored, {"a": True}) == expected


def test_a_label_covers_all_that_could_change_what_a_body_holds():
    body = Body(b"{}", JSON)
    cases = [
        (body, terms(), ()),
        (Body(b"[]", JSON), terms(), ()),
        (Body(b"{}", FORM), terms(), ()),
        (Body(b"{}", JSON, "gzip"), terms(), ()),
        (body, terms("bytes"), ()),
        (body, terms(ignore=["a"]), ()),
        (body, terms(), ("a",)),
    ]
    assert len({label_of(*case) for case in cases}) == len(cases)


def test_recent_bodies_are_bounded_in_number_and_in_size():
    recent, examined = RecentBodies(), ParsedBody(b"digest", {"id": ["1"]})
    bodies = [Body(b"%d" % number, JSON) for number in range(MAX_BODIES + 1)]
    oldest, second, *_ = labels = [label_of(body, terms(), ()) for body in bodies]
    long_type = label_of(Body(b"{}", JSON + " " * 8000), terms(), ())
    long_field = label_of(Body(b"[]", JSON), terms(), ())
    for label in (*labels, long_type):
        recent.keep(label, examined)
    recent.keep(long_field, ParsedBody(b"digest", {"id": ["x" * 16000]}))
    assert recent.get(second) == examined
    assert [recent.get(label) for label in (oldest, long_type, long_field)] == [None] * 3
