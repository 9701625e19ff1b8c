"""What the import contracts cannot say about the source's layout."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.glob("proxy/**/*.py")
}


def importers(is_wanted):
    def names(node):
        if isinstance(node, ast.Import):
            return [each.name for each in node.names]
        return [node.module or ""] if isinstance(node, ast.ImportFrom) else []

    return {
        path
        for path, tree in MODULES.items()
        if any(is_wanted(name) for node in ast.walk(tree) for name in names(node))
    }


def test_all_logging_goes_one_way():
    found = importers(lambda name: name.partition(".")[0] in ("logging", "structlog"))
    assert found == {"proxy/telemetry/logs.py"}
