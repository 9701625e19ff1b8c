"""The model keeps the promise, and breaks it when any one safeguard is taken away.

With `-s`, each test prints the shortest way to its double charge.
"""

from proxy.core import transitions
from proxy.core.transitions import Event, State
from tests.proof.model import Model, explore
from tests.rules.support import rule


def breaks_the_promise(world):
    forgotten = world.charges and world.state is State.ABSENT
    invented = world.state is State.COMPLETED and not world.charges
    return world.charges > 1 or forgotten or invented


def double_charge(model):
    _, story = explore(model, lambda world: world.charges > 1)
    assert story, "no double charge was found"
    print("", *story, sep="\n")
    return story


def test_no_interleaving_charges_twice_forgets_a_charge_or_invents_one():
    worlds, story = explore(Model(), breaks_the_promise)
    assert story is None, "\n".join(story)
    print(f"\n{len(worlds):,} states")
    assert {world.state for world in worlds} == set(State) - {State.EXPIRED}
    paid_by = {world.holder for world in worlds if world.state is State.COMPLETED}
    assert paid_by == {0, 1, 2}, "a freed key can be paid by a later attempt"


def test_a_wrong_completion_can_be_reopened_and_paid_once():
    def charges_twice_or_forgets(world):
        return world.charges > 1 or (world.charges and world.state is State.ABSENT)

    worlds, story = explore(Model(attempts=2, operator_errs=True), charges_twice_or_forgets)
    assert story is None, "\n".join(story)
    print(f"\n{len(worlds):,} states")
    told = {each for w in worlds if w.holder == 1 for each in w.attempts[0].told}
    assert (Event.REOPEN, 0) in told


def test_a_release_from_before_a_reopening_does_not_apply_after_it():
    worlds, story = explore(Model(attempts=2, release_is_overruled=True), breaks_the_promise)
    assert story is None, "\n".join(story)
    reopened = [w for w in worlds if w.reopenings and w.state is State.IN_DOUBT]
    assert any((Event.SETTLE_UNPAID, 0) in w.attempts[w.holder].told for w in reopened)


def test_without_a_new_id_a_release_from_before_a_reopening_charges_twice():
    story = double_charge(Model(attempts=2, release_is_overruled=True, ids_change=False))
    reopened, released = "attempt 1: REOPEN is recorded", "attempt 1: SETTLE_UNPAID is recorded"
    assert story.index(reopened) < story.index(released)


def test_reopening_must_not_free_the_key(monkeypatch):
    monkeypatch.setitem(transitions.TRANSITIONS, (State.COMPLETED, Event.REOPEN), State.ABSENT)
    story = double_charge(Model(attempts=2, operator_errs=True))
    assert "attempt 1: REOPEN is recorded" in story


def test_a_server_error_must_not_free_the_key():
    story = double_charge(Model(attempts=2, rule=rule(doubt_statuses=[])))
    assert "attempt 1: NO_EFFECT is recorded" in story


def test_without_fencing_a_stale_write_frees_another_attempts_key(monkeypatch):
    monkeypatch.setattr(transitions, "FENCED", frozenset())
    assert any("NO_EFFECT is recorded" in line for line in double_charge(Model()))


def test_a_lapsed_lease_must_not_free_the_key(monkeypatch):
    monkeypatch.setitem(transitions.TRANSITIONS, (State.IN_FLIGHT, Event.LAPSE), State.ABSENT)
    assert "attempt 1: the lease lapses" in double_charge(Model(attempts=2))


def test_a_key_must_not_be_released_while_its_request_can_still_arrive():
    story = double_charge(Model(attempts=2, operator_waits=False))
    assert "attempt 1: the operator finds no charge" in story


def test_a_process_frozen_just_before_its_write_is_a_real_limit():
    story = double_charge(Model(attempts=2, nothing_is_sent_late=False))
    overdue, sent = "attempt 1: its time runs out", "attempt 1: its proxy sends the request"
    assert story.index(overdue) < story.index(sent)
