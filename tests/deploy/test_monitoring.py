"""The alerts and the dashboard, against a real Prometheus that scrapes a real proxy."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import uuid
from urllib.parse import urlencode

import jwt
from ruamel.yaml import YAML

from tests.rig import answer, eventually, free_port, request, reset, run
from tests.rig.production import ROOT

PROMETHEUS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
[ALERTS] = [group["rules"] for group in YAML().load(PROMETHEUS / "alerts.yml")["groups"]]
UNKNOWN_TOKEN = jwt.encode({"sub": "shop"}, "s" * 32, headers={"kid": "unknown"})
VARIABLES = {
    "$job": "any-name",
    "$route": ".*",
    "$__rate_interval": "1m",
    "$__range": "1h",
}


@contextlib.asynccontextmanager
async def prometheus(folder, target):
    """The shipped configuration with another target and pace. Gives a function that queries."""
    shutil.copy(PROMETHEUS / "alerts.yml", folder)
    text = (PROMETHEUS / "prometheus.yml").read_text().replace("proxy:8081", target)
    text = text.replace("job_name: idempotency-proxy", f"job_name: {VARIABLES['$job']}")
    (folder / "prometheus.yml").write_text(text.replace("interval: 5s", "interval: 1s"))
    port = free_port()

    async def query(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        with contextlib.suppress(ConnectionRefusedError):
            reply = await request(port, "GET", "/api/v1/query?" + urlencode({"query": expression}))
            if reply.status != 503:  # still starting
                assert reply.status == 200, reply.body
                found = [(s["metric"], float(s["value"][1])) for s in reply.json["data"]["result"]]
                return [(labels, value) for labels, value in found if not math.isnan(value)]
        return []

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(
        [*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder
    ) as server:
        try:
            yield query
        finally:
            server.kill()


async def test_every_alert_fires_when_it_should():
    result = await run("test", "rules", PROMETHEUS / "alerts.test.yml", command="promtool")
    assert result.returncode == 0, result.stdout + result.stderr
    fired = {
        check["alertname"]
        for test in YAML().load(PROMETHEUS / "alerts.test.yml")["tests"]
        for check in test["alert_rule_test"]
        if check.get("exp_alerts")
    }
    assert fired == {alert["alert"] for alert in ALERTS}


def test_every_alert_links_to_a_heading():
    for alert in ALERTS:
        page, _, anchor = alert["annotations"]["runbook"].partition("#")
        headings = re.findall(r"^#+ (.+)", (ROOT / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


async def test_every_query_returns_data(start, backend, tmp_path):
    routes = [
        {"name": "payments", "path": "/payments"},
        {"name": "probed", "path": "/probed", "probe": {"path": "/status/{attempt}"}},
        {"name": "trial", "path": "/trial", "mode": "shadow"},
        {"name": "signed", "path": "/signed", "jwt": {"jwks_url": f"{backend.url}/keys"}},
    ]
    notify = [{"url": f"{backend.url}/hooks", "secret": "whsec_" + "a" * 32}]
    proxy = await start(routes=routes, notify=notify, workers=2)
    backend.on("/probed", reset)
    backend.on("/status", answer(404))

    async def traffic():
        for path in ("/payments", "/probed", "/trial", "/unguarded") * 2:
            await proxy.pay(path, path=path)
        await proxy.pay(str(uuid.uuid4()))
        await proxy.pay("k", path="/signed", caller=UNKNOWN_TOKEN)

    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    metrics = {name for alert in ALERTS for name in re.findall(r"idempotency_\w+", alert["expr"])}
    async with prometheus(tmp_path, f"127.0.0.1:{proxy.admin_port}") as query:
        for expression in (*panels, *metrics):

            async def has_data(expression=expression):
                return await query(expression) or await traffic()

            try:
                await eventually(has_data)
            except AssertionError as error:
                raise AssertionError(f"no data for {expression}") from error

        by_title = {panel["title"]: panel["targets"][0]["expr"] for panel in DASHBOARD["panels"]}
        assert await query(by_title["In doubt"]) == [({}, 1)]
        [(labels, count)] = await query(by_title["Shadow mode: duplicates by route"])
        assert labels == {"route": "trial"} and count > 0
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert {label in labels for labels, _ in await query(series)} == {True}
