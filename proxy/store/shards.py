"""Finds the shard that holds a record, and rewrites a statement for the shards of one node."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from proxy.store.statements import TABLE, Statement

_MASK = 0xFFFF_FFFF
_IDS = re.compile(r":ids\b(::bytea\[\])?")
_ID_ARRAYS = {"id": "ARRAY[:id::bytea]", "ids": ":ids::bytea[]", None: "NULL"}
_HEAD = re.compile(r"\s*(?:WITH|,)\s+(\w+)\s+AS\s+((?:NOT\s+)?MATERIALIZED\s+)?\(")
_TOKEN = re.compile(r"'[^']*'|[()]")
_SHARED = ("clock", "batch")  # The steps of a WITH that all shards share.

# Counts the shards that are on this node in the statement's snapshot. The function, which is in
# citus.sql, counts them again under the lock, and raises an error unless all are in both counts.
_HOLD = """(
    SELECT idempotency_hold_shards('idempotency_records', '{{{shards}}}', {ids}, count(*))
    FROM pg_dist_placement
    WHERE shardid = ANY ('{{{shards}}}') AND groupid = (SELECT groupid FROM pg_dist_local_group)
)"""


@dataclass(frozen=True)
class Shard:
    """A range of hashes, with its part of the records and of each table that is colocated."""

    id: int  # that of the records' shard
    least: int
    most: int
    node: int
    tables: tuple[tuple[str, str], ...] = field(repr=False)  # each one's name, and its name here


class Placement:
    def __init__(self, shards: Iterable[Shard]) -> None:
        self.shards = sorted(shards, key=lambda shard: shard.least)
        self.tables = {name for name, _ in self.shards[0].tables}
        self.by_node: dict[int, list[Shard]] = {}
        for shard in self.shards:
            self.by_node.setdefault(shard.node, []).append(shard)
        self._starts = [shard.least for shard in self.shards]

    def shard_of(self, record_id: bytes) -> Shard:
        return self.shards[bisect_right(self._starts, hash_of(record_id)) - 1]


@lru_cache(maxsize=8192)  # One payment needs its id's hash four times.
def hash_of(value: bytes) -> int:
    """Postgres's hash of a bytea, which is Bob Jenkins's lookup3, on a little-endian server."""
    whole = len(value) // 12 * 3
    words = struct.unpack(f"<{whole + 3}I", value.ljust(4 * whole + 12, b"\0"))
    a = b = c = 0x9E37_79B9 + len(value) + 3_923_095
    for at in range(0, whole, 3):
        a, b, c = a + words[at], b + words[at + 1], (c + words[at + 2]) & _MASK
        for bits in (4, 6, 8, 16, 19, 4):
            a, b, c = b, c + b, ((a - c) ^ (c << bits | c >> 32 - bits)) & _MASK
    a, b, c = a + words[-3], (b + words[-2]) & _MASK, c + (words[-1] << 8)
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, ((c ^ b) - (b << bits | b >> 32 - bits)) & _MASK, a
    return int(b - (b >> 31 << 32))


def for_shards(query: Statement, shards: Sequence[Shard]) -> Statement:
    """Returns one statement that holds a copy of the original for each shard.

    It takes the same arguments, and returns the rows of each shard in turn. If the original has a
    step named `batch`, each copy gets only those rows of it that belong to its shard.
    """
    steps, last = _split(query.source)
    names = [name for name, _ in steps]
    parts = [f"{name} AS {body}" for name, body in steps if name in _SHARED]
    own = [*(step for step in steps if step[0] not in _SHARED), ("result", f"({last})")]
    is_split = "batch" in names and len(shards) > 1
    renamed = [name for name, _ in own[:-1]] + ["batch"] * is_split
    if is_split:
        parts.append("hashed AS MATERIALIZED (SELECT worker_hash(id) AS hash, * FROM batch)")
    for shard in shards:
        if is_split:
            its_rows = f"SELECT * FROM hashed WHERE hash BETWEEN {shard.least} AND {shard.most}"
            parts.append(f"batch_{shard.id} AS NOT MATERIALIZED ({its_rows})")
        for name, body in own:
            if is_split:
                body = _IDS.sub("ARRAY(SELECT id FROM batch)", body)
            parts.append(f"{name}_{shard.id} AS {_rename_for(shard, body, renamed)}")
    shard_ids = ",".join(str(each.id) for each in shards)
    hold = _HOLD.format(shards=shard_ids, ids=_ID_ARRAYS[query.id_name])
    if last.startswith(("SELECT", "(")) or "RETURNING" in last:
        rows = " UNION ALL ".join(f"SELECT * FROM result_{each.id}" for each in shards)
        ending = f"SELECT * FROM ({rows}) AS results WHERE {hold}"
    else:
        ending = f"SELECT WHERE NOT {hold}"
    return Statement("WITH " + ",\n".join(parts) + "\n" + ending, query.names)


def _rename_for(shard: Shard, sql: str, renamed: list[str]) -> str:
    tables = dict(shard.tables)
    for name in renamed:
        sql = re.sub(rf"(?<![\w.:']){name}\b", f"{name}_{shard.id}", sql)
    return TABLE.sub(lambda found: tables[found[0]], sql)


def _split(source: str) -> tuple[list[tuple[str, str]], str]:
    """The steps of its WITH, each with what follows AS, and the statement after them."""
    steps, at = [], 0
    while head := _HEAD.match(source, at):
        depth = 1
        for token in _TOKEN.finditer(source, head.end()):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                at = token.end()
                break
        else:
            raise ValueError(f"{head[1]} has no end")
        steps.append((head[1], f"{head[2] or ''}({source[head.end() : at]}"))
    return steps, source[at:].strip().removesuffix(";")
