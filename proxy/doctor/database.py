"""Checks the proxy's database: durability, privileges, schema, key schemes and encryption keys.

Durability matters most, because a claim that is lost in a crash or a failover lets its retry be
charged again. Later checks need what earlier ones establish, such as the right to read the tables,
and are skipped without it.
"""

import math
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, nullcontext

from proxy.app import embedded
from proxy.app.embedded.keeper import CLUSTER
from proxy.config import Settings
from proxy.core.records import NEVER_S
from proxy.doctor.findings import Finding, counted, error, listed, note, ok, warning
from proxy.errors import SetupError
from proxy.rules.remembered import upstream_mark
from proxy.rules.route_tables import Change
from proxy.rules.rule import Rule
from proxy.store import Store, Unavailable, schema
from proxy.store.history import Loss
from proxy.store.inspection import PRIVILEGES, Census, KeyUse, Role, ServerFacts
from proxy.store.route_tables import describe_refusal, describe_until
from proxy.store.vault import key_id


async def examine(settings: Settings, scan_s: float) -> AsyncIterator[Finding]:
    url, data_dir = settings.database.url, settings.database.data_dir
    if not url:
        yield warning(
            "database-embedded",
            "With no database.url the records stay on this machine. A second proxy would not see "
            "them, and they end with this disk.",
            "For production, set database.url to a Postgres that every proxy shares.",
        )
        folder = (data_dir or embedded.default_data_dir()).expanduser()
    try:
        if not url and not (folder / CLUSTER).exists():
            embedded.find_binaries()
            yield note("database", f"{folder} holds no database yet.", "`serve` will create it.")
            return
        with (
            nullcontext(url) if url else embedded.attached(data_dir) as found,
            closing(Store.connect(found, settings)) as store,
        ):
            async for finding in _check_connected(store, settings, scan_s):
                yield finding
    except (SetupError, OSError) as failure:
        yield error("database", "The database cannot be used, and was not checked.", str(failure))
    except Unavailable as failure:
        yield error(
            "database",
            f"{str(failure).rstrip('.')}. Its remaining checks did not run.",
            failure.cure or "Check that it is running, and that database.url names the primary.",
        )


async def _check_connected(
    store: Store, settings: Settings, scan_s: float
) -> AsyncIterator[Finding]:
    server = await store.inspection.server_facts()
    yield ok("database", f"Postgres {server.major} answers and is the primary.")
    for finding in _server(server):
        yield finding
    for finding in _workers(await store.inspection.worker_facts()):
        yield finding
    if await store.inspection.is_distributed_by_hand():
        yield warning(
            "citus",
            "The records were distributed by hand, so each payment goes through the coordinator: "
            "that is slow, and one dead worker stops every key.",
            "Run `idempotency-proxy migrate --distribute`.",
        )

    role = await store.inspection.role_facts(prunes_audit=settings.retention.audit < NEVER_S)
    if settings.database.url:  # The embedded cluster's one role is the proxy's own.
        yield _privileges(role)
    if role.strangers:
        yield warning(
            "other-grants",
            f"Other roles have grants on the proxy's tables: {listed(role.strangers)}. They may be "
            "able to read stored responses, or to free keys.",
            f"Unless they are meant to, run: REVOKE ALL ON {', '.join(PRIVILEGES)} "
            f"FROM {', '.join(role.strangers)};",
        )
    if any("SELECT" in grant for grant in role.lacks):
        yield note(
            "unchecked",
            "The schema's version, rule changes and encryption keys were not checked.",
            "Grant what the role lacks, and run this again.",
        )
        return

    applied = await store.schema.applied_migrations()
    yield _schema_version(applied, role, migrates=settings.database.migrate)
    if applied and not await store.schema.pending_migrations():
        changes = await store.route_tables.preview(settings.rules)
        for finding in _key_schemes(changes, settings.rules):
            yield finding
        for loss in await store.history.losses():
            yield _loss(loss)
        marks = await store.inspection.upstream_marks() | {upstream_mark(settings.upstream.url)}
        if len(marks) > 1:
            yield warning(
                "several-upstreams",
                "Live records here were made for another upstream.url. If that is another service, "
                "a key that was used for one is taken for the other too.",
                "Give each service a database or a schema of its own.",
            )
    if applied:
        census = await store.inspection.census(scan_s)
        for finding in _encryption(census, settings.encryption.keys):
            yield finding


_OLDEST_MAJOR = 13  # The first version that has gen_random_uuid().


def _workers(workers: dict[str, ServerFacts | Unavailable]) -> Iterator[Finding]:
    """On Citus, claims commit on the workers, so each must be durable itself."""
    for node, facts in workers.items():
        if isinstance(facts, Unavailable):
            yield error(
                "worker",
                f"Worker {node}: {str(facts).rstrip('.')}. Its keys get database_unavailable.",
                facts.cure or "Start it, and let the proxies reach it with database.url's role.",
            )
        else:
            yield ok("worker", f"Worker {node} answers and is a primary.")
            for finding in _server(facts):
                yield finding._replace(message=f"Worker {node}: {finding.message}")


def _server(server: ServerFacts) -> Iterator[Finding]:
    if server.fsync and server.full_page_writes and not server.unlogged:
        message = "Commits reach the disk: the proxy sets synchronous_commit for its own."
        yield ok("durability", message)
    if not server.fsync:
        yield error(
            "fsync",
            "fsync is off, so a power cut can lose claims whose payments were made.",
            "Set fsync = on in Postgres, and reload it.",
        )
    if not server.full_page_writes:
        yield warning(
            "full-page-writes",
            "full_page_writes is off, so a power cut can corrupt records.",
            "Set full_page_writes = on, unless the storage never writes part of a page.",
        )
    if server.unlogged:
        yield error(
            "unlogged",
            f"A crash empties these unlogged tables: {', '.join(server.unlogged)}.",
            "Run: " + " ".join(f"ALTER TABLE {table} SET LOGGED;" for table in server.unlogged),
        )
    yield _failover(server)
    if server.major < _OLDEST_MAJOR:
        yield error(
            "postgres-version",
            f"Postgres {server.major} lacks functions that the proxy uses.",
            f"Upgrade to Postgres {_OLDEST_MAJOR} or later.",
        )
    if server.encoding not in ("UTF8", "SQL_ASCII"):
        yield warning(
            "encoding",
            f"The database's encoding is {server.encoding}, which cannot hold every key.",
            "Use a database that was created with ENCODING 'UTF8'.",
        )
    if not server.autovacuum:
        yield warning(
            "autovacuum",
            "autovacuum is off. Every payment leaves a dead row, so the table will only grow.",
            "Set autovacuum = on in Postgres, and reload it.",
        )


def _failover(server: ServerFacts) -> Finding:
    standbys = server.standbys
    if server.is_neon:
        return ok("replication", "Neon keeps each commit on a quorum of its storage servers.")
    if not server.standby_names and not standbys:
        return note(
            "replication",
            "Postgres shows no standby. A lost disk loses every key since the last backup.",
            "Add a synchronous standby, unless your provider replicates the storage itself.",
        )
    if not server.standby_names:
        return warning(
            "replication",
            f"Commits wait for no standby ({len(standbys)} connected). A failover to one can "
            "forget the latest keys, and only proxies that outlive it can put them back.",
            "Name it in synchronous_standby_names, or never promote it.",
        )
    number = re.match(r"\s*(?:FIRST\s+|ANY\s+)?(\d+)\s*\(", server.standby_names, re.IGNORECASE)
    needed = int(number[1]) if number else 1
    candidates = sum(state != "async" for state in standbys)
    if candidates < needed:
        return error(
            "standby-missing",
            f"Commits wait for {counted(needed, 'synchronous standby')}, with {candidates} "
            "connected. Guarded requests will get database_unavailable.",
            "Bring the standby back, or correct synchronous_standby_names.",
        )
    if None in standbys:
        return note(
            "replication",
            "Commits wait for a synchronous standby, but this role cannot see which are.",
            "Look at sync_state in pg_stat_replication as a role that has pg_monitor.",
        )
    if len(standbys) > needed:
        return note(
            "replication",
            f"Commits wait for {needed} of {len(standbys)} standbys. The others may lack keys.",
            "In a failover, promote only a standby that has confirmed every commit.",
        )
    return ok("replication", "Commits wait for every standby, so a failover keeps every key.")


def _loss(loss: Loss) -> Finding:
    message = f"At {loss.noticed_at:%Y-%m-%d %H:%M:%S} UTC: {loss}"
    if loss.stops_payments:
        return error(
            "history-paused",
            f"{message} New keys are refused until an operator resumes.",
            "Check that span against the ledger, and then run `records resume --reason ...`.",
        )
    return warning(
        "history-loss", message, "Settle the doubts that `records list --state in_doubt` shows."
    )


_USE_LEAST_PRIVILEGE = (
    "Migrate as the owner, and serve as a role with only the grants in docs/deploying.md."
)


def _privileges(role: Role) -> Finding:
    if role.lacks:
        grants = " ".join(f"GRANT {grant} TO {role.name};" for grant in role.lacks)
        return error(
            "privileges",
            f"The role {role.name} lacks privileges that the proxy needs.",
            f"As the tables' owner, run: {grants}",
        )
    if role.is_superuser:
        return warning("superuser", f"The role {role.name} is a superuser.", _USE_LEAST_PRIVILEGE)
    if role.owns_tables:
        message = f"The role {role.name} owns the tables, so it could rewrite the audit trail."
        return note("privileges", message, _USE_LEAST_PRIVILEGE)
    return ok("privileges", f"The role {role.name} lacks nothing on the tables that exist.")


def _schema_version(applied: set[str], role: Role, *, migrates: bool) -> Finding:
    """Whether the migrations that this release needs are applied, or will be at the start."""
    shipped = [file.stem for file in schema.shipped()]
    if pending := ", ".join(name for name in shipped if name not in applied):
        message = f"These migrations have not been applied: {pending}."
        if not migrates:
            why = "database.migrate is false"
        elif not role.may_create or role.owns_tables is False:
            why = f"The role {role.name} may not apply them"
        else:
            return note("schema", message, "`serve` will apply them, or run `migrate` now.")
        return error(
            "schema",
            f"{message} {why}, so the proxy will not start.",
            "Run `idempotency-proxy migrate` as the schema's owner. If that was done, check this "
            "role's search_path and its USAGE on the schema.",
        )
    if later := ", ".join(sorted(applied.difference(shipped))):
        return note(
            "schema",
            f"A later release has migrated this database: {later}.",
            "This release can run beside it. Finish the upgrade.",
        )
    return ok("schema", f"The schema is up to date, at {shipped[-1]}.")


def _key_schemes(changes: list[Change], rules: tuple[Rule, ...]) -> Iterator[Finding]:
    """Whether a start would be refused, and which earlier key schemes are still looked up."""
    if refusal := describe_refusal(changes):
        first, *lines, advice = map(str.strip, refusal.splitlines())
        yield error("key-change", f"A start or reload would be refused. {first}", advice, *lines)
    else:
        yield ok("key-change", "These rules find every live record.")

    # Several remembered tables can hold the same scheme. The one that lasts longest counts.
    by_text = {str(each): each for each in sorted(changes, key=lambda each: each.needed_until(0))}
    if by_text:
        yield note(
            "earlier-schemes",
            "Requests are also looked up under other key schemes that proxies have run with:",
            "Nothing needs doing. Each ends by itself, a day after the last proxy ran with it at "
            "the earliest, once no live record needs it.",
            *(f"{text} ({describe_until(each)})" for text, each in sorted(by_text.items())),
        )
    if names := [rule.name for rule in rules if rule.also_look_up and rule.mode != "off"]:
        message = f"On {listed(names)}: also_look_up costs each payment two more round trips."
        advice = "You can delete it. The database remembers a scheme for as long as it is needed."
        yield note("also-look-up", message, advice)


def _encryption(census: Census, keys: Sequence[bytes]) -> Iterator[Finding]:
    """Which encryption keys the live records need, so that none is dropped too soon."""
    is_whole = census.share == 1
    if not is_whole:
        yield note(
            "encryption-sample",
            f"Only about {census.share:.1%} of the records were read in time. The counts below are "
            "of those.",
            "Before you drop a key, run this with a larger --scan-seconds.",
        )
    uses = dict(census.by_key)
    plain = uses.pop(None, KeyUse())
    if not keys:
        yield note(
            "encryption",
            "Encryption is off, so whoever reads the database or a backup reads the responses. "
            f"In the clear: {_live_records(plain)}.",
            "Set encryption.keys; make a key with: openssl rand -base64 32",
        )
    elif plain.records:
        yield note(
            "encryption",
            f"From before encryption was turned on: {_live_records(plain)}.",
            "Let them expire, or erase their responses with `records erase`.",
        )

    for position, known in enumerate(map(key_id, keys)):
        use = uses.pop(known, KeyUse())
        message = f"encryption.keys[{position}] (id {known.hex()}): {_live_records(use)}."
        if position and not use.records and is_whole:
            action = "If it is the old key, drop it. If it is the new one, move it first."
            yield note("encryption-key", message, action)
        else:
            yield ok("encryption-key", message)

    for unknown, use in uses.items():
        yield error(
            "encryption-key-missing",
            f"A key that is not in encryption.keys (id {(unknown or b'').hex()}) is needed by "
            f"{_live_records(use)}. Their retries are not forwarded, and get no stored response.",
            "Put that key back, last in the list.",
        )


def _live_records(use: KeyUse) -> str:
    if not use.records:
        return "no live record"
    if math.isinf(use.lasts_s):
        end = "not all settled yet"
    elif use.lasts_s > NEVER_S / 2:
        end = "of which some never expire"
    else:
        end = f"for up to {counted(math.ceil(use.lasts_s / 3600), 'more hour')}"
    return f"{counted(use.records, 'live record')}, {end}"
