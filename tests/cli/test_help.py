"""Each command's help has an example that parses, and shells can complete the commands."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from typer.main import get_command

from proxy.cli import app
from tests.rig import COMMAND
from tests.rig.proxy import environment


def commands(command, *words):
    yield words, command
    for name in list(getattr(command, "commands", ())):
        _, child, _ = command.resolve_command(typer.Context(command), [name])
        yield from commands(child, *words, name)


COMMANDS = dict(commands(get_command(app)))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_has_an_example_with_flags_that_exist(words):
    shown = f"{COMMANDS[words].help}\n{COMMANDS[words].epilog or ''}"
    example = shlex.split(shown.partition("Example:")[2].rpartition(" | ")[2])
    example = example[example[0] == "idempotency-proxy" :]
    assert tuple(example[: len(words)]) == words
    named = max((each for each in COMMANDS if tuple(example[: len(each)]) == each), key=len)
    options = [each for each in COMMANDS[named].params if each.opts[0].startswith("--")]
    flags = {word for word in example if word.startswith("--")}
    assert flags <= {flag for each in options for flag in each.opts}
    assert {each.opts[0] for each in options if each.required} <= flags


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(idempotency-proxy --show-completion)"
        function=$(complete -p idempotency-proxy | grep -o '_[a-z_]*completion')
        COMP_WORDS=(idempotency-proxy ver); COMP_CWORD=1
        $function idempotency-proxy; echo "${COMPREPLY[@]}"
        COMP_WORDS=(idempotency-proxy init --open); COMP_CWORD=2
        $function idempotency-proxy; echo "${COMPREPLY[@]}"
        COMP_WORDS=(idempotency-proxy rec); COMP_CWORD=1
        $function idempotency-proxy; echo "${COMPREPLY[@]}"
        COMP_WORDS=(idempotency-proxy records sett); COMP_CWORD=2
        $function idempotency-proxy; echo "${COMPREPLY[@]}"
    """
    env = environment()
    env["PATH"] = f"{Path(COMMAND).parent}:{env['PATH']}"
    shown = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    assert shown.split() == ["verify", "--openapi", "records", "settle"]


def output_and_imports(*arguments):
    env = environment({"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"})
    result = subprocess.run(
        [COMMAND, *arguments], env=env, text=True, capture_output=True, check=True
    )
    return result.stdout, set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.M))


def test_help_lists_every_command_with_its_summary():
    shown, _ = output_and_imports("--help")
    for words, command in COMMANDS.items():
        if len(words) == 1:
            assert re.search(rf"{words[0]} +{re.escape(command.help.splitlines()[0])}", shown)


@pytest.mark.parametrize("arguments", ["--version", "--help", "serve --help"])
def test_no_implementation_is_imported_until_a_command_runs(arguments):
    _, imported = output_and_imports(*arguments.split())
    ours = {name for name in imported if name.startswith("proxy.")}
    assert ours == {"proxy.cli", "proxy.cli.commands", "proxy.cli.options", "proxy.errors"}
    assert not imported & {"aiohttp", "asyncpg", "yaml"}


def test_records_imports_no_other_command():
    _, imported = output_and_imports("records", "list", "--help")
    assert "proxy.cli.records" in imported
    assert not imported & {"proxy.app", "proxy.demo", "proxy.doctor", "proxy.onboarding"}
    assert not imported & {"aiohttp", "proxy.doubts.reports"}
