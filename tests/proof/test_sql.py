"""The state machine of machine.py: by random walks, and by every step from every state."""

import asyncio
from itertools import product
from operator import methodcaller as step

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from proxy.core.transitions import FENCED, TRANSITIONS, Event, State
from proxy.store import attempts, decisions, retention
from proxy.store.statements import Statement
from tests import rig
from tests.proof.expected import LEASE
from tests.proof.machine import DECISIONS, KEYS, LAST_WORDS, Records
from tests.store.support import Store

CURRENT, STALE = [0] * len(KEYS), [1] * len(KEYS)


def end(lags, event):
    return step("end", lags, [event] * len(KEYS))


WAYS_TO_EACH_STATE = [
    [],
    *([step("wait", hours)] for hours in (1, 3, 7)),
    *([end(CURRENT, event)] for event in LAST_WORDS),
    *([end(CURRENT, event), step("wait", 6)] for event in (Event.SUCCEED, Event.LOSE_TRACK)),
    [step("wait", 1), step("retry", CURRENT)],
    [step("wait", 1), step("decide", CURRENT, "complete")],
    [step("wait", 1), step("decide", CURRENT, "complete"), step("decide", CURRENT, "reopen")],
]
STEPS = [
    step("claim", KEYS, "hold"),
    step("add_a_shadow_answer", KEYS[-1], "hold"),
    step("hand_out_probes"),
    step("sweep"),
    *(
        step(name, lags)
        for name in ("retry", "renew", "free_uncertain")
        for lags in (CURRENT, STALE)
    ),
    *(end(lags, event) for event in LAST_WORDS for lags in (CURRENT, STALE)),
    *(step("decide", lags, action) for action in DECISIONS for lags in (CURRENT, STALE)),
]


@pytest.fixture(scope="module")
def new_machine(server_url):
    """Hypothesis is synchronous, so the store runs on a loop of this module's own."""
    with asyncio.Runner() as runner:
        fresh = rig.fresh_database(server_url)
        url = runner.run(fresh.__aenter__())

        async def connect():  # A store needs a running loop.
            return [Store(url, lease_s=LEASE) for _ in range(2)]

        stores = runner.run(connect())
        try:
            runner.run(stores[0].schema.migrate())
            yield lambda tried: Records(runner, stores, tried)
        finally:
            for store in stores:
                store.close()
            runner.run(fresh.__aexit__(None, None, None))


def take_every_step_from_every_state(new_machine):
    tried = set()
    for way, last in product(WAYS_TO_EACH_STATE, STEPS):
        machine = new_machine(tried)
        machine.begin_with_a_stale_and_a_live_attempt_at_each_key()
        for take in (*way, last):
            take(machine)
        machine.the_database_agrees()
    return tried


def test_random_walks_agree_with_the_table(new_machine):
    tried = set()
    options = settings(
        max_examples=60,
        stateful_step_count=50,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: new_machine(tried)), settings=options)
    assert {state for state, _, _ in tried} == set(State)


def test_every_step_from_every_state_agrees_with_the_table(new_machine):
    allowed = {(state, event, True) for state, event in TRANSITIONS}
    fenced = set(product(State, FENCED - {Event.RETRY}, (True, False)))
    stale_retries = {(state, Event.RETRY, False) for state in (State.LAPSED, State.IN_DOUBT)}
    assert (allowed | fenced | stale_retries) - take_every_step_from_every_state(
        new_machine
    ) == set()


@pytest.mark.parametrize(
    ("statements", "name", "right", "wrong"),
    [
        (attempts.SQL, "release_if_owned", " AND r.attempt = batch.attempt", ""),
        (
            retention.SQL,
            "sweep_expired",
            "WHERE id = ANY",
            "WHERE lease_until <= now() OR id = ANY",
        ),
        (decisions.SQL, "release_if_doubtful", "IN ('lapsed',", "IN ('in_flight', 'lapsed',"),
    ],
    ids=["an unfenced release", "a sweep of lapsed leases", "a release of a live attempt"],
)
def test_a_wrong_statement_is_caught(new_machine, monkeypatch, statements, name, right, wrong):
    source = statements[name].source
    assert right in source
    monkeypatch.setitem(statements, name, Statement(source.replace(right, wrong)))
    with pytest.raises(AssertionError):
        take_every_step_from_every_state(new_machine)
