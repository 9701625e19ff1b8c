"""SIGHUP and `watch`."""

import asyncio
import json
from signal import SIGHUP
from types import SimpleNamespace

import pytest

from proxy.app.reloader import Reloader, Source, _differ_only_in_password
from proxy.config import ConfigError
from tests.rig import Cluster, Gate, eventually, sql

PAYMENTS = {"name": "payments", "path": "/payments"}
RELOAD_OK = "idempotency_config_last_reload_successful"


async def test_an_error_while_watching_does_not_end_the_proxy():
    looks = []

    class OutOfThreads(Source):
        def has_changed(self):
            looks.append(True)
            raise RuntimeError("can't start new thread")

    context = SimpleNamespace(settings=SimpleNamespace(watch=True))
    running = asyncio.create_task(Reloader(context, OutOfThreads(None, {}), None).run())
    await eventually(lambda: len(looks) > 1 or running.done())
    assert running.cancel()


async def test_a_reload_drops_no_request(proxy, backend):
    backend.script(gate := Gate())
    open_call = asyncio.create_task(proxy.pay("open"))
    await gate.reached()

    async def reload_often():
        for number in range(5):
            await proxy.reconfigure(routes=[PAYMENTS, {"path": f"/new{number}"}])

    reloading, statuses = asyncio.create_task(reload_often()), []
    while not reloading.done():
        statuses.append((await proxy.pay(f"k{len(statuses)}")).status)
    await reloading
    gate.open()
    assert {*statuses, (await open_call).status} == {201}
    assert (await proxy.pay(None, path="/new4")).code == "key_missing"
    assert (await proxy.pay(None, path="/new3")).status == 201


async def test_tokens_reload_and_other_changes_ask_for_a_restart(proxy):
    token = "bobs-token-for-the-tests"
    await proxy.reconfigure(
        admin={"tokens": {"alice": None, "bob": token}}, limits={"request_body": "1B"}, workers=2
    )
    assert (await proxy.api("GET", "/api/audit")).status == 401
    assert (await proxy.api("GET", "/api/audit", token=token)).status == 200
    [line] = proxy.logged("need a restart")
    assert line["fields"] == ["workers", "limits.request_body"]
    assert (await proxy.pay("k")).status == 201


async def test_a_bad_file_leaves_the_rules_in_force(proxy):
    line = await proxy.reconfigure(defaults={"required": False, "ttl": "soon"})
    assert (line["level"], "defaults.ttl" in line["cause"]) == ("error", True)
    proxy.config_path.unlink()
    proxy.signal(SIGHUP)
    await eventually(lambda: len(proxy.logged("reload refused")) == 2)
    assert (await proxy.pay(None)).code == "key_missing"
    assert await proxy.metric(RELOAD_OK) == 0

    await proxy.reconfigure(defaults={"ttl": "1h"})
    assert (await proxy.pay(None)).status == 201
    assert await proxy.metric(RELOAD_OK) == 1
    assert await proxy.metric("idempotency_config_reloads_total", result="refused") == 2


async def test_watch_follows_the_link_swap_of_a_config_map(start):
    proxy = await start(watch=True)
    folder = proxy.config_path.parent

    def swap(link, target):
        (folder / "draft").symlink_to(target)
        (folder / "draft").replace(link)

    def publish(version, *paths):
        (folder / version).mkdir()
        config = {**proxy.config, "routes": [{"path": path} for path in paths]}
        (folder / version / "proxy.yaml").write_text(json.dumps(config))
        swap(folder / "..data", version)

    publish("..first", "/first")
    swap(proxy.config_path, "..data/proxy.yaml")
    await eventually(lambda: proxy.logged("reloaded", routes=2))  # with `unmatched`
    publish("..second", "/first", "/second")
    await eventually(lambda: proxy.logged("reloaded", routes=3))
    assert (await proxy.pay(None, path="/second")).code == "key_missing"
    assert len(proxy.logged("reload")) == 2


async def test_new_routes_wait_for_the_database_that_must_check_them(start, link):
    proxy = await start(database={"url": link.url})
    await link.cut()
    assert (await proxy.reconfigure(defaults={"wait": "1s"}))["level"] == "info"
    assert (await proxy.reconfigure(routes=[PAYMENTS, {"path": "/new"}]))["level"] == "error"
    await link.mend()
    await eventually(lambda: proxy.logged("reloaded", routes=3))


async def test_watch_follows_secrets_and_a_new_password_needs_no_restart(start, tmp_path):
    password, token = tmp_path / "password", tmp_path / "token"
    password.write_text("first\n")
    token.write_text("the-first-token-of-bob\n")
    async with Cluster(password="first") as cluster:
        url = cluster.url.replace("first", f"${{file:{password}}}")
        proxy = await start(
            watch=True, database={"url": url}, admin={"tokens": {"bob": f"${{file:{token}}}"}}
        )

        token.write_text("the-second-token-of-bob\n")
        await eventually(lambda: proxy.logged("reloaded"))
        assert (await proxy.api("GET", "/api/audit", token="the-second-token-of-bob")).status == 200

        await sql(cluster.url, "ALTER ROLE postgres PASSWORD 'renewed'")
        password.write_text("renewed\n")
        await eventually(lambda: len(proxy.logged("reloaded")) == 2)
        await sql(
            cluster.url.replace("first", "renewed"),
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()",
        )
        await proxy.ready()
        assert (await proxy.pay("k")).status == 201
        assert not proxy.logged("need a restart")

        notify = [{"url": "http://127.0.0.1:1/", "secret": "whsec_" + "a" * 32}]
        await proxy.reconfigure(
            database={"url": url + "2"}, notify=notify, retention={"audit": "30d"}
        )
        assert proxy.logged("need a restart")[0]["fields"] == ["database.url"]
        assert "renewed" not in proxy.log


@pytest.mark.parametrize(
    ("field", "content"), [("secret: '${file:late}'", "s" * 32), ("jwks_file: late", "{}")]
)
def test_watch_notices_a_file_that_comes_after_the_rule_that_names_it(tmp_path, field, content):
    config, late = tmp_path / "rules.yaml", tmp_path / "late"
    config.write_text("workers: 1")
    source = Source(config, {"upstream": "http://127.0.0.1:9000"})
    source.load()
    config.write_text(f"defaults: {{jwt: {{{field}}}}}")
    with pytest.raises(ConfigError):
        source.load()
    assert [source.has_changed() for _ in range(2)] == [False, False]
    late.write_text(content)
    assert [source.has_changed() for _ in range(2)] == [False, True]
    assert source.load().files == (late,)


@pytest.mark.parametrize(
    "other, is_same",
    [
        ("postgres://u:new@h/db?sslmode=require", True),
        ("postgres://u@h/db?password=new&sslmode=require", True),
        ("postgres://v:old@h/db?sslmode=require", False),
        ("postgres://u:old@h:1/db?sslmode=require", False),
        ("postgres://u:old@h/other?sslmode=require", False),
        ("postgres://u:old@h/db", False),
        ("postgres://u:old@h:port/db?sslmode=require", False),
    ],
)
def test_only_the_password_of_a_url_may_change(other, is_same):
    assert _differ_only_in_password("postgres://u:old@h/db?sslmode=require", other) is is_same
