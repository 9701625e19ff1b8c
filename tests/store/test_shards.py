"""What the store does for Citus, as far as plain Postgres can show it."""

import random

import pytest

from proxy.store import attempts
from proxy.store.errors import Misplaced
from proxy.store.shards import Placement, Shard, hash_of
from tests.rig import sql
from tests.store.support import ANSWER, keys

pytestmark = pytest.mark.one_server

QUARTER = 2**30
SHARDS = [
    Shard(n, n * QUARTER - 2**31, (n + 1) * QUARTER - 2**31 - 1, n % 2, tables)
    for n in range(4)
    for tables in [(("idempotency_records", f"idempotency_records_{n}"),)]
]
HASH = "CREATE FUNCTION worker_hash(bytea) RETURNS integer LANGUAGE internal AS 'hashvarlena'"
# What a node's catalogue would say, and a guard that agrees with any map.
CATALOGUE = (
    HASH,
    "CREATE VIEW pg_dist_local_group AS SELECT 0 AS groupid",
    "CREATE VIEW pg_dist_placement AS SELECT 0::bigint AS shardid, 0 AS groupid",
    """CREATE FUNCTION idempotency_hold_shards(regclass, bigint[], bytea[], bigint)
    RETURNS boolean LANGUAGE sql AS 'SELECT true'""",
)


@pytest.fixture
async def sharded(store, database_url):
    """Four tables in the place of shards, which the store takes to be on two nodes."""
    like = "(LIKE idempotency_records INCLUDING ALL)"
    tables = [f"CREATE TABLE idempotency_records_{shard.id} {like}" for shard in SHARDS]
    for statement in (*CATALOGUE, *tables):
        await sql(database_url, statement)
    nodes = store.database
    nodes._update_workers({0: None})
    nodes.workers[1], nodes._placement = nodes.workers[0], Placement(SHARDS)
    return store


async def test_the_hash_is_that_of_postgres(database_url):
    chance = random.Random(1)
    values = [chance.randbytes(size) for size in (*range(40), *[32] * 500)]
    await sql(database_url, HASH)
    rows = await sql(database_url, "SELECT worker_hash(unnest($1::bytea[]))", values)
    assert [hash_of(each) for each in values] == [hashed for (hashed,) in rows]


async def test_each_node_has_its_own_batch_and_each_row_its_own_shard(sharded, database_url):
    assert await sharded.pay_all(keys("key", 100)) == [None] * 100
    assert await sharded.pay("lone", ttl_s=0.0) is None
    assert await sharded.retention.sweep(500) == 1
    commits = []
    for shard in SHARDS:
        rows = await sql(database_url, f"SELECT id, xmin::text FROM idempotency_records_{shard.id}")
        assert all(shard.least <= hash_of(record_id) <= shard.most for record_id, _ in rows)
        commits.append({commit for _, commit in rows})
    assert commits[0] == commits[2] != commits[1] == commits[3] and len(commits[0]) == 1
    for record in await sharded.pay_all(keys("key", 100)):
        assert await sharded.records.response_of(record) == ANSWER
    assert await sql(database_url, "SELECT FROM idempotency_records") == []


async def test_a_batch_is_never_split_over_two_commits(sharded):
    held = [await sharded.win(key) for key in keys("key", 10)]
    statement = attempts.SQL["release_if_owned"](
        ids=[each.id for each in held], attempt=[each.attempt for each in held]
    )
    with pytest.raises(Misplaced):
        await sharded.database.fetch_at_once(*statement)
    assert await sharded.attempts.renew(held) == {each.attempt for each in held}
