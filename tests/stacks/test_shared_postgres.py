"""Two services whose proxies use one Postgres."""

import asyncio

from tests import rig
from tests.stacks import recipes
from tests.stacks.clients import new_key

HEADING = "Several services on one Postgres"


async def test_each_service_needs_a_schema_of_its_own(start, backend, link, database_url):
    async def proxy(service, schema):
        swap = {"postgresql://db.internal/shop?": f"{link.url}&", "billing": schema}
        return await start(upstream={"url": service.url}, **recipes.fields(HEADING, swap=swap))

    for statement in recipes.block(HEADING, "sql").splitlines():
        await rig.sql(database_url, statement)
    async with rig.Backend() as other:
        billing, sharing, payouts = await asyncio.gather(
            proxy(backend, "billing"), proxy(other, "billing"), proxy(other, "payouts")
        )
        key = new_key()
        assert (await billing.pay(key)).status == 201
        assert ((await sharing.pay(key)).replayed, other.ledger) == (True, [])
        assert ((await payouts.pay(key)).replayed, len(other.ledger)) == (False, 1)
