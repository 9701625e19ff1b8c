"""Reads a YAML file as plain data that remembers its lines, or says why it is not valid YAML.

`${NAME}` and `${file:PATH}` are filled in.

Every scalar stays text until a field says what it is. So `off` and `007` are what was typed, and
a variable can hold a number but never add structure.
"""

import codecs
import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from proxy.config.errors import ConfigError, Diagnostic, Location, Place
from proxy.fields.scalars import Text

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


# Both are arbitrary, and counted with aliases expanded: a few lines can stand for billions.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

_CORE_TAG = "tag:yaml.org,2002:"
# This matches `$${`, `${NAME}`, `${NAME:-default}`, `${file:PATH}`, or a `${` that is none of them.
_INSIDE = r"(?:(?!\$\{)[^}])"
_VARIABLE = re.compile(
    rf"\$\$\{{|\$\{{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-({_INSIDE}*))?\}}|file:({_INSIDE}+)\}})?"
)


class Document:
    """A file's data, where each value came from, and the errors that have been found in it."""

    def __init__(self, path: Path | None, name: str = "command line") -> None:
        self.path = path or Path()
        self.errors: list[Diagnostic] = []
        self.unfilled: set[Location] = set()  # Values with a variable that could not be read.
        self.invalid: set[Location] = set()  # Values that their field does not accept.
        self.files: list[Path] = []  # Other files that it names, readable or not.
        self._included: dict[Path, str] = {}
        self._places: dict[Location, Place] = {(): Place(str(path or name))}
        self._values = self._characters = 0
        self._content = read(path) if path else b""
        try:
            self.data: dict[str, Any] = self._fields() if path else {}
        except ConfigError as error:
            raise self.exception(error.diagnostics) from None

    def _fields(self) -> Any:
        node = parse(self.path, self._content)
        if node is not None and not isinstance(node, MappingNode):
            message = "expected fields such as upstream: and routes:, each at the start of a line"
            raise file_error(self.path, node.start_mark.line + 1, message)
        return self._convert(node, (), 0) if node else {}

    def exception(self, errors: list[Diagnostic]) -> ConfigError:
        """An exception for these errors, with any damage from pasting that may have caused them."""
        return ConfigError([*paste_damage(self.path, self._content), *errors], self.files)

    @property
    def context(self) -> dict[str, Any]:
        """What pydantic passes to the validators of fields that name a file."""
        return {"folder": self.path.absolute().parent, "files": self.files}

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
            self.errors = [each for each in self.errors if each.location != location]

    def drop(self, name: str) -> None:
        del self.data[name]
        self.errors = [each for each in self.errors if each.location[:1] != (name,)]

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

    def _at(self, node: Node) -> Place:
        return Place(str(self.path), node.start_mark.line + 1)

    def _report(self, node: Node, location: Location, message: str) -> None:
        self.errors.append(Diagnostic(self._at(node), location, message))

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH:
            raise file_error(self.path, self._at(node).line, TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} names and values, and {MAX_CHARACTERS:,} characters"
            message = f"expected at most {limit}, with aliases expanded"
            raise file_error(self.path, self._at(node).line, message)

    def _convert(self, node: Node, location: Location, depth: int) -> Any:
        self._count(node, depth)
        kind = str(node.tag).removeprefix(_CORE_TAG)
        if kind not in ("str", "int", "float", "bool", "null", "map", "seq", "timestamp", "value"):
            self._report(node, location, "expected no YAML tag; quote a value that starts with !")
        children: list[tuple[Any, Node, Node]]
        if isinstance(node, MappingNode):
            children = [(name, *pair) for name, pair in self._pairs(node, location, depth).items()]
        elif isinstance(node, SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        elif kind == "null":
            return None
        else:
            is_plain = isinstance(node, ScalarNode) and not node.style
            if is_plain and re.search(f"{ODD_SPACE}#", node.value):
                self._report(node, location, "a comment has become part of this value")
            return Text.of(self._substitute(node, location), node.value, kind)
        converted = {}
        for name, start, child in children:
            self._places[(*location, name)] = self._at(start)
            converted[name] = self._convert(child, (*location, name), depth + 1)
        return converted if isinstance(node, MappingNode) else list(converted.values())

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
                first = self._at(own[key.value][0]).line
                message = f"repeated; expected it once, and it is already on line {first}"
                self._report(key, (*location, key.value), message)
            else:
                own[key.value] = (key, value)
        return merged | own

    def _substitute(self, node: Node, location: Location) -> str:
        def value_of(found: re.Match[str]) -> str:
            name, default, file = found.groups()
            if found[0] == "$${":
                return "${"
            if file is not None:
                try:
                    return self._include(file.strip())
                except ValueError as error:
                    message = f"the file {file} {error}"
            elif name is None:
                forms = "${NAME}, ${NAME:-default} or ${file:PATH}"
                message = f"expected {forms}; write $${{ for a plain ${{"
            elif default is not None:
                return os.environ.get(name) or default
            elif name in os.environ:
                return os.environ[name]
            else:
                message = f"the variable {name} is not set; set it, or write ${{{name}:-default}}"
            self._report(node, location, message)
            self.unfilled.add(location)
            return found[0]

        text = _VARIABLE.sub(value_of, node.value)
        self._characters += max(0, len(text) - len(node.value))
        if re.search(r"[\x00\ud800-\udfff]", text):
            self._report(node, location, "expected UTF-8 text with no NUL character")
        return text

    def _include(self, name: str) -> str:
        """Read once, so that a rotation cannot give two values. No error quotes the text."""
        path = self.path.absolute().parent / name
        if path not in self._included:
            self.files.append(path)
            self._included[path] = _text_of(path)
        return self._included[path]


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"is over {MAX_FILE_BYTES >> 20} MiB")
        return re.sub(r"\r?\n\Z", "", content.decode("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError("is not text; save it as UTF-8") from None
