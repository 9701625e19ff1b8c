"""Two models of a change of key scheme, for one key.

`Claims` interleaves the commits of requests and fence checks, at proxies whose knowledge of the
other schemes is fixed. `Tables` explores how proxies come by that knowledge, and runs each request
through `Claims` in one piece. Both bound what happens at once, not how many things happen in all.
Each takes the name of one `flaw`, which removes a safeguard.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from proxy.core.transitions import Event, State, after

CHARGED_TWICE = "a paid key is forwarded again"
LEAKED = "a caller is shown another's response"
BLOCKED = "a free key cannot be claimed"
WITHHELD = "a retry is not given its stored response"
UNFENCED = "neither of two running proxies fences the other"


def explore(model, faults):
    """Every reachable world, and the shortest story that ends in one of the faults, if any."""
    came_from, queue = {model.start: None}, deque([model.start])
    while queue:
        world = queue.popleft()
        if found := faults.intersection(model.faults(world)):
            story = sorted(found)
            while came_from[world]:
                world, step = came_from[world]
                story.insert(0, step)
            return came_from, story
        for step, following in model.steps(world):
            if following not in came_from:
                came_from[following] = world, step
                queue.append(following)
    return came_from, None


class Scheme(NamedTuple):
    name: str
    tells_callers_apart: bool = True
    key: str = "header"  # where it reads the key, and so which text it takes for the key
    needs: str = ""  # what a file must have to evaluate it

    def id(self, caller):
        return f"{self.name}/{caller if self.tells_callers_apart else '*'}"


class Sender(NamedTuple):
    """A caller at a proxy, with the other schemes that the proxy knows and can evaluate."""

    caller: str
    own: Scheme
    active: tuple = ()
    lapsed: tuple = ()


class Record(NamedTuple):
    state: State
    caller: str
    attempt: int | None  # the slot of the request that holds it, while that request runs
    charged: bool = False


class Fence(NamedTuple):
    behind: frozenset | None  # the ids of the records that keep it; None if too many to list


class Request(NamedTuple):
    sender: Sender
    phase: str
    ids: frozenset = frozenset()  # what is still to be read or fenced, in any order


class Check(NamedTuple):
    fence: str
    unread: frozenset
    same_version: bool = True


class World(NamedTuple):
    requests: tuple  # a slot for each request that may run at once
    rows: frozenset = frozenset()  # of (id, Record or Fence)
    by_age: tuple = ()  # the ids of the records, the oldest first
    checks: frozenset = frozenset()
    late: tuple | None = None  # a write that may yet land, though its sender saw it fail
    paid: frozenset = frozenset()  # the callers who were charged, until that record expires
    fault: str | None = None

    def row(self, row_id):
        return dict(self.rows).get(row_id)

    def put(self, row_id, row):
        others = frozenset(each for each in self.rows if each[0] != row_id)
        rows = others | {(row_id, row)} if row else others
        records = {each for each, its in rows if isinstance(its, Record)}
        by_age = tuple(each for each in dict.fromkeys((*self.by_age, row_id)) if each in records)
        return self._replace(rows=rows, by_age=by_age)

    def apply(self, row_id, event, **fields):
        record = self.row(row_id)
        state = after(record.state, event)
        assert state, (record, event)
        is_live = state not in (State.ABSENT, State.EXPIRED)
        return self.put(row_id, record._replace(state=state, **fields) if is_live else None)

    def at(self, slot, request):
        return self._replace(requests=(*self.requests[:slot], request, *self.requests[slot + 1 :]))

    def versioned(self, fence, same):
        checks = (c._replace(same_version=same) if c.fence == fence else c for c in self.checks)
        return self._replace(checks=frozenset(checks))


@dataclass(frozen=True)
class Claims:
    """A request that starts again is one that ends and another that begins.

    A request that finds a fence at its own id ends too. Its check is the background job's, which
    may run at any time. So release 2 is a sender that knows no other scheme, and never checks.

    Of several records, the product answers from the oldest. Its reads are not atomic on Citus, so
    here a running request may be answered from any, and age counts only when nothing else runs.
    """

    senders: tuple
    at_once: int = 2
    checks: int = 1
    max_listed: int = 50  # by one fence
    loses_acknowledgements: bool = False
    flaw: str | None = None

    @property
    def start(self):
        return World((None,) * self.at_once)

    def steps(self, world):
        if None in world.requests:
            slot = world.requests.index(None)
            for sender in self.senders:
                step = f"request {slot}: {sender.caller} comes to a proxy of {sender.own.name}"
                yield step, world.at(slot, self._begin(sender))
        for slot, request in enumerate(world.requests):
            if request:
                for step, following in self._request(world, slot, request):
                    yield f"request {slot}: {step}", following
                for step, following in self._failures(world, slot, request):
                    yield f"request {slot}: {step}", following
        for check in world.checks:
            yield from self._check(world, check)
        for row_id, row in world.rows:
            yield from self._background(world, row_id, row)
        if world.late:
            landed = self._write(world._replace(late=None), None, *world.late)
            yield f"the write to {world.late[1]} lands late", landed or world._replace(late=None)

    def faults(self, world):
        if world.fault:
            yield world.fault
        if not (any(world.requests) or world.checks or world.late):
            records = [row for _, row in world.rows if isinstance(row, Record)]
            for sender in self.senders:
                is_free = all(self._apart(sender.caller, each.caller) for each in records)
                if is_free and sender.caller not in self.alone(world, sender).paid:
                    yield BLOCKED
                ids = self._begin(sender).ids
                states = [world.row(each).state for each in world.by_age if each in ids]
                if State.COMPLETED in states and states[0] is not State.COMPLETED:
                    yield WITHHELD

    def alone(self, world, sender):
        """The world after one request that nothing disturbs, with its check of its own fence."""
        own = sender.own.id(sender.caller)
        if isinstance(fence := world.row(own), Fence) and fence.behind is not None:
            world = world._replace(checks=frozenset({Check(own, fence.behind)}))
        while world.checks:
            _, world = next(self._check(world, *world.checks))
        world = world.at(0, self._begin(sender))
        while world.requests[0]:
            _, world = next(self._request(world, 0, world.requests[0]))
        return world

    def _apart(self, one, other):
        schemes = {each for s in self.senders for each in (s.own, *s.active, *s.lapsed)}
        return all(each.id(one) != each.id(other) for each in schemes)

    def _begin(self, sender):
        lapsed = () if self.flaw == "a lapsed table is not looked up" else sender.lapsed
        readers = self.senders if self.flaw == "a lookup is by the key alone" else (sender,)
        ids = (each.id(r.caller) for each in (sender.own, *sender.active, *lapsed) for r in readers)
        return Request(sender, "read", frozenset(ids))

    def _next(self, request, done=None):
        """What the request does after a step that went well."""
        sender, phase, ids = request
        if ids := ids - {done}:
            return Request(sender, phase, ids)
        own = {sender.own.id(sender.caller)}
        others = {each.id(sender.caller) for each in sender.active} - own
        plan = [("read", own), ("claim", own), ("fence", others), ("forward", own)]
        if self.flaw == "fences are written before the claim":
            plan[1:3] = plan[2], plan[1]
        rest = plan[[name for name, _ in plan].index(phase) + 1 :]
        return next(Request(sender, name, frozenset(ids)) for name, ids in rest if ids)

    def _request(self, world, slot, request):
        sender, phase, ids = request
        own = sender.own.id(sender.caller)
        for row_id in sorted(ids) if phase in ("read", "claim", "fence") else ():
            row, going_on = world.row(row_id), self._next(request, row_id)
            if phase == "read" and not isinstance(row, Record):
                yield f"reads no record at {row_id}", world.at(slot, going_on)
            elif phase != "read" and (written := self._write(world, slot, phase, row_id, sender)):
                yield f"writes a {phase} at {row_id}", written.at(slot, going_on)
            elif phase == "fence":
                ignores = self.flaw == "a record in the way of a fence is ignored"
                following = going_on if ignores else Request(sender, "free")
                yield f"finds a record at {row_id}", world.at(slot, following)
            else:
                leaks = isinstance(row, Record) and self._apart(sender.caller, row.caller)
                answered = world._replace(fault=LEAKED) if leaks else world
                yield f"is answered from {row_id}", answered.at(slot, None)
        holds = getattr(world.row(own), "attempt", None) == slot
        if phase == "forward" and sender.caller in world.paid:
            yield "is forwarded", world._replace(fault=CHARGED_TWICE).at(slot, None)
        elif phase == "forward":
            paid = world._replace(paid=world.paid | {sender.caller})
            paid = paid.apply(own, Event.RENEW, charged=True) if holds else paid
            yield "is forwarded and charged", paid.at(slot, Request(sender, "complete"))
            yield "is forwarded and refused", world.at(slot, Request(sender, "free"))
        elif phase == "complete":
            completed = world.apply(own, Event.SUCCEED, attempt=None) if holds else world
            yield "completes", completed.at(slot, None)
        elif phase == "free":
            if holds or self.flaw == "giving back ignores the attempt":
                world = world.put(own, None)
            if self.flaw == "freeing a record deletes its fences":
                for row_id in (each.id(sender.caller) for each in sender.active):
                    if isinstance(world.row(row_id), Fence):
                        world = world.put(row_id, None)
            yield "gives its claim back", world.at(slot, None)

    def _failures(self, world, slot, request):
        sender, phase, ids = request
        own = sender.own.id(sender.caller)
        holds = getattr(world.row(own), "attempt", None) == slot
        lapsed = world.apply(own, Event.LAPSE, attempt=None) if holds else world
        yield "its proxy crashes, or it ends in doubt", lapsed.at(slot, None)
        for row_id in ids if self.loses_acknowledgements and phase in ("claim", "fence") else ():
            goes_on = self.flaw == "a failed fence is ignored" and phase == "fence"
            failed = world.at(
                slot, self._next(request, row_id) if goes_on else Request(sender, "free")
            )
            yield f"its {phase} at {row_id} fails", failed
            if landed := self._write(failed, slot, phase, row_id, sender):
                yield f"its {phase} at {row_id} lands unacknowledged", landed
            if not world.late:
                late = phase, row_id, sender
                yield f"its {phase} at {row_id} is delayed", failed._replace(late=late)

    def _write(self, world, slot, kind, row_id, sender):
        """The world after a claim or a fence, or None if a row is in its way."""
        row = world.row(row_id)
        if isinstance(row, Record):
            return None
        if kind == "claim":
            if row and self.flaw != "a claim replaces a fence":
                return None
            world = world.put(row_id, Record(after(State.ABSENT, Event.CLAIM), sender.caller, slot))
            return world.apply(row_id, Event.LAPSE) if slot is None else world
        behind = self._behind(row_id, sender)
        if row and self.flaw != "a fence remembers only its last writer":
            is_listed = row.behind is not None and len(behind | row.behind) <= self.max_listed
            behind = behind | row.behind if is_listed else None
        world = world.put(row_id, Fence(behind))
        if row and self.flaw == "a second writer keeps the version":
            return world
        return world.versioned(row_id, not row and self.flaw == "versions count from one")

    def _behind(self, row_id, sender):
        """A fence names its writers' records. The flaws have a check search for them instead."""
        if self.flaw not in ("a fence names a scheme", "a fence names a scheme and a key"):
            return frozenset({sender.own.id(sender.caller)})
        fenced = next(each for each in sender.active if each.id(sender.caller) == row_id)
        if self.flaw == "a fence names a scheme" and fenced.key != sender.own.key:
            return frozenset()  # The search is for the fence's key, which the record does not have.
        return frozenset(sender.own.id(each.caller) for each in self.senders)

    def _check(self, world, check):
        ended = world._replace(checks=world.checks - {check})
        for row_id in check.unread:
            row = world.row(row_id)
            is_live = isinstance(row, Record)
            if is_live and self.flaw == "a doubt keeps no fence":
                is_live = row.state is not State.LAPSED
            if is_live:
                yield f"a check finds a record at {row_id}", ended
            else:
                rest = ended.checks | {check._replace(unread=check.unread - {row_id})}
                yield f"a check finds no record at {row_id}", ended._replace(checks=rest)
        if not check.unread:
            may = check.same_version or self.flaw == "a fence is deleted whatever its version"
            if may and isinstance(world.row(check.fence), Fence):
                deleted = ended.put(check.fence, None).versioned(check.fence, False)
                yield f"a check deletes the fence at {check.fence}", deleted
            else:
                yield f"a check leaves {check.fence} alone", ended

    def _background(self, world, row_id, row):
        if isinstance(row, Fence):
            if len(world.checks) < self.checks and row.behind is not None:
                checks = world.checks | {Check(row_id, row.behind)}
                yield f"a check reads the fence at {row_id}", world._replace(checks=checks)
            if self.flaw == "fences expire":
                yield f"the fence at {row_id} expires", world.put(row_id, None)
        elif row.state is State.LAPSED:
            event = Event.SETTLE_PAID if row.charged else Event.SETTLE_UNPAID
            yield f"{row_id}: {event.name}", world.apply(row_id, event)
        elif row.state is State.COMPLETED:
            expired = world.apply(row_id, Event.EXPIRE)
            yield f"{row_id} expires", expired._replace(paid=world.paid - {row.caller})


class File(NamedTuple):
    table: str
    scheme: Scheme
    has: str = ""  # what it has besides what its own scheme needs

    def evaluates(self, scheme):
        return scheme.needs in ("", self.has, self.scheme.needs)


class Table(NamedTuple):
    name: str
    scheme: Scheme
    first_joined: int
    joined: int
    active: bool = True


class Cluster(NamedTuple):
    tables: frozenset = frozenset()
    proxies: frozenset = frozenset()  # of (table, Sender), as of the proxy's last reading
    records: World = World((None,))
    paid_under: str | None = None
    scanned: str | None = None  # a lapsed table under which a scan found no live record

    def with_table(self, table):
        """Only the order of the sequence numbers matters, so they are kept as ranks."""
        tables = {each for each in self.tables if each.name != table.name} | {table}
        order = sorted({n for each in tables for n in (each.first_joined, each.joined)})
        ranked = (
            t._replace(first_joined=order.index(t.first_joined), joined=order.index(t.joined))
            for t in tables
        )
        return self._replace(tables=frozenset(ranked))


@dataclass(frozen=True)
class Tables:
    """Proxies start and stop in any order. To re-read the tables is to stop and start at once.

    A proxy's reading may be stale for any length of time. A table lapses only when none of its
    proxies runs, which the product must ensure by time: a proxy with an old heartbeat claims
    nothing.
    """

    files: tuple
    release_2: Scheme | None = None
    at_once: int = 2
    flaw: str | None = None

    @property
    def start(self):
        if not self.release_2:
            return Cluster()
        running = Cluster(proxies=frozenset({("release 2", Sender("A", self.release_2))}))
        return running.with_table(Table("release 2", self.release_2, 0, 0))

    def faults(self, cluster):
        if cluster.records.fault:
            yield cluster.records.fault
        for _, one in cluster.proxies:
            for _, other in cluster.proxies:
                if one.own not in (other.own, *other.active) and other.own not in one.active:
                    yield UNFENCED

    def steps(self, cluster):
        for file in self.files if len(cluster.proxies) < self.at_once else ():
            if joined := self.join(cluster, file):
                yield f"a proxy of {file.table} starts with {file.has or 'no more'}", joined
        for proxy in cluster.proxies:
            name, sender = proxy
            yield f"a proxy of {name} stops", cluster._replace(proxies=cluster.proxies - {proxy})
            records = Claims((sender,), flaw=self.flaw).alone(cluster.records, sender)
            if records != cluster.records:
                paid = cluster._replace(records=records, paid_under=name)
                yield f"a proxy of {name} forwards the key", paid
        if cluster.paid_under:
            expired = cluster._replace(records=Cluster().records, paid_under=None)
            yield "the record expires, and its fences are deleted", expired
        for table in cluster.tables:
            yield from self._age(cluster, table)

    def _age(self, cluster, table):
        name = table.name
        if table.active:
            is_running = any(name == each for each, _ in cluster.proxies)
            if not is_running or self.flaw == "a proxy outlives its table":
                yield f"{name} lapses", cluster.with_table(table._replace(active=False))
        elif cluster.paid_under != name or self.flaw == "a table retires with no scan":
            yield f"a scan finds nothing under {name}", cluster._replace(scanned=name)
        if cluster.scanned == name:
            yield f"{name} retires", cluster._replace(tables=cluster.tables - {table}, scanned=None)

    def join(self, cluster, file):
        """The cluster after a proxy has joined, or None if the proxy is refused."""
        number = 1 + max((each.joined for each in cluster.tables), default=0)
        new = Table(file.table, file.scheme, number, number)
        own = next((each for each in cluster.tables if each.name == file.table), new)
        if not own.active and self.flaw != "a lapsed table keeps its number":
            own = own._replace(joined=number)
        own = own._replace(active=True)
        others = [each for each in cluster.tables if each.scheme != file.scheme]
        unreadable = [each for each in others if not file.evaluates(each.scheme)]
        if unreadable and self.flaw != "no file is refused":
            alike = (t for t in cluster.tables if t.scheme == file.scheme and t.active)
            oldest = min((own, *alike), key=lambda each: (each.joined, each.first_joined))
            if any(oldest.joined >= each.first_joined for each in unreadable):
                return None
            if self.flaw != "a table that relies on an older one keeps its own numbers":
                # This proxy will not fence the tables that it cannot evaluate, so its table must
                # never count as one that joined after them.
                first_joined = min(own.first_joined, oldest.first_joined)
                own = own._replace(first_joined=first_joined, joined=oldest.joined)
        if cluster.scanned == own.name and self.flaw != "a table retires though it joined again":
            cluster = cluster._replace(scanned=None)
        known = [each for each in others if file.evaluates(each.scheme)]
        active = {each.scheme for each in known if each.active}
        lapsed = {each.scheme for each in known} - active
        sender = Sender("A", file.scheme, tuple(sorted(active)), tuple(sorted(lapsed)))
        return cluster.with_table(own)._replace(proxies=cluster.proxies | {(own.name, sender)})
