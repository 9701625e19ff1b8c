"""No listing reads more of a large table than its page needs, whenever its plan was made."""

from proxy.store import search
from proxy.store.search import AuditQuery, Search, SearchQuery
from proxy.store.vault import Vault
from tests.admin import crowd

RECORDS = 30_000
_ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'idempotency%'
"""


class Counting:
    """One real connection in one transaction, for which Postgres counts the entries it reads."""

    def __init__(self, connection):
        self.fetch, self._search = connection.fetch, Search(self, Vault())

    async def fetch_everywhere(self, *statement, needs_all):
        return await self.fetch(*statement)

    async def rows_read(self, listing, **arguments):
        [[before]] = await self.fetch(_ROWS_READ)
        await listing(self._search, limit=20, **arguments)
        [[after]] = await self.fetch(_ROWS_READ)
        return after - before


def find_by_values(search, limit, name, values):
    return search.find_by_values(name, values)


async def test_each_listing_reads_a_bounded_part_of_the_table(desk):
    rare = search.ROWS_EXAMINED_PER_PAGE + 200
    cases = [
        (Search.list_records, {"query": SearchQuery(keys=["key-77", "KEY-77"])}, 10),
        (Search.list_records, {"query": SearchQuery(state="in_doubt")}, 100),
        (Search.list_records, {"query": SearchQuery(state="completed")}, 100),
        (Search.list_records, {"query": SearchQuery(state="in_flight")}, rare),
        (Search.list_records, {"query": SearchQuery(state="completed", route="none")}, rare),
        (Search.list_records, {"query": SearchQuery(remembered=("order", "A-77"))}, 10),
        (find_by_values, {"name": "order", "values": ["A-77", "A-78"]}, 10),
        (find_by_values, {"name": "key", "values": ["key-77", "key-78"]}, 10),
        (Search.list_audit, {"query": AuditQuery()}, 100),
        (Search.list_audit, {"query": AuditQuery(keys=["key-71", "KEY-71"])}, 10),
        (Search.list_records, {"query": SearchQuery(attempt=crowd.attempt_of("key-77"))}, 10),
    ]

    async def measure():
        async with desk.context.store._database.exclusive() as connection:
            await connection.execute("RESET enable_seqscan")  # to what the proxy's sessions have
            counting = Counting(connection)
            return [await counting.rows_read(listing, **given) for listing, given, _ in cases]

    await measure()  # the plans are made, and kept, while the table is empty
    await crowd.fill(desk.database_url, RECORDS, one_in_doubt_of=3)
    with_early_plans = await measure()
    await desk.sql("ANALYZE")
    for counts in (with_early_plans, await measure()):
        for count, (_, given, most) in zip(counts, cases, strict=True):
            assert 0 < count <= most, given
