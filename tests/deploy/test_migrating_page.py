"""What docs/migrating.md says: shadow mode misses some keys, and the old table covers them."""

from tests.rig import eventually, reset, sql


class Application:
    """A backend with an idempotency table of its own."""

    def __init__(self):
        self.table, self.charges = {}, []
        self.has_table, self.loses_response = True, False

    def pay(self, key):
        if not (self.has_table and key in self.table):
            self.charges.append(key)
            self.table[key] = {"id": f"pay_{len(self.charges)}"}
        return self.table[key]

    async def __call__(self, exchange):
        payment = self.pay(exchange.header("Idempotency-Key"))
        return await reset(exchange) if self.loses_response else exchange.answer(201, payment)


async def test_the_old_table_covers_the_keys_that_shadow_mode_missed(start, backend, database_url):
    backend.default = application = Application()
    application.pay("before-the-proxy")
    proxy = await start(defaults={"mode": "shadow"})
    await proxy.pay("seen")
    await eventually(lambda: sql(database_url, "SELECT FROM idempotency_records"))
    application.loses_response = True
    for key in ("lost", "lost-and-retried-late"):
        assert (await proxy.pay(key)).status == 502
    application.loses_response = False

    await proxy.reconfigure(defaults={"mode": "enforce"})
    keys = ["seen", "before-the-proxy", "lost", "new"]
    replies = [await proxy.pay(key) for key in keys]
    assert [each.replayed for each in replies] == [True, False, False, False]
    assert [each.json for each in replies] == [application.table[key] for key in keys]

    application.has_table = False
    assert [(await proxy.pay(key)).replayed for key in keys] == [True] * 4
    assert len(application.charges) == len(set(application.charges)) == 5

    # This is why the page says to keep the table until its keys have expired.
    await proxy.pay("lost-and-retried-late")
    assert application.charges.count("lost-and-retried-late") == 2
