"""The deployment files agree with the product, and with each other."""

import json
import re
import sys
from importlib.metadata import version

from ruamel.yaml import YAML

from proxy.config import load
from tests.rig import run
from tests.rig.production import ROOT, new_key

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
IMAGE_VARIABLES = dict(re.findall(r"(IDEMPOTENCY_PROXY_\w+)=(\S+)", DOCKERFILE))


def read(path):
    return YAML(typ="safe").load(ROOT / path)


def settings_in_image(path, variables, monkeypatch):
    for name, value in (IMAGE_VARIABLES | variables).items():
        monkeypatch.setenv(name, value)
    settings = load(path)
    assert settings.warnings == ()
    return settings


def test_the_pod_lets_the_proxy_drain_and_stays_in_service(tmp_path, monkeypatch):
    pod = read("deploy/kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    (tmp_path / "proxy.yaml").write_text(
        read("deploy/kubernetes/configmap.yaml")["data"]["proxy.yaml"]
    )
    secret = {
        "DATABASE_URL": "postgres://db",
        "ADMIN_TOKEN": "t" * 16,
        "ENCRYPTION_KEY_1": new_key(),
    }
    variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    settings = settings_in_image(tmp_path / "proxy.yaml", secret | variables, monkeypatch)

    # Native sidecars stop last, and it is the backend that must.
    [backend], [proxy] = pod["initContainers"], pod["containers"]
    assert (backend["name"], backend["restartPolicy"]) == ("backend", "Always")
    assert settings.upstream.url == f"http://{backend['command'][-1]}"
    sleep_s = proxy["lifecycle"]["preStop"]["sleep"]["seconds"]
    needed_s = sleep_s + settings.drain + 2 * settings.database.timeout
    assert pod["terminationGracePeriodSeconds"] > needed_s

    for probe in ("readinessProbe", "livenessProbe"):
        assert proxy[probe]["httpGet"] == {"path": "/healthz", "port": "admin"}
    ports = {port["name"]: ("::", port["containerPort"]) for port in proxy["ports"]}
    assert ports == {"http": settings.listen, "admin": settings.admin.listen}


def test_the_manifests_name_this_release():
    [image] = read("deploy/kubernetes/kustomization.yaml")["images"]
    [job] = read("deploy/kubernetes/migrate.yaml")["spec"]["template"]["spec"]["containers"]
    assert job["image"] == f"{image['newName']}:{image['newTag']}"
    assert image["newTag"] == version("idempotency-proxy")


def test_compose_is_private_and_its_files_fit(monkeypatch):
    services = read("docker-compose.yml")["services"]
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        sources = [volume.partition(":")[0] for volume in service.get("volumes", ())]
        assert all((ROOT / source).exists() for source in sources if source.startswith("."))

    variables = {
        name: re.sub(r"\$\{\w+:-(.*)\}", r"\1", value)
        for name, value in services["proxy"]["environment"].items()
    }
    settings = settings_in_image(ROOT / "deploy/compose/proxy.yaml", variables, monkeypatch)
    assert int(services["proxy"]["stop_grace_period"].removesuffix("m")) * 60 > settings.drain
    [job] = read("deploy/prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"proxy:{settings.admin.listen.port}"]}]


async def test_the_images_health_check_follows_the_process_and_not_the_database(start, link):
    proxy = await start(database={"url": link.url})
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .*?CMD (.+)", DOCKERFILE, re.MULTILINE)[1])

    async def status():
        variables = {"IDEMPOTENCY_PROXY_ADMIN_LISTEN": f"0.0.0.0:{proxy.admin_port}"}
        return (await run(*arguments, command=sys.executable, env=variables)).returncode

    await link.cut()
    assert await status() == 0
    assert (await proxy.request("GET", "/unguarded")).status == 201
    await proxy.kill()
    assert await status() == 1
    await link.mend()
