"""Every interleaving of requests with one key, under different credentials.

Ids, owners and decisions are the product's own. A proxy may crash between any two steps.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from proxy.core.decision import Step, Whose, decide
from proxy.core.records import Record
from proxy.core.transitions import DOUBTFUL, Event, State, after
from proxy.rules.accounts import needs_request_digest, request_digest
from proxy.rules.identity import FoundKey
from tests.proof.model import explore
from tests.rules.support import UUID, identity, key_scheme, rule

POLICY = rule().policy


class Row(NamedTuple):
    state: State
    holder: int
    owner: bytes | None
    digest: object  # of the request and its account


class Request(NamedTuple):
    sender: int  # its place among the model's senders
    phase: str  # "claim", "look", "send", "record" and "gone"
    has_charged: bool = False
    was_shown: int | None = None  # the request whose answer it got


class World(NamedTuple):
    rows: frozenset = frozenset()  # of (id, Row)
    requests: tuple[Request, ...] = ()

    def changed(self, number, **fields):
        requests = list(self.requests)
        requests[number] = requests[number]._replace(**fields)
        return self._replace(requests=tuple(requests))

    def written(self, record_id, row, event):
        state = after(row.state, event)
        rows = dict(self.rows) | {record_id: row._replace(state=state)}
        live = (each for each in rows.items() if each[1].state is not State.ABSENT)
        return self._replace(rows=frozenset(live))


@dataclass(frozen=True)
class Model:
    senders: tuple  # an identity for each pair of a credential and a proxy's rule
    requests: int = 3
    # The look for the same request at another id must follow the claim's commit.
    phases: tuple = ("claim", "look", "send")

    start = World()

    def steps(self, world):
        if len(world.requests) < self.requests:
            for sender in range(len(self.senders)):
                begun = world._replace(requests=(*world.requests, Request(sender, self.phases[0])))
                yield len(world.requests), f"it comes from sender {sender}", begun
        for number, request in enumerate(world.requests):
            if request.phase != "gone":
                yield number, request.phase, self._go_on(world, number, request)
                yield number, "its proxy crashes", world.changed(number, phase="gone")
        for record_id, row in world.rows:
            holder = world.requests[row.holder]
            if row.state is State.IN_FLIGHT:
                yield row.holder, "its lease lapses", world.written(record_id, row, Event.LAPSE)
            elif row.state in DOUBTFUL and holder.phase == "gone":
                event = Event.SETTLE_PAID if holder.has_charged else Event.SETTLE_UNPAID
                yield row.holder, event.name, world.written(record_id, row, event)

    def _go_on(self, world, number, request):
        who, rows = self.senders[request.sender], dict(world.rows)
        own, found = rows.get(who.id), FoundKey(who.scheme, who.mark, who.key, who.sources)
        digest = request_digest(found, b"the request") if needs_request_digest(found) else None
        rival = next((r for at, r in rows.items() if at != who.id and r.digest == digest), None)
        next_phase = dict(pairwise(self.phases)).get(request.phase)

        def answered_by(row, world):
            record = Record(who.id, row.state, "", 1, row.owner, b"", POLICY, 0, 201, 1)
            step = decide(record, Whose.OTHER if who.mismatch(record) else Whose.OWN, True)
            assert step not in (Step.FORWARD, Step.TAKE_OVER)
            shown = row.holder if step is Step.REPLAY else None
            return world.changed(number, phase="gone", was_shown=shown)

        match request.phase:
            case "claim" if own:
                return answered_by(own, world)
            case "claim":
                won = world.written(
                    who.id, Row(State.ABSENT, number, who.owner, digest), Event.CLAIM
                )
                return won.changed(number, phase=next_phase)
            case "look" if digest and rival:
                if own and own.holder == number:
                    world = world.written(who.id, own, Event.NO_EFFECT)
                return world.changed(number, phase="gone")
            case "look":
                return world.changed(number, phase=next_phase)
            case "send":
                return world.changed(number, phase="record", has_charged=True)
        return world.written(who.id, own, Event.SUCCEED).changed(number, phase="gone")


def charges(world):
    return sum(request.has_charged for request in world.requests)


def holds(model):
    worlds, story = explore(model, lambda world: charges(world) > 1)
    print("", f"{len(worlds):,} states", *(story or ()), sep="\n")
    assert story or any(each.was_shown is not None for w in worlds for each in w.requests)
    return story is None and worlds


def senders(key, rules, credentials="a"):
    return tuple(
        identity(each, key, authorization=name, x_shop=f"shop {name}")
        for name in credentials
        for each in rules
    )


UNIQUE = key_scheme(unique_keys="uuids")


def test_two_credentials_racing_on_a_unique_key_pay_once_and_see_only_their_own():
    worlds = holds(Model(senders(UUID, [rule(scheme=UNIQUE)], "ab")))
    assert worlds
    for requests in (world.requests for world in worlds):
        shown = (each for each in requests if each.was_shown is not None)
        assert all(requests[each.was_shown].sender == each.sender for each in shown)


def test_two_credentials_racing_on_a_key_that_is_no_uuid_pay_once():
    racers = senders("order-1", [rule(scheme=UNIQUE)], "ab")
    assert racers[0].id != racers[1].id
    assert holds(Model(racers))


def test_a_look_before_the_claim_would_let_both_pay():
    racers = senders("order-1", [rule(scheme=UNIQUE)], "ab")
    assert not holds(Model(racers, requests=2, phases=("look", "claim", "send")))


def test_with_no_look_a_new_credential_would_pay_again():
    assert not holds(Model(senders(UUID, [rule()], "ab"), requests=2, phases=("claim", "send")))
