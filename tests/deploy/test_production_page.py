"""The complete file of docs/production.md, as printed but for its addresses."""

import contextlib
import re
from urllib.parse import parse_qsl, urlsplit

import aiohttp
from ruamel.yaml import YAML

from proxy.config import load
from tests.rig import TOKEN, Proxy, answer, eventually, reset, sql
from tests.rig.certificates import Authority
from tests.rig.production import ROOT, new_key
from tests.rules.issuer import jwks, token

PAGE = (ROOT / "docs/production.md").read_text("utf-8")
*STEPS, FILE = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
PROBE_TOKEN = "the-token-of-the-probe"
TEN_MINUTES_PASS = "UPDATE idempotency_records SET deadline_at = deadline_at - interval '10 min'"


class Payments:
    """The API that the page describes. It charges for every POST."""

    def __init__(self):
        self.charges = []
        self.hangs_up = None  # "before" or "after" it charges

    async def __call__(self, exchange):
        if exchange.method == "GET":
            return self.search(exchange)
        if self.hangs_up != "before":
            reference, number = exchange.json["reference"], len(self.charges)
            self.charges.append({"id": number, "reference": reference, "status": "succeeded"})
        return await reset(exchange) if self.hangs_up else exchange.answer(201, self.charges[-1])

    def search(self, exchange):
        if exchange.header("Authorization") != f"Bearer {PROBE_TOKEN}":
            return exchange.answer(401)
        query = dict(parse_qsl(urlsplit(exchange.target).query))
        charges = self.charges if query["account"] == "shop-a" else []
        found = [each for each in charges if each["reference"] == query["reference"]]
        return exchange.answer(200, {"data": found})


def is_within(part, whole):
    if isinstance(part, dict):
        return all(name in whole and is_within(value, whole[name]) for name, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_within, part, whole))
    return part == whole


def test_the_complete_file_holds_every_step():
    read = YAML(typ="safe").load
    assert [is_within(read(step), read(FILE)) for step in STEPS] == [True] * 3


async def test_the_complete_file_replays_and_settles_doubts(
    backend, database_url, tmp_path, monkeypatch
):
    authority, api = Authority(tmp_path, "ca"), Payments()
    authority.issue("admin")
    backend.on("/keys", answer(200, jwks("one")))
    backend.on("/payments", api)
    monkeypatch.setenv("DATABASE_URL", database_url)
    monkeypatch.setenv("ENCRYPTION_KEY_1", new_key())
    monkeypatch.setenv("ALICE_TOKEN", TOKEN)
    monkeypatch.setenv("PROBE_TOKEN", PROBE_TOKEN)

    proxy, text = Proxy(backend.url, database_url), FILE
    for printed, real in {
        "0.0.0.0:8080": f"127.0.0.1:{proxy.port}",
        "0.0.0.0:8081": f"127.0.0.1:{proxy.admin_port}",
        "http://127.0.0.1:9000": backend.url,
        "https://id.example/keys": f"{backend.url}/keys",
        "/etc/tls": str(tmp_path),
    }.items():
        assert printed in text
        text = text.replace(printed, real)
    proxy.config_path.write_text(text)

    async def is_ready():
        assert proxy.process.poll() is None, proxy.log
        url, context = f"https://127.0.0.1:{proxy.admin_port}/readyz", authority.client_context()
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.ClientSession() as http, http.get(url, ssl=context) as response:
                return response.status == 200

    async def pay(order):
        """Each try has a new token."""
        fresh = token(iss="https://id.example", aud="payments", jti=new_key())
        return await proxy.pay(order, {"amount": 500, "reference": order}, caller=fresh)

    async def settled(order):
        reply = await pay(order)
        return reply.code != "outcome_unknown" and reply

    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(proxy.close)
        await proxy.start(ready=False)
        await eventually(is_ready)

        first, retry = await pay("A-1"), await pay("A-1")
        assert (first.status, retry.replayed, retry.body) == (201, True, first.body)

        api.hangs_up = "after"
        assert (await pay("A-2")).code == "upstream_failed"
        found = await eventually(lambda: settled("A-2"))
        assert (found.status, found.replayed, found.json) == (201, True, api.charges[1])

        api.hangs_up = "before"
        assert (await pay("A-3")).code == "upstream_failed"
        api.hangs_up = None
        assert (await pay("A-3")).code == "outcome_unknown"
        await sql(database_url, TEN_MINUTES_PASS)
        forwarded = await eventually(lambda: settled("A-3"))
        assert (forwarded.status, forwarded.replayed) == (201, False)

        assert [each["reference"] for each in api.charges] == ["A-1", "A-2", "A-3"]

        # The probe must have had its say before the alert wakes anybody.
        route = load(proxy.config_path).rules[0]
        alerts = (ROOT / "deploy/prometheus/alerts.yml").read_text("utf-8")
        [minutes] = re.findall(r"idempotency_in_doubt_oldest_seconds\) > (\d+) \* 60", alerts)
        assert route.policy.deadline_s + route.probe.absent_after < int(minutes) * 60
        assert f"fires when a doubt is {minutes} minutes" in PAGE
