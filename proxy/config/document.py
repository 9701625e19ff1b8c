"""Reads a YAML file as plain data that remembers its lines, or says why it is not valid YAML.

`${NAME}` and `${file:PATH}` are filled in.

Every scalar stays text until a field says what it is. So `off` and `007` are what was typed, and
a variable can hold a number but never add structure.
"""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from proxy.config.errors import ConfigError, Diagnostic, Location, Place
from proxy.fields.scalars import Text, read_small_file

# These are arbitrary, and far beyond any real configuration. Values and characters are counted with
# aliases expanded, since a few lines can stand for billions.
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000
_TOO_DEEP = f"expected at most {MAX_DEPTH} levels of nesting"

_CORE_TAG = "tag:yaml.org,2002:"
# This matches `$${`, `${NAME}`, `${NAME:-default}`, `${file:PATH}`, or a `${` that is none of them.
_INSIDE = r"(?:(?!\$\{)[^}])"
_VARIABLE = re.compile(
    rf"\$\$\{{|\$\{{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-({_INSIDE}*))?\}}|file:({_INSIDE}+)\}})?"
)

# The parser's messages quote the file, which may hold secrets, so quotations are removed.
_QUOTATION = re.compile(r""" ?(?:'(?!<[a-z ]+>')[^' ][^']{2,}'|"[^"]{3,}")""")
_HINTS = (
    (r"\t", "use spaces in place of tabs"),
    (r"[\[{][^\"']*\{", "inside [ ] or { }, put a value that holds braces in quotes"),
    (r"\b(header|query|cookie|body|auth): ", "a selector has no space after its colon"),
    (r"[:-] +[*&!@%`]", "put a value that starts with * & ! @ % or ` in quotes"),
)

_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000]"  # YAML takes these for letters.
_QUOTED_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|(?:^|[ \t])#.*""")
_MOST_LINES_NAMED = 5  # Enough to show a pattern.


class _Unreadable(Exception):
    """The file cannot be read any further. The arguments are the line and the reason."""


class Document:
    """A file's data, where each value came from, and the errors that have been found in it."""

    def __init__(self, path: Path | None, name: str = "command line") -> None:
        self.path = path or Path()
        self.data: dict[str, Any] = {}
        self.errors: list[Diagnostic] = []
        self.unfilled: set[Location] = set()  # Values with a variable that could not be read.
        self.invalid: set[Location] = set()  # Values that cannot be used, and all that hold one.
        self.files: list[Path] = []  # Other files that it names, readable or not.
        # Pydantic passes this to the validators of the fields that name a file.
        self.context: dict[str, Any] = {"folder": self.path.absolute().parent, "files": self.files}
        self._included: dict[Path, str] = {}
        self._places: dict[Location, Place] = {(): Place(str(path or name))}
        self._values = self._characters = 0
        self._content = b""
        try:
            if path:
                self._content = _read(path)
                root = _parse(self._content)
                self.data = self._convert(root, ()) if root else {}
        except _Unreadable as error:
            line, message = error.args
            raise self.exception([Diagnostic(Place(str(path), line), (), message)]) from None

    def exception(self, errors: list[Diagnostic]) -> ConfigError:
        """An exception for these errors, with any damage from pasting that may have caused them."""
        damage = islice(_paste_damage(self._content), _MOST_LINES_NAMED)
        causes = [Diagnostic(Place(str(self.path), line), (), message) for line, message in damage]
        return ConfigError([*causes, *errors], self.files)

    def override(self, location: tuple[str, ...], value: str, source: str) -> None:
        """Puts a flag's or a variable's value in place of the file's."""
        *sections, name = location
        fields = self.data
        for section in sections:
            if fields.get(section) is None:
                fields[section] = {}
            fields = fields[section]
            if not isinstance(fields, dict):
                return  # Validation will report this section.
        fields[name] = value
        self._places[location] = Place(source)
        if location in self.unfilled:
            self.unfilled.remove(location)
            self.invalid.discard(location)
            self.errors = [each for each in self.errors if each.location != location]

    def mark_invalid(self, location: Location) -> None:
        self.invalid.update(location[: length + 1] for length in range(len(location)))

    def as_written(self, location: Location) -> Location:
        """Drops the index that pydantic adds where a single value was written for a list."""
        written: Location = ()
        for part in location:
            if part != 0 or (*written, part) in self._places:
                written = (*written, part)
        return written

    def place(self, location: Location) -> Place:
        """A field's place or, if it is absent, that of what should hold it."""
        while location not in self._places:
            location = location[:-1]
        return self._places[location]

    def diagnostic(self, location: Location, message: str) -> Diagnostic:
        place = self.place(location)
        is_flag = location in self._places and not place.line
        return Diagnostic(place, () if is_flag else location, message)

    def _report(self, node: Node, location: Location, message: str) -> None:
        if not (location and is_for_anchors(str(location[0]))):
            self.errors.append(Diagnostic(Place(str(self.path), _line(node)), location, message))

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH:
            raise _Unreadable(_line(node), _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} names and values, and {MAX_CHARACTERS:,} characters"
            raise _Unreadable(_line(node), f"expected at most {limit}, with aliases expanded")

    def _convert(self, node: Node, location: Location) -> Any:
        def child(name: str | int, start: Node, value: Node) -> Any:
            self._places[*location, name] = Place(str(self.path), _line(start))
            return self._convert(value, (*location, name))

        self._count(node, len(location))
        kind = str(node.tag).removeprefix(_CORE_TAG)
        if kind not in ("str", "int", "float", "bool", "null", "map", "seq", "timestamp", "value"):
            self._report(node, location, "expected no YAML tag; quote a value that starts with !")
        if isinstance(node, MappingNode):
            pairs = self._pairs(node, location, len(location))
            return {name: child(name, key, value) for name, (key, value) in pairs.items()}
        if isinstance(node, SequenceNode):
            return [child(index, item, item) for index, item in enumerate(node.value)]
        if kind == "null":
            return None
        is_plain = isinstance(node, ScalarNode) and not node.style
        if is_plain and re.search(f"{_ODD_SPACE}#", node.value):
            self._report(node, location, "a comment has become part of this value")
        return Text.of(self._substitute(node, location), node.value, kind)

    def _pairs(self, node: Node, location: Location, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's own fields, then those that `<<` merges in, the earliest source winning."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, ScalarNode):
                self._report(key, location, "expected a name; quote a value that starts with {")
            elif key.tag == f"{_CORE_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    self._count(source, depth + 1)
                    if not isinstance(source, MappingNode):
                        self._report(key, location, "expected <<: *name, an alias of some fields")
                        continue
                    for name, pair in self._pairs(source, location, depth + 1).items():
                        merged.setdefault(name, pair)
            elif key.value in own:
                first = _line(own[key.value][0])
                message = f"repeated; expected it once, and it is already on line {first}"
                self._report(key, (*location, key.value), message)
            else:
                own[key.value] = (key, value)
        return merged | own

    def _substitute(self, node: Node, location: Location) -> str:
        def filled_in(found: re.Match[str]) -> str:
            try:
                return self._value_of(found)
            except ValueError as error:
                self._report(node, location, str(error))
                self.unfilled.add(location)
                self.mark_invalid(location)
                return found[0]

        text = _VARIABLE.sub(filled_in, node.value)
        self._characters += max(0, len(text) - len(node.value))
        if re.search(r"[\x00\ud800-\udfff]", text):
            self._report(node, location, "expected UTF-8 text with no NUL character")
        return text

    def _value_of(self, variable: re.Match[str]) -> str:
        name, default, file = variable.groups()
        if variable[0] == "$${":
            return "${"
        if file is not None:
            return self._include(file.strip())
        if name is None:
            forms = "${NAME}, ${NAME:-default} or ${file:PATH}"
            raise ValueError(f"expected {forms}; write $${{ for a plain ${{")
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            fix = f"set it, or write ${{{name}:-default}}"
            raise ValueError(f"the variable {name} is not set; {fix}")
        return os.environ[name]

    def _include(self, name: str) -> str:
        """Read once, so that a rotation cannot give two values. No error quotes the text."""
        path = self.path.absolute().parent / name
        if path not in self._included:
            self.files.append(path)
            try:
                self._included[path] = read_small_file(path).decode("utf-8-sig")
            except UnicodeDecodeError:
                raise ValueError(f"the file {name} is not text; save it as UTF-8") from None
            except ValueError as error:
                raise ValueError(f"the file {name} {error}") from None
        return re.sub(r"\r?\n\Z", "", self._included[path])


def is_for_anchors(top_level_name: str) -> bool:
    """As in Docker Compose, such a field only holds YAML anchors, and is otherwise ignored."""
    return top_level_name.startswith("x-")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _read(path: Path) -> bytes:
    try:
        content = read_small_file(path)
    except ValueError as error:
        raise _Unreadable(0, f"{error}; give --config a readable YAML file") from None
    # A reload can meet a file that is being rewritten, and must not take it for one with no rules.
    if not content:
        message = "the file is empty; expected fields such as upstream.url, or no --config at all"
        raise _Unreadable(0, message)
    return content


def _parse(content: bytes) -> Node | None:
    """The file's one document; None if it holds only comments."""
    yaml = YAML(typ="safe", pure=True)
    yaml.composer.warn_double_anchors = False
    try:
        documents: list[Node] = list(yaml.compose_all(content))
    except ReaderError as error:
        message = "expected text with no control characters; save the file as UTF-8"
        raise _Unreadable(content.count(b"\n", 0, error.position) + 1, message) from None
    except MarkedYAMLError as error:
        raise _Unreadable(error.problem_mark.line + 1, _describe(error, content)) from None
    except RecursionError:
        raise _Unreadable(yaml.reader.line + 1, _TOO_DEEP) from None
    except (AssertionError, OverflowError, ValueError):
        message = "not valid YAML: a \\ escape or a %YAML version is out of range"
        raise _Unreadable(yaml.reader.line + 1, message) from None
    nodes = [each for each in documents if each.value != ""]  # A final --- starts an empty one.
    if len(nodes) > 1:
        message = "expected one YAML document, but a second starts here; remove the --- above"
        raise _Unreadable(_line(nodes[1]), message)
    if nodes and not isinstance(nodes[0], MappingNode):
        message = "expected fields such as upstream: and routes:, each at the start of a line"
        raise _Unreadable(_line(nodes[0]), message)
    return nodes[0] if nodes else None


def _describe(error: MarkedYAMLError, content: bytes) -> str:
    message = f"not valid YAML: {_QUOTATION.sub('', error.problem)}"
    line = error.problem_mark.line
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    text = b"".join(content.splitlines()[line : line + 1]).decode(errors="replace")
    hints = (hint for pattern, hint in _HINTS if re.search(pattern, text[:500]))
    return f"{message}; {next(hints, 'check the indentation, quotes and brackets')}"


def _paste_damage(content: bytes) -> Iterator[tuple[int, str]]:
    """Finds code fences and odd spaces, which cause puzzling errors on other lines."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.lstrip().startswith(("```", "~~~")):
            yield number, "this line is a Markdown code fence, not YAML; remove it"
        elif odd := re.search(_ODD_SPACE, _QUOTED_OR_COMMENT.sub("", line)):
            what = f"this line has a no-break space or its like (U+{ord(odd[0]):04X})"
            yield number, f"{what}, which YAML does not take for a space; type plain spaces"
