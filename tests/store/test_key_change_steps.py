"""The three steps with `also_look_up`, as the guard sees them."""

from contextlib import closing

import pytest

from proxy.store import Store
from proxy.store.routes import KeyChangeRefused
from tests.rig import sql
from tests.rig.production import migrate, settings_from

OLD, NEW = {"scope": "header:Authorization"}, {"scope": "header:X-Shop"}
STEPS = [OLD, OLD | {"also_look_up": NEW}, NEW | {"also_look_up": OLD}, NEW]
PAYMENTS = {"name": "payments", "path": "/payments"}

ADD_RECORD = """
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, keying, terms, fingerprint,
    claimed_at, deadline_at, lease_until, completed_at, expires_at
)
SELECT sha256(gen_random_uuid()::text::bytea), gen_random_uuid(), $4, 'key', $1, 'POST', $2, $3,
    '{}', '', now(), now(), now(), settled, settled + interval '2 hours'
FROM (SELECT CASE WHEN $4 = 'completed' THEN now() END AS settled) AS times"""


class Fleet:
    def __init__(self, store, url, folder):
        self.store, self.url, self._folder = store, url, folder

    def rules(self, defaults, routes=(PAYMENTS,), **fields):
        routes = {} if "preset" in fields else {"routes": routes}
        return settings_from(self._folder, defaults=defaults, **routes, **fields).rules

    async def starts(self, defaults, *routes, accept=False, **fields):
        try:
            rules = self.rules(defaults, *routes, **fields)
            self.stranded = await self.store.remember_rules(rules, accept_change=accept)
        except KeyChangeRefused as refusal:
            self.refusal = str(refusal)
            return False
        self.running = rules
        return True

    async def pay(self, path="/payments", route=0, *, marked=True, state="completed"):
        rule = self.running[route]
        await sql(
            self.url, ADD_RECORD, rule.name, path, rule.keying_mark if marked else None, state
        )

    async def expire(self, defaults, *, unmarked=True):
        mark = self.rules(defaults)[0].keying_mark
        expire = "UPDATE idempotency_records SET expires_at = now() - interval '1 minute'"
        await sql(self.url, f"{expire} WHERE coalesce(keying = $1, $2)", mark, unmarked)


@pytest.fixture
async def fleet(database_url, tmp_path):
    await migrate(database_url)
    settings = settings_from(tmp_path, database={"url": database_url})
    with closing(Store.connect(database_url, settings)) as store:
        yield Fleet(store, database_url, tmp_path)


async def test_the_steps_in_any_interleaving_and_back(fleet):
    assert await fleet.starts(OLD)
    await fleet.pay()
    assert not await fleet.starts(NEW)
    assert fleet.refusal.index("also_look_up") < fleet.refusal.index("--accept-key-change")
    for step in (1, 0, 1, 2, 1, 0, 1, 2, 1, 2):
        assert await fleet.starts(STEPS[step]), step
    await fleet.pay()
    for step in (1, 2, 1, 2):
        assert await fleet.starts(STEPS[step])
        assert not await fleet.starts(OLD)
        assert not await fleet.starts(NEW)
        [need] = (await fleet.store.needs_of_also_look_up(fleet.running)).values()
        assert (need.records, round(need.lasts_s / 3600)) == (1, 2)
    await fleet.expire(OLD)
    assert not await fleet.store.needs_of_also_look_up(fleet.running)
    for step in (3, 2, 3, 2, 1):
        assert await fleet.starts(STEPS[step])
    assert not await fleet.starts(OLD)
    await fleet.expire(NEW)
    assert await fleet.starts(OLD)


async def test_stranded_doubts_are_counted_and_an_accepted_change_stays_so(fleet):
    assert await fleet.starts(OLD)
    for state in ("completed", "in_doubt", "in_doubt"):
        await fleet.pay(state=state)
    assert await fleet.starts(STEPS[2])
    assert not await fleet.starts(NEW)
    assert "2 open doubts" in fleet.refusal
    assert await fleet.starts(NEW, accept=True)
    assert fleet.stranded == 2
    third = {"scope": "header:X-Tenant"}
    for later in (NEW, NEW | {"also_look_up": third}, third | {"also_look_up": NEW}, third):
        assert await fleet.starts(later)


async def test_rules_that_give_nothing_up_read_no_record(fleet):
    assert await fleet.starts(OLD)
    await sql(fleet.url, "ALTER TABLE idempotency_records RENAME TO out_of_reach")
    for step in (0, 1, 1, 2, 1, 2, 2):
        assert await fleet.starts(STEPS[step])


async def test_unmatched_records_bind_a_new_route_but_a_route_may_go(fleet):
    keys = {"key": ["header:Idempotency-Key", "header:X-Request-Id"]}
    assert await fleet.starts(keys, unmatched="pass")
    assert await fleet.starts(keys, [PAYMENTS | NEW])
    await fleet.pay()
    await fleet.pay("/refunds", route=-1)
    refunds = {"path": "/refunds"}
    assert not await fleet.starts(keys, [refunds | NEW])
    assert not await fleet.starts(keys | NEW)
    assert await fleet.starts(keys, [refunds])
