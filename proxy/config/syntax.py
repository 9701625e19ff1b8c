"""Parses a file into YAML nodes, or says in plain words why it is not valid YAML."""

import codecs
import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from proxy.config.faults import ConfigError, Diagnostic, Place

# Both are arbitrary, and far beyond any real configuration.
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
TOO_DEEP = f"expected at most {MAX_DEPTH} levels of nesting"

# The parser's messages quote the file, which may hold secrets, so quotations are removed.
_QUOTATION = re.compile(r""" ?(?:'(?!<[a-z ]+>')[^' ][^']{2,}'|"[^"]{3,}")""")
_HINTS = (
    (r"\t", "use spaces in place of tabs"),
    (r"[\[{][^\"']*\{", "inside [ ] or { }, put a value that holds braces in quotes"),
    (r"\b(header|query|cookie|body|auth): ", "a selector has no space after its colon"),
    (r"[:-] +[*&!@%`]", "put a value that starts with * & ! @ % or ` in quotes"),
)

ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000]"  # YAML takes these for letters.
_QUOTED_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|(?:^|[ \t])#.*""")
_MOST_LINES_NAMED = 5  # Enough to show a pattern.


def file_error(path: Path, line: int, message: str) -> ConfigError:
    return ConfigError([Diagnostic(Place(str(path), line), (), message)])


def paste_damage(path: Path, content: bytes) -> list[Diagnostic]:
    """Finds code fences and odd spaces, which cause puzzling errors on other lines."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    errors = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.lstrip().startswith(("```", "~~~")):
            message = "this line is a Markdown code fence, not YAML; remove it"
        elif odd := re.search(ODD_SPACE, line) and re.search(
            ODD_SPACE, _QUOTED_OR_COMMENT.sub("", line)
        ):
            message = (
                f"this line has a no-break space or its like (U+{ord(odd[0]):04X}), which YAML "
                "does not take for a space; type plain spaces"
            )
        else:
            continue
        errors.append(Diagnostic(Place(str(path), number), (), message))
    return errors[:_MOST_LINES_NAMED]


def parse(path: Path, content: bytes) -> Node | None:
    """The file's one document; None if it holds only comments."""
    yaml = YAML(typ="safe", pure=True)
    yaml.composer.warn_double_anchors = False
    try:
        nodes: list[Node] = [
            node
            for node in yaml.compose_all(content)
            if not isinstance(node, ScalarNode) or node.value
        ]
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        message = "expected text with no control characters; save the file as UTF-8"
        raise file_error(path, line, message) from None
    except MarkedYAMLError as error:
        raise file_error(path, error.problem_mark.line + 1, _describe(error, content)) from None
    except RecursionError:
        raise file_error(path, yaml.reader.line + 1, TOO_DEEP) from None
    except (AssertionError, OverflowError, ValueError):
        message = "not valid YAML: a \\ escape or a %YAML version is out of range"
        raise file_error(path, yaml.reader.line + 1, message) from None
    if len(nodes) > 1:
        message = "expected one YAML document, but a second starts here; remove the --- above"
        raise file_error(path, nodes[1].start_mark.line + 1, message)
    return nodes[0] if nodes else None


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"cannot be read ({error.strerror}); give --config a readable YAML file"
        raise file_error(path, 0, message) from None
    # A reload can meet a file that is being rewritten, and must not take it for one with no rules.
    if not content:
        message = "the file is empty; expected fields such as upstream.url, or no --config at all"
        raise file_error(path, 0, message)
    if len(content) > MAX_FILE_BYTES:
        raise file_error(path, 0, f"expected a file of at most {MAX_FILE_BYTES >> 20} MiB")
    return content


def _describe(error: MarkedYAMLError, content: bytes) -> str:
    message = f"not valid YAML: {_QUOTATION.sub('', error.problem)}"
    line = error.problem_mark.line
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    text = b"".join(content.splitlines()[line : line + 1]).decode(errors="replace")
    hints = (hint for pattern, hint in _HINTS if re.search(pattern, text[:500]))
    return f"{message}; {next(hints, 'check the indentation, quotes and brackets')}"
