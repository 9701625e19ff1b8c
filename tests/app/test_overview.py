"""The console's figures, from real traffic."""

import uuid

from tests.rig import answer, eventually, reset


async def test_a_shadow_route_counts_every_kind_of_duplicate(start, backend):
    proxy = await start(defaults={"mode": "shadow"})
    backend.script(reset, reset, answer(500))
    keys = [str(uuid.uuid4()) for _ in range(10)]

    async def figures_at(requests):
        async def counted():
            routes = (await proxy.api("GET", "/api/overview")).json["shadow"]
            return [each for each in routes if each["requests"] == requests]

        return (await eventually(counted))[0]

    for key in keys:
        await proxy.pay(key)
    await figures_at(10)
    for number, key in enumerate(keys):
        await proxy.pay(key, caller="refreshed" if number >= 8 else "shop")
    assert await figures_at(20) == {
        "route": "payments",
        "requests": 20,
        "duplicates": 10,
        "refused": 0,
        "kinds": {"replayed": 5, "outcome_unknown": 3, "caller_changed": 2},
    }
