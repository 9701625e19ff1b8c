"""Every interleaving of one key's attempts with a database that loses its latest commits.

Each attempt has a worker of its own. A copy of the database catches up at any moment, and takes the
database's place at any later one, also in the middle of a repair. The backend may lose the same
commits, so a probe can miss a charge whose success a worker saw.

The model assumes that every worker which has forwarded the key still remembers it, and reaches the
new database before the pause ends. The last test shows that the promise fails without that. Late
requests and stale writes are left to model.py. With `-s`, each test prints its double charge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from proxy.core.transitions import DOUBTFUL, Event, State, after
from tests.proof.model import explore

ATTEMPTS, LOSSES = 3, 2


class Database(NamedTuple):
    state: State = State.ABSENT
    holder: int | None = None
    needs_force: bool = False
    released: frozenset = frozenset()  # the audit trail


class Attempt(NamedTuple):
    # "won" until the claim is acknowledged, then "running", and "succeeded", "unknown" or "gone".
    phase: str = "won"
    is_charged: bool = False
    is_checked: bool = True  # Its worker has checked its claims since the last loss.
    has_met_pause: bool = False  # while the acknowledgement was on its way


class World(NamedTuple):
    database: Database = Database()
    copy: Database = Database()
    attempts: tuple[Attempt, ...] = ()
    is_paused: bool = False
    losses: int = 0

    def changed(self, number, **fields):
        attempts = list(self.attempts)
        attempts[number] = attempts[number]._replace(**fields)
        return self._replace(attempts=tuple(attempts))

    def stored(self, **fields):
        return self._replace(database=self.database._replace(**fields))


@dataclass(frozen=True)
class Model:
    pauses_claims: bool = True
    pauses_probes: bool = True
    puts_back: bool = True
    replaces_older_attempts: bool = True
    restores_lost_results: bool = True
    success_needs_force: bool = True
    drops_claims_from_before_a_pause: bool = True
    checks_after_every_loss: bool = True
    workers_check_within_the_pause: bool = True  # the assumption

    start = World()

    def steps(self, world):
        database, number = world.database, len(world.attempts)
        may_claim = number < ATTEMPTS and not (world.is_paused and self.pauses_claims)
        if may_claim and (state := after(database.state, Event.CLAIM)):
            won = world.stored(state=state, holder=number)
            yield number, "its claim wins", won._replace(attempts=(*won.attempts, Attempt()))
        latest = max(number - 1, 0)
        yield latest, "the copy catches up", world._replace(copy=database)
        if world.losses < LOSSES:
            is_checked = world.losses > 0 and not self.checks_after_every_loss
            attempts = tuple(
                each._replace(is_checked=each.is_checked and is_checked) for each in world.attempts
            )
            lost = World(world.copy, world.copy, attempts, True, world.losses + 1)
            yield latest, "the copy takes the database's place", lost
        if all(a.is_checked for a in world.attempts) or not self.workers_check_within_the_pause:
            yield latest, "the pause ends", world._replace(is_paused=False)
        for number, attempt in enumerate(world.attempts):
            for actor in (self._owner, self._repair, self._probe):
                for what, following in actor(world, number, attempt):
                    yield number, what, following

    def _owner(self, world, number, attempt):
        if attempt.phase == "won":
            if attempt.has_met_pause and self.drops_claims_from_before_a_pause:
                yield "its worker gives it up", world.changed(number, phase="gone")
                return
            for is_charged in (True, False):
                sent = world.changed(number, phase="running", is_charged=is_charged)
                yield "it is charged" if is_charged else "it is sent in vain", sent
        # A result that changes nothing is written again once the worker has checked its claims.
        if attempt.phase == "running":
            endings = {"unknown": Event.LOSE_TRACK}
            endings |= {"succeeded": Event.SUCCEED} if attempt.is_charged else {}
            for phase, event in endings.items():
                database, ended = world.database, world.changed(number, phase=phase)
                if state := after(database.state, event, same_attempt=number == database.holder):
                    yield f"{event.name} is recorded", ended.stored(state=state)
                elif attempt.is_checked:
                    yield f"{event.name} changes nothing", ended

    def _repair(self, world, number, attempt):
        if attempt.is_checked:
            return
        database = world.database
        checked = world.changed(number, is_checked=True, has_met_pause=attempt.phase == "won")
        if database.holder is None:
            is_lost = True
        elif database.holder == number:
            is_open = database.state in (State.IN_FLIGHT, State.LAPSED)
            is_lost = is_open and attempt.phase != "running" and self.restores_lost_results
        else:
            is_lost = database.holder < number and self.replaces_older_attempts
        is_remembered = attempt.phase not in ("won", "gone") and self.puts_back
        if is_lost and is_remembered and number not in database.released:
            state = State.IN_FLIGHT if attempt.phase == "running" else State.IN_DOUBT
            needs_force = attempt.phase == "succeeded" and self.success_needs_force
            put_back = checked.stored(state=state, holder=number, needs_force=needs_force)
            yield "its worker puts it back", put_back
        else:
            yield "its worker puts nothing back", checked

    def _probe(self, world, number, attempt):
        database = world.database
        if number != database.holder:
            return
        if lapsed := after(database.state, Event.LAPSE):
            yield "its lease lapses", world.stored(state=lapsed)
        if database.state not in DOUBTFUL or (world.is_paused and self.pauses_probes):
            return
        has_backend_forgotten = attempt.phase == "succeeded" and world.losses
        finds_nothing = not attempt.is_charged or has_backend_forgotten
        if finds_nothing and attempt.phase not in ("won", "running") and not database.needs_force:
            released = Database(released=database.released | {number})
            yield "a probe finds no charge", world._replace(database=released)


def charges_twice(world):
    return sum(attempt.is_charged for attempt in world.attempts) > 1


def test_no_loss_of_commits_charges_twice():
    worlds, story = explore(Model(), charges_twice)
    assert story is None, "\n".join(story)
    print(f"\n{len(worlds):,} states")
    open_again = [world for world in worlds if world.losses == LOSSES and not world.is_paused]
    assert any(world.database.needs_force for world in open_again)
    assert any(w.database.state is State.COMPLETED and w.database.holder == 2 for w in open_again)


@pytest.mark.parametrize("safeguard", Model.__dataclass_fields__)
def test_a_key_is_charged_twice_without(safeguard):
    _, story = explore(Model(**{safeguard: False}), charges_twice)
    assert story, "no double charge was found"
    print("", *story, sep="\n")
    assert any("takes the database's place" in line for line in story)
