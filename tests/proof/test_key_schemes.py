"""A change of key scheme charges nothing twice, and does when any one safeguard is taken away.

With `-s`, each test prints its number of states, or the shortest way to its fault.
"""

from dataclasses import replace

import pytest

from tests.proof.key_schemes import (
    BLOCKED,
    CHARGED_TWICE,
    LEAKED,
    UNFENCED,
    WITHHELD,
    Claims,
    Cluster,
    File,
    Scheme,
    Sender,
    Tables,
    explore,
)

OLD, NEW, NEWER = Scheme("old"), Scheme("new"), Scheme("newer")
SHARED = Scheme("shared", tells_callers_apart=False)
BODY = Scheme("body", key="body")
JWT, AUTHORIZE = Scheme("jwt", needs="jwt"), Scheme("authorize", needs="authorize")


def senders(own, active=(), lapsed=(), callers="A"):
    return tuple(Sender(caller, own, active, lapsed) for caller in callers)


# Release 2, a proxy that has not read the tables again, and one whose file cannot evaluate the new
# scheme all act alike: they know only their own id.
UNAWARE = senders(OLD) + senders(NEW, (OLD,))
RESTARTED = senders(OLD, (NEW,)) + senders(NEW, (OLD,))
NARROWED = senders(SHARED) + senders(NEW, (SHARED,), callers="AB")

SCENARIOS = {
    "an unaware proxy": Claims(UNAWARE, checks=2),
    "a restart or a rollback": Claims(RESTARTED + senders(OLD)),
    "lost acknowledgements": Claims(UNAWARE, loses_acknowledgements=True),
    "two changes": Claims(UNAWARE + senders(NEWER, (OLD, NEW))),
    "a narrower scope": Claims(NARROWED),
    "a wider scope": Claims(senders(OLD) + senders(SHARED, (OLD,), callers="AB")),
    "two callers": Claims(
        senders(OLD, (NEW,), callers="AB") + senders(NEW, (OLD,), callers="AB"), at_once=1
    ),
    "a key that moves": Claims(senders(OLD) + senders(BODY, (OLD,)), at_once=1),
    "a rollback after a lapse": Claims(senders(NEW, lapsed=(OLD,)) + senders(OLD, (NEW,))),
    "an upgrade": Tables((File("old", OLD), File("new", NEW)), release_2=OLD),
    "a file with no jwt": Tables((File("old", OLD), File("old", OLD, "jwt"), File("jwt", JWT))),
    "an upgrade to jwt": Tables((File("old", OLD), File("jwt", JWT)), release_2=OLD, at_once=1),
    "two tables with one scheme": Tables(
        (
            File("first", JWT),
            File("second", AUTHORIZE, "jwt"),
            File("second", AUTHORIZE),
            File("third", JWT),
        ),
        at_once=1,
    ),
}

FLAWS = {
    "a claim replaces a fence": "an unaware proxy",
    "fences are written before the claim": "an unaware proxy",
    "a record in the way of a fence is ignored": "an unaware proxy",
    "a fence is deleted whatever its version": "an unaware proxy",
    "a second writer keeps the version": "an unaware proxy",
    "versions count from one": "an unaware proxy",
    "a doubt keeps no fence": "an unaware proxy",
    "fences expire": "an unaware proxy",
    "a failed fence is ignored": "lost acknowledgements",
    "giving back ignores the attempt": "lost acknowledgements",
    "freeing a record deletes its fences": "a narrower scope",
    "a fence remembers only its last writer": "a narrower scope",
    "a fence names a scheme": "a key that moves",
    "a lapsed table is not looked up": "an upgrade",
    "a proxy outlives its table": "an upgrade",
    "a table retires with no scan": "an upgrade",
    "a table retires though it joined again": "an upgrade",
    "no file is refused": "a file with no jwt",
    "a lapsed table keeps its number": "a file with no jwt",
    "a table that relies on an older one keeps its own numbers": "two tables with one scheme",
}


def story_of(model, *faults):
    worlds, story = explore(model, set(faults))
    print("", f"{len(worlds):,} states", *(story or ()), sep="\n")
    return story


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_nothing_is_charged_twice_leaked_or_blocked(scenario):
    assert story_of(SCENARIOS[scenario], CHARGED_TWICE, LEAKED, BLOCKED, UNFENCED) is None


@pytest.mark.parametrize("flaw", FLAWS)
def test_each_safeguard_prevents_a_double_charge(flaw):
    assert story_of(replace(SCENARIOS[FLAWS[flaw]], flaw=flaw), CHARGED_TWICE)


def test_a_fence_that_any_callers_record_keeps_blocks_a_freed_key():
    model = replace(SCENARIOS["two callers"], flaw="a fence names a scheme and a key")
    assert story_of(model, BLOCKED)


def test_a_lookup_by_the_key_alone_shows_one_caller_anothers_response():
    assert story_of(replace(SCENARIOS["two callers"], flaw="a lookup is by the key alone"), LEAKED)


def test_a_fence_with_too_many_records_to_list_is_safe_but_outlasts_them():
    model = replace(SCENARIOS["a narrower scope"], max_listed=1)
    assert story_of(model, CHARGED_TWICE, LEAKED) is None
    assert story_of(model, BLOCKED)


def test_a_claim_that_lapsed_before_its_fence_can_stand_before_a_stored_response():
    """The oldest record wins, so the retry is told of a doubt until that is settled."""
    story = story_of(SCENARIOS["an unaware proxy"], WITHHELD)
    assert any("crashes" in step for step in story)
    assert not any("writes a fence" in step for step in story)


def test_a_file_with_no_jwt_can_be_rolled_back_to_but_not_changed_to():
    old, new, model = File("old", OLD), File("jwt", JWT), SCENARIOS["a file with no jwt"]
    assert model.join(model.join(model.join(Cluster(), old), new), old)
    assert model.join(model.join(Cluster(), new), old) is None


def test_a_rollback_with_another_edit_goes_on_after_the_table_it_relied_on_has_lapsed():
    edited, model = File("edited", OLD), SCENARIOS["a file with no jwt"]
    cluster = Cluster()
    for file in File("old", OLD), File("jwt", JWT), edited:
        cluster = model.join(cluster, file)
    old = next(each for each in cluster.tables if each.name == "old")
    assert model.join(cluster.with_table(old._replace(active=False)), edited)
