"""The set of route tables in the database: joining it, staying in it, and retiring old tables.

rules/route_tables.py explains what the tables are for.
"""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from proxy.background import Job
from proxy.core.records import NEVER_S
from proxy.errors import SetupError
from proxy.rules.route_tables import (
    ACTIVE_S,
    CHECK_AFTER_S,
    GRACE_S,
    Change,
    KnownTable,
    RouteTable,
    Routing,
    digest_of,
)
from proxy.rules.rule import Rule
from proxy.store import statements
from proxy.store.citus import Nodes
from proxy.store.clock import steady_time
from proxy.store.database import Connection, Unavailable
from proxy.store.pause import Pause
from proxy.telemetry.logs import log

SQL = statements.load("route_tables")

_REFRESH_S = 2.0  # An old proxy answers 409 for the keys of a new one until it has heard of it.
_RENEW_S = 60.0  # Arbitrary, but far below GRACE_S.
_RECENT_S = 5 * _RENEW_S  # A table that was renewed this recently may have a running proxy.
_CHECK_RESERVED_S = 3600.0  # Arbitrary. After this, another proxy may begin the same check.
_ROWS_AT_ONCE = 500  # Matching their paths holds the event loop for up to about 10 ms.
_REST_PER_SECOND_WORKED = 4  # As for a Job: a scan of the records gets a fifth of the time.
_MAX_CHANGES_SHOWN = 10  # Arbitrary.


class KeyChangeRefused(SetupError):
    exit_status = 2


class Membership(NamedTuple):
    """What a proxy has learned by joining. The main process hands it to its workers."""

    tables: list[KnownTable]
    valid_until: float  # by steady_time(); after this, others may have stopped fencing its ids


class RouteTables:
    def __init__(self, database: Nodes, pause: Pause) -> None:
        self._database, self._pause = database, pause
        self._parsed: dict[str, RouteTable] = {}
        self._tables: list[KnownTable] = []
        self._own_text = ""
        self.routing = Routing(())
        self.corrections = 0  # How often `routing` was incomplete. See `require_routed_since`.
        self._valid_until = math.inf
        self._refreshing = asyncio.Lock()  # A slow read must not undo a later one.

    async def join(self, rules: Sequence[Rule], *, forget_others: bool = False) -> Membership:
        """Adds the table of these rules to the set. It reads no completed record.

        Raises KeyChangeRefused if the rules could miss a live record.
        """
        return await self._join(rules, forget_others=forget_others, may_refuse=True)

    async def preview(self, rules: Sequence[Rule]) -> list[Change]:
        """The changes that would be under way if a proxy started with these rules."""
        tables = _after_joining(await self.read(), RouteTable.text_of(rules))
        return list(Routing(rules, tables).changes())

    def adopt(self, rules: Sequence[Rule], membership: Membership | None = None) -> None:
        """Puts rules in force that have joined, in this process or in the main one."""
        self._own_text = RouteTable.text_of(rules)
        if membership:
            if not self._tables:  # Requests that have arrived so far were routed with no table.
                self.corrections += 1
            self._tables = _merged(membership.tables, self._tables)
            self._valid_until = membership.valid_until
        self.routing = Routing(rules, self._tables)

    def check_membership(self) -> None:
        """Raises Unavailable if other proxies may have stopped fencing this one's ids."""
        if steady_time() > self._valid_until:
            raise Unavailable("this proxy has not been able to report to the database for an hour")

    def require_routed_since(self, corrections: int) -> None:
        """Call this before acting on the absence of a record, with the count at routing time.

        A table that joins later fences this proxy's ids, so a request need not know of it. That is
        not so for one that is learned of at the start, or that was put back in a pause.
        """
        if corrections != self.corrections:
            raise Unavailable("the request was routed before every key scheme was known")

    async def read(self, source: Connection | None = None) -> list[KnownTable]:
        parsed = self._parsed
        statement = SQL["read"](known=list(parsed), now=await self._now())
        rows = await (source or self._database).fetch(*statement)
        tables = []
        for digest, routes, first_joined, joined, idle_s, needs, is_due in rows:
            table = RouteTable(routes) if routes else parsed[digest]
            needs = json.loads(needs) if needs else None
            tables.append(KnownTable(digest, table, first_joined, joined, idle_s, needs, is_due))
        self._parsed = {each.digest: each.table for each in tables}
        return tables

    async def refresh(self) -> bool:
        """Reports that this worker still runs, and learns of tables that others have added.

        Returns True if it must be repeated, because a reload has overtaken it.
        """
        async with self._refreshing:
            rules = self.routing.rules
            if (membership := await self._report_in(rules, digest_of(self._own_text))) is None:
                return False
            if rules is not self.routing.rules:
                return True
            before, outline = _outline(self._tables), _outline(membership.tables)
            self._tables, self._valid_until = membership
            if outline != before:
                self.routing = Routing(rules, self._tables)
            if outline - before and self._database.clock.epoch is None:  # starting, or paused
                self.corrections += 1
            return False

    async def refresh_before_opening(self) -> None:
        """Other workers may have put back tables since this one joined, or last read them."""
        try:
            async with asyncio.timeout(self._database.timeout_s):  # A join waits much longer.
                while self._tables and await self.refresh():
                    pass
        except TimeoutError:
            raise Unavailable("no answer in time") from None

    async def put_back(self) -> None:
        """Restores the tables that the database may have lost, which lost claims may need."""
        now = await self._now()
        for each in self._tables:
            order = {"first_joined": each.first_joined, "joined": each.joined}
            row = {"digest": each.digest, "routes": each.table.text, "seen_at": now - each.idle_s}
            await self._database.fetch(*SQL["put_back"](**row, **order))

    async def retire_unneeded(self) -> None:
        """Finds out which lapsed tables the live records still need, and deletes the rest."""
        routing, own_digest = self.routing, digest_of(self._own_text)
        due = {
            each.digest: each
            for each in self._tables
            if each.is_check_due and each.idle_s > CHECK_AFTER_S and each.digest != own_digest
        }
        if not due:
            return
        # In a pause, the records that need a table may be missing until they are put back.
        now, pauses_seen = await self._now(), self._pause.pauses_seen
        await self._require_no_pause_since(pauses_seen)
        take = SQL["take_check"](digests=list(due), now=now, reserve_s=_CHECK_RESERVED_S)
        taken = [due[digest] for (digest,) in await self._database.fetch(*take)]
        needs = await self._needs_of(taken, routing) if taken else {}
        await self._require_no_pause_since(pauses_seen)
        for known in taken:
            row = {"digest": known.digest, "joined": known.joined, "idle_since": now - ACTIVE_S}
            if its_needs := needs.get(known.digest):
                # A doubt has no end yet and can be settled at any time, so look at least daily.
                wait_s = min(max(min(its_needs.values()) - time.time(), GRACE_S), ACTIVE_S)
                await self._database.fetch(
                    *SQL["note_needs"](**row, needs=json.dumps(its_needs), check_at=now + wait_s)
                )
            else:
                await self._database.fetch(*SQL["retire"](**row))
                log.info("no live record needs an earlier set of routes any more")

    def jobs(self) -> list[Job]:
        return [
            Job(self.refresh, _REFRESH_S, rest=0),
            Job(self.retire_unneeded, _REFRESH_S, rest=0),
        ]

    async def _report_in(self, rules: Sequence[Rule], own_digest: str) -> Membership | None:
        """None if the server may have lost tables, which this worker has yet to put back."""
        began, checked = steady_time(), self._pause.checked.get(0)
        tables = await self.read()
        is_changed = _outline(tables) != _outline(self._tables)
        if is_changed and checked not in (None, await self._pause.epoch_of(0)):
            return None
        own = next((each for each in tables if each.digest == own_digest), None)
        if own is None or own.idle_s >= ACTIVE_S:
            # It was frozen or cut off for a day, or another proxy started with --accept-key-change.
            joined, valid_until = await self._join(rules, forget_others=False, may_refuse=False)
            return Membership(_merged(joined, tables), valid_until)
        idle_s = own.idle_s
        if idle_s > _RENEW_S:
            renew = SQL["renew"](digests=[own.digest], now=await self._now())
            idle_s = 0 if await self._database.fetch(*renew) else GRACE_S
        return Membership(tables, began + GRACE_S - idle_s)

    async def _require_no_pause_since(self, pauses_seen: int) -> None:
        await self._pause.look()
        self._pause.require_none_since(pauses_seen)

    async def _join(
        self, rules: Sequence[Rule], *, forget_others: bool, may_refuse: bool
    ) -> Membership:
        began, text = steady_time(), RouteTable.text_of(rules)
        async with self._database.exclusive() as connection:
            now = await self._now()
            tables = await asyncio.to_thread(_after_joining, await self.read(connection), text)
            own, *others = tables
            if forget_others:
                await _warn_of_stranded_doubts(connection, Routing(rules), others)
                await connection.execute(*SQL["forget_others"](digest=own.digest))
                others = []
            changes = await asyncio.to_thread(list, Routing(rules, [own, *others]).changes())
            if may_refuse and (refusal := describe_refusal(changes)):
                raise KeyChangeRefused(refusal)
            # A rollback to a file that differs a little relies on the fences of the original's
            # table. It takes over that table's place in the order, which will be deleted in time.
            for earlier in filter(None, (each.relies_on for each in changes)):
                own = own._replace(
                    first_joined=min(own.first_joined, earlier.first_joined),
                    joined=min(own.joined, earlier.joined),
                )
            tables = [own, *others]
            order = {"first_joined": own.first_joined, "joined": own.joined}
            await connection.execute(*SQL["join"](digest=own.digest, routes=text, now=now, **order))
            renewed = [each.digest for each in tables if each.idle_s == 0]
            await connection.execute(*SQL["renew"](digests=renewed, now=now))
        return Membership(tables, began + GRACE_S)

    async def _needs_of(
        self, tables: list[KnownTable], routing: Routing
    ) -> dict[str, dict[str, float]]:
        """By a table's digest and a scheme's mark, when the last record that needs it expires."""
        needs: dict[str, dict[str, float]] = defaultdict(dict)
        after = b""
        while True:
            began = time.monotonic()
            statement = SQL["next_records"](after=after, limit=_ROWS_AT_ONCE)
            groups = await self._database.fetch(*statement)
            for method, path, mark, is_live, _, expires_at, _ in groups:
                for known in tables if is_live else ():
                    for needed in routing.marks_needed(known, method, path, mark):
                        its_needs = needs[known.digest]
                        its_needs[needed] = max(its_needs.get(needed, 0), expires_at)
            if sum(group["records"] for group in groups) < _ROWS_AT_ONCE:
                return needs
            after = bytes.fromhex(max(group["last_id"] for group in groups))
            await asyncio.sleep((time.monotonic() - began) * _REST_PER_SECOND_WORKED)

    async def _now(self) -> float:
        return await self._database.clock.time_without_steps()


def _after_joining(tables: list[KnownTable], text: str) -> list[KnownTable]:
    """The set as it is once a proxy has joined with this table, which comes first.

    The renewed ones have an `idle_s` of 0. Time in which no proxy ran does not count against a
    table, since nothing was claimed without a fence then.
    """
    digest, number = digest_of(text), 1 + max((each.joined for each in tables), default=0)
    downtime_s = min((each.idle_s for each in tables), default=0)
    own = next((each for each in tables if each.digest == digest), None)
    is_change = own is None or own.idle_s > downtime_s

    def is_renewed(other: KnownTable) -> bool:
        if other.joined == 0 and downtime_s > _RECENT_S:
            # Release 2 does not report in, so it may have been serving alone all this while.
            return other.idle_s - downtime_s < ACTIVE_S
        # The day for a rollback counts from the change, however long ago the last proxy stopped.
        return is_change and other.idle_s - downtime_s < _RECENT_S

    others = [
        each._replace(idle_s=0) if is_renewed(each) else each for each in tables if each is not own
    ]
    if own is None:
        return [KnownTable(digest, RouteTable(text), number, number, 0), *others]
    joined = own.joined if own.idle_s - downtime_s < ACTIVE_S else number
    return [KnownTable(digest, own.table, own.first_joined, joined, 0), *others]


def _merged(joined: list[KnownTable], earlier: list[KnownTable]) -> list[KnownTable]:
    """The tables that a join found, and what its server may just have lost of the earlier ones."""
    by_digest = {each.digest: each for each in joined}
    for each in earlier:
        found = by_digest.get(each.digest)
        if found is None or found.idle_s > each.idle_s + GRACE_S:
            by_digest[each.digest] = each
    return list(by_digest.values())


def _outline(tables: list[KnownTable]) -> set[object]:
    """All that routing depends on. While it stays the same, so do the cached routes."""
    return {
        (each.digest, each.joined, each.is_active, each.needs and frozenset(each.needs))
        for each in tables
    }


def describe_refusal(changes: Iterable[Change]) -> str | None:
    lines = dict.fromkeys(
        f"  {change.rule.place}: keep `{field}` on this route {describe_until(change)}. {change}\n"
        for change in changes
        if (field := change.missing_field)
    )
    if not lines:
        return None
    return (
        "These rules cannot look up keys that may still be live, so a retry could be charged "
        "again:\n"
        + "".join(list(lines)[:_MAX_CHANGES_SHOWN])
        + "`doctor` shows when the earlier scheme is no longer looked up. If no caller is still "
        "retrying, you can instead start once with --accept-key-change, which forgets those keys."
    )


def describe_until(change: Change) -> str:
    until = change.needed_until(now := time.time())
    if math.isinf(until):
        return "until its open records are settled and have expired"
    if until - now > NEVER_S / 2:
        return "for as long as it has records with `ttl: never`"
    return f"until at least {datetime.fromtimestamp(until, UTC):%Y-%m-%d %H:%M} UTC"


async def _warn_of_stranded_doubts(
    connection: Connection, routing: Routing, tables: list[KnownTable]
) -> None:
    stranded = sum(
        records
        for method, path, mark, records in await connection.fetch(*SQL["open_doubts"]())
        if any(routing.marks_needed(known, method, path, mark) for known in tables)
    )
    if stranded:
        log.warning(
            f"the accepted key change strands {stranded} open doubt{'s' * (stranded > 1)}",
            doubts=stranded,
            cure="a retry no longer meets its doubt, and is forwarded; see `records list`",
        )
