"""YAML as plain data that remembers its lines, with `${NAME}` and `${file:PATH}` filled in.

Every scalar stays text until a field says what it is. So `off` and `007` are what was typed, and
a variable can hold a number but never add structure.
"""

import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from proxy.config.faults import ConfigError, Diagnostic, Location, Place
from proxy.config.syntax import (
    MAX_DEPTH,
    MAX_FILE_BYTES,
    ODD_SPACE,
    TOO_DEEP,
    file_error,
    parse,
    paste_damage,
    read,
)
from proxy.fields.scalars import Text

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
            raise self.exception(error.faults) from None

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
