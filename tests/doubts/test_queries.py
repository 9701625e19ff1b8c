"""What a probe asks, and when it may not ask or may not believe "not found"."""

import json
import re
from dataclasses import replace

import pytest

from proxy.config import load
from proxy.doubts.probes import decoys
from proxy.doubts.probes.queries import CannotProbe, asked_by, build_request, lookup_for, query
from proxy.rules.probe import Answer, Probe
from proxy.rules.remembered import stored_origin
from proxy.rules.selectors import Selector
from proxy.store.doubts import ProbedRecord

RULE = (
    load(None, needs_upstream=False)
    .rules[0]
    .with_changes(remember={"order": Selector("body", "reference")})
)
IN_HEADER = Probe(path="/{key}", headers={"Order": "{order}"})


def subject(order="A-1", *, spellings=(), rule=RULE, **fields):
    origin = stored_origin(rule, "shop.example", spellings)
    record = ProbedRecord(b"id", "attempt", 1, "k", "POST", "/payments", {"order": order}, origin)
    return replace(record, **fields)


def asked(probe, record):
    lookup = lookup_for(RULE, probe, record)
    return [build_request(probe, lookup, values) for values in lookup.values]


def test_a_value_stays_text_wherever_it_is_put():
    order = 'a/b?"c" {key}'
    headers = {"Order": "{order} {unknown}"}
    probe = Probe(
        path="/{order}", headers=headers, method="POST", body={"by": ["{order}"]}, host="payment"
    )
    [sent] = asked(probe, subject(order))
    assert sent.target == "/a%2Fb%3F%22c%22%20%7Bkey%7D"
    assert json.loads(sent.body) == {"by": [order]}
    assert dict(sent.headers) == {
        b"Host": b"shop.example",
        b"Order": f"{order} {{unknown}}".encode(),
        b"Content-Type": b"application/json",
    }
    sql = "SELECT '{a}' WHERE {order} IN (x, {order})"
    assert query(sql, {"order": order}) == (sql.replace("{order}", "($1::text)"), [order])


@pytest.mark.parametrize(
    "record",
    [
        subject("a\r\nX: y"),
        subject(" padded"),
        subject(remembered={}),
        subject(remembered=None),
        subject(origin="{"),
        subject(rule=RULE.with_changes(remember={"order": Selector("body", "id")})),
    ],
)
def test_nothing_is_asked_without_the_value_that_is_meant(record):
    with pytest.raises(CannotProbe):
        asked(IN_HEADER, record)


def test_a_key_is_asked_by_each_spelling():
    new = subject(spellings=("K", '"k"'))
    assert [each.target for each in asked(IN_HEADER, new)] == ["/K", "/%22k%22", "/k"]
    of_release_1 = subject(origin=None, remembered={"order": "A-1", "key": "K"})
    assert [each.target for each in asked(IN_HEADER, of_release_1)] == ["/K", "/k"]
    assert len(asked(Probe(path="/{order}"), new)) == 1


@pytest.mark.parametrize(
    ("probe", "record", "has_caveat"),
    [
        (IN_HEADER, subject(attempts=2), False),
        (IN_HEADER, subject("é"), True),
        (Probe(path="/", headers={"Attempt": "{attempt}"}), subject(), False),
        (IN_HEADER, subject(spellings=("K" * 2000,)), True),
        (Probe(path="/", method="POST", body={"id": "{attempt}"}), subject(attempts=2), True),
    ],
)
def test_when_not_found_proves_nothing(probe, record, has_caveat):
    assert bool(lookup_for(RULE, probe, record).caveat) == has_caveat


def test_an_item_may_repeat_a_value_under_the_payments_name_or_the_probes():
    probe = Probe(path="/?filter[ref]=WC-{order}", method="POST", body={"by": ["{order}"]})
    lookup = lookup_for(RULE, probe, subject())
    [each] = asked_by(probe, lookup, lookup.values[0])
    assert set(each.paths) == {("filter", "ref"), ("by",), ("reference",)}
    assert set(each.spellings) == {"A-1", "WC-A-1"}


@pytest.mark.parametrize(
    ("value", "form"),
    [
        ("17", r"[1-9]\d{14}"),
        ("ORD-17", r"ORD-\d{15}"),
        ("2024.10", r"\d{4}\.\d{11}"),
        ('"pi_3Xy"', r'"pi_[0-9a-z]{15}"'),
        ("注文", r"注文\d{15}"),
        ("6F9619FF-8B86-4011-B42D-00C04FC964FF", r"[0-9A-F]{8}-\w{4}-4\w{3}-B\w{3}-\w{12}"),
    ],
)
def test_a_decoy_has_the_form_of_the_real_value(value, form):
    made_up = {decoys.made_up(value) for _ in range(20)}
    assert len(made_up) == 20
    assert all(re.fullmatch(form, each) for each in made_up)


def test_a_decoy_keeps_what_names_the_caller():
    sources = {
        "order": "body:order",
        "shop": "body:shop",
        "trace": "header:trace",
        "sub": "jwt:sub",
        "day": "body:day",
    }
    remember = {name: Selector.parse(each) for name, each in sources.items()}
    rule = RULE.with_changes(remember=remember, namespace=(remember["shop"],))
    record = subject(rule=rule, remembered=dict.fromkeys(sources, "x") | {"day": "2026-03-01"})

    def replaced(path):
        return decoys.replaced_names(rule, lookup_for(rule, Probe(path=path), record))

    assert replaced("/{order}/{shop}/{trace}/{sub}/{key}/{attempt}") == {"order", "key", "attempt"}
    assert replaced("/{shop}/{trace}/{sub}") == {"trace"}
    assert (replaced("/{order}/{day}"), replaced("/{trace}/{day}")) == ({"order"}, {"day"})
    assert replaced("/{shop}/{sub}") == set()


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"Set-Cookie": "a=b"}},
        {"body": {"id": "{items.id}"}},
        {"headers": {"Location": "/{item.}"}},
        {"headers": {"Content-Type": "text/html"}, "body": {"id": "{item.id}"}},
    ],
)
def test_an_answer_that_could_not_be_replayed_is_refused(fields):
    with pytest.raises(ValueError, match="expected"):
        Answer(**fields)
