"""The grants in docs/deploying.md are enough for all that a proxy does, and allow no more."""

import re

import asyncpg
import pytest

from proxy.store.inspection import PRIVILEGES
from tests.rig import answer, eventually, reset, sql
from tests.rig.production import ROOT, migrate, new_role

HELD = """
SELECT table_name, array_agg(privilege_type::text) FROM information_schema.table_privileges
WHERE grantee = $1 GROUP BY table_name"""


async def test_a_proxy_works_with_the_documented_grants(start, backend, database_url):
    await migrate(database_url)
    grants = re.findall(r"GRANT .+ ON idempotency_.+", (ROOT / "docs/deploying.md").read_text())
    async with new_role(database_url) as (role, url):
        for grant in grants:
            await sql(database_url, grant.replace("TO idempotency_proxy", f"TO {role}"))
        held = {table: set(each) for table, each in await sql(database_url, HELD, role)}
        assert held == {table: set(each) for table, each in PRIVILEGES.items()}

        probed = {"path": "/probed", "probe": {"path": "/status/{attempt}", "control": False}}
        routes = [{"path": "/payments"}, probed]
        proxy = await start(database={"url": url, "migrate": False}, routes=routes)
        await proxy.pay("paid")
        assert (await proxy.pay("paid")).replayed
        backend.script(answer(402))
        assert [(await proxy.pay("freed")).status for _ in range(2)] == [402, 201]

        backend.on("/status", answer(200, {"id": "found"}))
        backend.script(reset, reset, reset)
        for key, path in (("release", "/payments"), ("complete", "/payments"), ("p", "/probed")):
            assert (await proxy.pay(key, path=path)).code == "upstream_failed"
        assert (await proxy.pay("p", path="/probed")).json == {"id": "found"}
        for key, action, more in (
            ("release", "release", {}),
            ("complete", "complete", {"status": 201, "body": "{}"}),
            ("paid", "erase", {}),
        ):
            [record] = (await proxy.api("GET", f"/api/records?key={key}")).json["records"]
            target = f"/api/records/{record['id']}/{action}"
            assert (await proxy.api("POST", target, {"reason": "test", **more})).status == 200
        assert len((await proxy.api("GET", "/api/audit")).json["entries"]) == 4

        await proxy.reconfigure(routes=[{"path": "/payments", "name": "renamed"}])
        assert await proxy.metric("idempotency_config_last_reload_successful") == 1
        await sql(database_url, "UPDATE idempotency_records SET expires_at = now()")
        await eventually(lambda: proxy.metric("idempotency_swept_records_total"))

        doctor = await proxy.cli("doctor")
        assert re.search(r"^ok +privileges", doctor.stdout, re.MULTILINE), doctor.stdout
        assert await proxy.stop() == 0

        for forbidden in (
            "DELETE FROM idempotency_audit",
            "UPDATE idempotency_audit SET actor = 'someone else'",
            "TRUNCATE idempotency_records",
            "DROP TABLE idempotency_records",
        ):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await sql(url, forbidden)
