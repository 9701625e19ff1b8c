"""One digest for all spellings of an XML document. It is part of the stored format.

As in Canonical XML, the encoding, comments, quotes, escapes, CDATA, the order of attributes and the
form of an empty element do not count. Nor do white space between elements, and the prefix that
stands for a namespace. Each tag, attribute and text is hashed as a mark and its parts. A NUL, which
XML cannot hold, follows each of these.

Expat parses, and no tree is built. A DTD is refused where it starts, so no entity is ever defined
or fetched. Namespaces are resolved here, because Expat would copy a namespace's whole name for each
use of it, and a small document could so take gigabytes.
"""

import re
from dataclasses import dataclass
from hashlib import sha256
from typing import NoReturn
from xml.parsers import expat

from proxy.bodies.forms import Unreadable

# XML past these bounds is compared by its bytes. They are arbitrary, but records depend on them.
MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 100

_MALFORMED = "it is not well-formed XML"
_SPACE = " \t\r\n"
# Python would look any other name up among its codecs, and remember each one that a caller tried.
_ENCODING = re.compile(r"utf-8|utf-16(?:[bl]e)?|us-ascii|iso-8859-\d\d?|windows-125\d", re.I | re.A)


def read(
    content: bytes, charset: str | None, wanted: tuple[str, ...], ignored: tuple[str, ...]
) -> tuple[bytes, dict[str, list[str]]]:
    """The digest, less the ignored elements; and the text of the elements at each wanted path."""
    if len(content) > MAX_BYTES:
        raise Unreadable(f"its XML is over {MAX_BYTES} bytes")
    reader = _Reader(wanted, ignored)
    parser = expat.ParserCreate(charset if _ENCODING.fullmatch(charset or "") else None)
    parser.buffer_text = True
    parser.XmlDeclHandler = _check_declaration
    parser.StartDoctypeDeclHandler = _refuse_dtd
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.CharacterDataHandler = reader.pending_text.append
    parser.ProcessingInstructionHandler = reader.instruction
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError):  # The second is for an encoding that does not exist.
        raise Unreadable(_MALFORMED) from None
    return reader.digest.digest(), reader.found


def _check_declaration(_version: str, encoding: str | None, _standalone: int) -> None:
    if encoding and not _ENCODING.fullmatch(encoding):
        raise Unreadable("its XML is in an encoding that the proxy does not read")


def _refuse_dtd(*_: object) -> NoReturn:
    raise Unreadable("its XML has a DTD")


@dataclass(slots=True)
class _Element:
    path: str  # Its own and its ancestors' local names, each followed by a dot.
    is_ignored: bool
    prefixes: list[str]  # Those that it declares.
    has_children: bool = False


class _Reader:
    def __init__(self, wanted: tuple[str, ...], ignored: tuple[str, ...]) -> None:
        self.digest = sha256()
        self.found: dict[str, list[str]] = {path: [] for path in wanted}
        self.pending_text: list[str] = []
        self._ignored = {f"{path}." for path in ignored}
        # A path is cut off once it is too long to match, so that long names cost nothing.
        self._path_limit = max(map(len, (*wanted, *ignored)), default=0) + 2
        self._open = [_Element("", False, [])]
        # For each prefix, the digests of the namespaces that it stands for, the innermost last.
        self._namespaces = {"": [""], "xml": ["xml"]}

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if len(self._open) > MAX_DEPTH:
            raise Unreadable(f"its XML is nested deeper than {MAX_DEPTH}")
        parent = self._open[-1]
        parent.has_children = True
        self._write_text()
        prefixes = self._declare(attributes) if attributes else []
        namespace, local_name = self._resolve(name, self._namespaces[""][-1])
        path = f"{parent.path}{local_name}."[: self._path_limit]
        self._open.append(_Element(path, parent.is_ignored or path in self._ignored, prefixes))
        self._write("<", namespace, local_name)
        for parts in sorted((*self._resolve(each), value) for each, value in attributes.items()):
            self._write("@", *parts, self._namespace_in(parts[-1]))

    def end(self, _name: str) -> None:
        element, text = self._open[-1], self._write_text()
        if element.path.endswith(".") and (values := self.found.get(element.path[:-1])) is not None:
            if element.has_children:
                raise Unreadable("an element with children stands where this route reads one value")
            values.append(text.strip(_SPACE))
        self._write(">")
        for prefix in self._open.pop().prefixes:
            self._namespaces[prefix].pop()

    def instruction(self, target: str, data: str) -> None:
        self._write("?", target, data)

    def _declare(self, attributes: dict[str, str]) -> list[str]:
        """Takes the namespace declarations out of the attributes, and gives their prefixes."""
        prefixes = []
        for name in [each for each in attributes if each.partition(":")[0] == "xmlns"]:
            prefix, uri = name.partition(":")[2], attributes.pop(name)
            namespace = uri and sha256(uri.encode()).hexdigest()
            self._namespaces.setdefault(prefix, []).append(namespace)
            prefixes.append(prefix)
        return prefixes

    def _resolve(self, name: str, default: str = "") -> tuple[str, str]:
        """A name's namespace and local name."""
        if ":" not in name:
            return default, name
        if not (namespace := self._namespace_in(name)):
            raise Unreadable("its XML uses a prefix that it does not declare")
        return namespace, name.partition(":")[2]

    def _namespace_in(self, text: str) -> str:
        """Also for a value such as `t:Card`, whose meaning depends on what `t` stands for."""
        prefix, colon, _ = text.lstrip(_SPACE).partition(":")
        namespaces = self._namespaces.get(prefix) if prefix and colon else None
        return namespaces[-1] if namespaces else ""

    def _write_text(self) -> str:
        text = "".join(self.pending_text)
        self.pending_text.clear()
        if text.strip(_SPACE) if self._open[-1].has_children else text:
            self._write("'", text, self._namespace_in(text))
        return text

    def _write(self, *parts: str) -> None:
        if not self._open[-1].is_ignored:
            self.digest.update("\0".join((*parts, "")).encode())
