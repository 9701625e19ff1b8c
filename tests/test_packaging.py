"""What a user installs works outside the checkout, with only the pinned run-time requirements.

Those are linked in from this environment, so that nothing is downloaded.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.rig import run

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-deps"]


def pins(name):
    lines = (ROOT / name).read_text().splitlines()
    listed = [Requirement(line) for line in lines if not line.startswith("#")]
    return {pin for pin in listed if pin.marker is None or pin.marker.evaluate()}


def make_environment(folder, requirements="requirements.txt"):
    """A virtual environment with those requirements and no more."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for pin in pins(requirements):
        installed = metadata.distribution(pin.name)
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(installed.locate_file(name))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built as `pip install git+…` builds it, from a commit of the working tree."""
    folder = tmp_path_factory.mktemp("packaging")
    source = folder / "source"
    subprocess.run(["git", "init", "--quiet", "--bare", source], check=True)
    git = ["git", "--git-dir", source, "--work-tree", ROOT]
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    subprocess.run([*git, *author, "commit", "--no-gpg-sign", "-qm", "Snapshot"], check=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", folder, f"git+{source.as_uri()}"], check=True)
    return next(folder.glob("*.whl"))


def test_the_tests_run_on_the_versions_that_ship():
    def versions(name):
        return {(pin.name, pin.specifier) for pin in pins(name)}

    assert versions("requirements.txt") <= versions("requirements-test.txt")


@pytest.mark.parametrize("name", ["bench", "citus", "drill"])
def test_a_script_installs_all_that_it_imports(name, tmp_path):
    script, setup = ((ROOT / "scripts" / each).read_text() for each in (name, "setup"))
    [option] = re.findall(r"^scripts/setup ?(.*)$", script, re.MULTILINE)
    [module] = re.findall(r"python -m (\S+)", script)
    cases = re.findall(r'^ +(.*)\) requirements="(.*)"', setup, re.MULTILINE)
    [requirements] = [file for case, file in cases if option in case.strip('"').split(" | ")]
    make_environment(tmp_path, requirements)
    subprocess.run([tmp_path / "bin" / "python", "-m", module, "--help"], check=True, cwd=ROOT)


def test_the_wheel_holds_the_package_presets_and_migrations(wheel):
    places = {"proxy": "proxy", "migrations": "proxy/migrations", "config/presets": "proxy/presets"}
    expected = {
        f"{place}/{path.relative_to(ROOT / source)}"
        for source, place in places.items()
        for path in (ROOT / source).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_dockerfile_copies_all_that_the_wheel_needs(wheel, tmp_path):
    lines = re.findall(r"^COPY ([^-].*) (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    let_through = (ROOT / ".dockerignore").read_text().splitlines()
    for sources, destination in lines:
        for source in sources.split():
            assert f"!{source}" in let_through
            copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, tmp_path / destination)
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path / "dist", tmp_path], check=True)
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(tmp_path / "dist" / wheel.name) as built:
        assert built.namelist() == whole.namelist()


async def test_the_installed_command_works(wheel, start, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    make_environment(folder / "venv")
    scripts = folder / "venv" / "bin"
    # With no index, pip succeeds only if the pins satisfy what the wheel requires.
    install = ["--python", scripts / "python", "install", "--no-index", "--no-compile", wheel]
    subprocess.run([*PIP, *install], check=True)
    command = shutil.which("idempotency-proxy", path=scripts)

    proxy = await start(command=command, preset="spolly")
    replies = [await proxy.pay("key", path="/v1/payments") for _ in range(2)]
    assert [(reply.status, reply.replayed) for reply in replies] == [(201, False), (201, True)]
    page = (await proxy.api("GET", "/")).body.decode()
    files = re.findall(r'(?:src|href)="/?([\w/-]+\.(?:js|css))"', page)
    assert {(await proxy.api("GET", f"/{name}")).status for name in files} == {200}

    tour = await run("demo", "--exit", command=command, timeout=90)
    assert tour.returncode == 0, tour.stdout + tour.stderr
    assert "outcome_unknown" in tour.stdout
