"""The tutorial's commands, word for word but for ports, on a wheel outside the checkout."""

import contextlib
import os
import re
import signal
import subprocess

from tests.rig import eventually, free_port
from tests.rig.proxy import environment
from tests.test_packaging import PIP, ROOT, make_environment, wheel  # noqa: F401

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
END_OF_STEP = "=== end of step ==="


def steps():
    """Each block of commands, with the lines that the page says it prints."""
    found = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", TUTORIAL, re.DOTALL)
    return [(commands, shown.splitlines()) for commands, shown in found]


async def test_the_tutorial_does_what_it_says(wheel, folder):  # noqa: F811
    make_environment(folder / "venv")
    scripts = folder / "venv/bin"
    install = ["--python", scripts / "python", "install", "--no-index", wheel]
    subprocess.run([*PIP, *install], check=True)
    script = "".join(f"{commands}echo {END_OF_STEP}\n" for commands, _ in steps())
    ports = {port: str(free_port()) for port in ("9000", "8080", "8081")}
    script = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda found: ports[found[0]], script)
    env = environment({"PATH": f"{scripts}:{os.environ['PATH']}", "TMPDIR": str(folder)})
    env.pop("PYTHONPATH", None)

    with (folder / "output").open("w") as output:
        shell = subprocess.Popen(
            ["sh", "-ec", script], cwd=folder, env=env, stdout=output, start_new_session=True
        )
    try:
        await eventually(lambda: shell.poll() is not None, timeout=180)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        print(printed := (folder / "output").read_text())
    assert shell.returncode == 0
    for (_, shown), part in zip(steps(), printed.split(END_OF_STEP)[:-1], strict=True):
        lines = iter(part.splitlines())
        assert [line for line in shown if line not in lines] == []  # and in this order
