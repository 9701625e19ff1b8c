"""What a record means for a request, and what an answer means for a record."""

import gzip
from dataclasses import replace
from itertools import product

import pytest
from msgspec import structs

from proxy.core import decision
from proxy.core.decision import Step
from proxy.core.records import Record
from proxy.core.transitions import Event, State
from proxy.messages import Response
from proxy.rules.classify import classify
from tests.rules.support import UUID, identity, key_scheme, rule

STORE, FREE, DOUBT = Event.SUCCEED, Event.NO_EFFECT, Event.LOSE_TRACK
RULE = rule(scheme=key_scheme(unique_keys="uuids"))
ME = identity(RULE, UUID, authorization="me")
RETRYING = replace(RULE.policy, on_doubt="retry")
LIVE = (State.IN_FLIGHT, State.LAPSED, State.IN_DOUBT, State.COMPLETED)


def decide(caller, found, is_same, **options):
    whose = decision.Whose.OTHER if found and caller.mismatch(found) else decision.Whose.OWN
    return decision.decide(found, whose, is_same, **options)


def record(state, **fields):
    return structs.replace(
        Record(ME.id, state, "a", 1, ME.owner, b"", RULE.policy, 0, 201, 5), **fields
    )


@pytest.mark.parametrize(
    ("found", "is_same", "step"),
    [
        (None, None, Step.FORWARD),
        (record(State.COMPLETED), True, Step.REPLAY),
        (record(State.COMPLETED), False, Step.KEY_REUSED),
        (record(State.COMPLETED), None, Step.RESPONSE_UNAVAILABLE),
        (record(State.COMPLETED, response_size=None), True, Step.RESPONSE_UNAVAILABLE),
        (record(State.IN_FLIGHT), True, Step.WAIT),
        (record(State.LAPSED), True, Step.OUTCOME_UNKNOWN),
        (record(State.IN_DOUBT, policy=RETRYING), True, Step.TAKE_OVER),
        (record(State.IN_DOUBT, policy=RETRYING), None, Step.OUTCOME_UNKNOWN),
        (record(State.IN_DOUBT, policy=RETRYING, age_s=3600), True, Step.OUTCOME_UNKNOWN),
        (record(State.IN_DOUBT, policy=None), True, Step.OUTCOME_UNKNOWN),
    ],
)
def test_the_ladder(found, is_same, step):
    assert decide(ME, found, is_same) is step


def test_only_a_doubt_is_asked_about_and_never_for_a_different_request():
    asked = [
        (state, is_same)
        for state, is_same in product(LIVE, (True, False))
        if decide(ME, record(state), is_same, may_ask=True) is Step.ASK
    ]
    assert asked == [(State.LAPSED, True), (State.IN_DOUBT, True)]


def test_another_caller_learns_nothing_of_a_record():
    other = identity(RULE, UUID, authorization="other")
    steps = {
        decide(other, record(state, policy=RETRYING), is_same, may_ask=True)
        for state, is_same in product(LIVE, (True, False, None))
    }
    assert steps == {Step.CALLER_CHANGED}


def meaning(status, body=b"", *, outcomes=(), headers=(), is_whole=True, **fields):
    answer = Response(status, list(headers), body)
    return classify(rule(outcomes=list(outcomes), **fields), answer, 10_000, is_whole=is_whole)


def test_server_errors_are_doubt_unless_they_are_refusals_or_stored():
    assert {meaning(status) for status in (500, 502, 503, 504, 599)} == {DOUBT}
    retry_after = [(b"retry-after", b"2")]
    assert [meaning(501), meaning(503, headers=retry_after), meaning(429)] == [FREE] * 3
    assert meaning(500, headers=retry_after) is DOUBT
    assert meaning(503, headers=retry_after, doubt_statuses=[503]) is DOUBT
    assert meaning(500, store_statuses=[500]) is STORE
    assert meaning(500, doubt_statuses=[]) is FREE


@pytest.mark.parametrize(
    ("wanted", "value", "matches"),
    [
        ("declined", '"declined"', True),
        ("declined", '"Declined"', False),
        ("declined", '["declined"]', False),
        ("10.50", "10.5", True),
        ("51", '"51"', True),
        ("1", "true", False),
        ("false", "false", True),
        ("declined", "5", False),
        (None, "null", True),
        (None, '""', False),
        *(("*", value, True) for value in ("0", '"x"', "[0]", '{"a": 1}', "true")),
        *(("*", value, False) for value in ("null", "false", '""', "[]", "{}")),
    ],
)
def test_a_members_value(wanted, value, matches):
    outcomes = [{"then": "free", "body": {"errors.0.code": ["other", wanted]}}]
    body = f'\ufeff{{"errors": [{{"code": {value}}}]}}'.encode()
    assert meaning(200, body, outcomes=outcomes) is (FREE if matches else STORE)


def test_all_parts_must_hold_and_the_first_match_wins():
    outcomes = [
        {"then": "free", "status": 302, "headers": {"location": "/login*"}},
        {"then": "free", "status": 503, "text": "no healthy upstream"},
        {"then": "store", "headers": {"x-charged": "*"}},
        {"then": "doubt", "body": {"a": "1", "b": "2"}},
    ]
    login, charged = (b"Location", b"/login?next=/pay"), (b"X-Charged", b"1")
    assert meaning(302, outcomes=outcomes, headers=[login, charged]) is FREE
    assert meaning(303, outcomes=outcomes, headers=[login]) is STORE
    assert meaning(409, outcomes=outcomes, headers=[charged]) is STORE
    assert meaning(409, outcomes=outcomes, headers=[(b"X-Charged", b"")]) is FREE
    assert meaning(503, b"so: no healthy upstream", outcomes=outcomes) is FREE
    assert meaning(503, b"reset before headers", outcomes=outcomes) is DOUBT
    assert meaning(200, b'{"a": 1, "b": 2}', outcomes=outcomes) is DOUBT
    assert meaning(200, b'{"a": 1}', outcomes=outcomes) is STORE
    assert meaning(200, b"<p>a: 1, b: 2 \xff", outcomes=outcomes) is STORE


def test_a_body_that_cannot_be_read_to_tell_is_doubt():
    outcomes, declined = [{"then": "free", "status": 200, "body": {"s": "no"}}], b'{"s": "no"}'

    def encoded(coding, body):
        return meaning(200, body, outcomes=outcomes, headers=[(b"Content-Encoding", coding)])

    assert encoded(b"gzip", gzip.compress(declined)) is FREE
    assert encoded(b"gzip", gzip.compress(declined + b" " * 10_000)) is DOUBT
    assert encoded(b"br", declined) is DOUBT
    assert meaning(200, declined, outcomes=outcomes, is_whole=False) is DOUBT
    assert meaning(200, b"[" * 5000, outcomes=outcomes) is DOUBT
    assert meaning(200, b'{"s": "no", "name": "Jos\xe9"}', outcomes=outcomes) is DOUBT
    assert meaning(201, declined, outcomes=outcomes, is_whole=False) is STORE
