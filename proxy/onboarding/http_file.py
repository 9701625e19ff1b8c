"""Reads the sample payment for `verify` from a .http file, as VS Code and JetBrains write them.

A file may hold several requests, separated by `###`, along with comments, `@name = value` variables
and `< file` includes. The sample is the one request that contains `{{key}}`.
"""

import base64
import os
import re
import time
import uuid
from itertools import takewhile
from pathlib import Path
from string import punctuation
from typing import NamedTuple, Self
from urllib.parse import quote

from multidict import CIMultiDict

from proxy.messages import FRAMING, HEADER_NAME, OutboundRequest
from proxy.onboarding.files import BadInput, read_text

MAX_BYTES = 1 << 20  # Arbitrary, and far more than a payment needs.
KEY = "{{key}}"

_UUID = "{{$uuid}}"  # like the key, new for each payment and the same in its retries
_MAX_NESTING = 10  # Of variables within variables. Arbitrary.
_VARIABLE = re.compile(r"\{\{[ \t]*([$\w][\w.$ -]{0,200})\}\}")
_DEFINITION = re.compile(r"\s*@([\w.-]+)\s*=(.*)")
_COMMENT = re.compile(r"\s*(#|//)")
_REQUEST_LINE = re.compile(r"([A-Za-z]+)\s+(?:https?://[^/?#]+|[\w.:\[\]-]+(?=/)|(?=/))(.*)", re.I)
_SCRIPT = re.compile(r"(>|>>!?|<>) +(\{%|[\w./])")  # An editor's handler for the response.

Header = tuple[str, str]
Lines = list[tuple[int, str]]  # Each with its number.


class Sample(NamedTuple):
    """A request that still has its `{{key}}` placeholder."""

    method: str
    target: str
    headers: CIMultiDict[str]
    body: str

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def with_header(self, name: str, value: str) -> Self:
        headers = self.headers.copy()
        headers[name] = value
        return self._replace(headers=headers)

    def request(self, key: str) -> OutboundRequest:
        own_id = str(uuid.uuid5(uuid.NAMESPACE_OID, key))

        def filled(text: str) -> str:
            return text.replace(KEY, key).replace(_UUID, own_id)

        headers = [(name.encode(), filled(value).encode()) for name, value in self.headers.items()]
        target = quote(filled(self.target), punctuation)
        return OutboundRequest(self.method, target, headers, filled(self.body).encode())


def header_of(line: str) -> Header | None:
    """Parse `NAME: VALUE`, or return None if the line is not a valid header."""
    name, colon, value = (each.strip() for each in line.partition(":"))
    if not (colon and HEADER_NAME.fullmatch(name) and value.replace("\t", " ").isprintable()):
        return None
    # Editors encode `Basic user:password` as they send it.
    plain = re.fullmatch(r"Basic +([^ :]+)[ :](.*)", value)
    if plain and name.lower() == "authorization":
        value = "Basic " + base64.b64encode(f"{plain[1]}:{plain[2]}".encode()).decode()
    return name, value


def read_sample(path: Path, upstream: str) -> Sample:
    """Read the sample. Raises BadInput.

    The host in a full URL is ignored, so a file that names production sends nothing there. If the
    URL starts with `upstream`, all of that is removed, since the proxy adds the upstream's path.
    """
    (number, first), *rest = _HttpFile(path).payment()
    while rest and rest[0][1].lstrip().startswith(("?", "&")):  # The query may go on below.
        first += rest.pop(0)[1].strip()
    first = re.sub(r"\sHTTP/[\d.]+$", "", first.strip(), flags=re.I)
    if not (found := _REQUEST_LINE.fullmatch(first.replace(f" {upstream}/", " /", 1))):
        raise BadInput(path, "expected a method and a path or URL, as in: POST /payments", number)
    target = "/" + found[2].partition("#")[0].strip().removeprefix("/")

    head = list(takewhile(lambda each: each[1].strip(), rest))
    headers = CIMultiDict[str]()
    for number, line in head:
        if (header := header_of(line)) is None:
            expected = "expected a header as NAME: VALUE, or an empty line before the body"
            raise BadInput(path, expected, number)
        if header[0].lower() not in FRAMING:
            headers.add(*header)

    body = "\n".join(line for _, line in rest[len(head) :]).strip()
    content_type = headers.get("Content-Type", "").lower()
    if content_type.startswith("multipart/"):
        body = body.replace("\n", "\r\n") + "\r\n"
    elif "x-www-form-urlencoded" in content_type:
        body = "".join(line.strip() for line in body.split("\n"))
    return Sample(found[1].upper(), target, headers, body)


class _HttpFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._variables: dict[str, str] = {}
        self._bytes_left = MAX_BYTES  # for all that variables and files add
        blocks: list[Lines] = [[]]
        for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, MAX_BYTES)), 1):
            if line.lstrip().startswith("###"):
                blocks.append([])
            elif not blocks[-1] and (defined := _DEFINITION.fullmatch(line)):
                self._variables[defined[1]] = defined[2].strip()
            elif blocks[-1] or (line.strip() and not _COMMENT.match(line)):
                blocks[-1].append((number, line))
        self._requests = [self._without_comments(block) for block in blocks if block]

    def payment(self) -> Lines:
        """The one request with a key, with its variables filled in."""
        filled = [[(at, self._filled(line, at)) for at, line in each] for each in self._requests]
        keyed = [each for each in filled if any(KEY in line for _, line in each)]
        if not keyed:
            example = f"as in `Idempotency-Key: {KEY}`"
            raise BadInput(self._path, f"expected a request with {KEY} for its key, {example}")
        if len(keyed) > 1:
            message = f"expected one request with {KEY}, and line {keyed[0][0][0]} has one already"
            raise BadInput(self._path, message, keyed[1][0][0])
        for number, line in keyed[0]:
            if unknown := _VARIABLE.search(line.replace(KEY, "").replace(_UUID, "")):
                fix = "define it above the request as @NAME = VALUE, or write its value here"
                raise BadInput(self._path, f"{unknown[0]} has no value; {fix}", number)
        return keyed[0]

    def _without_comments(self, block: Lines) -> Lines:
        lines: Lines = []
        is_body = False
        for number, line in block:
            is_body = is_body or not line.strip()
            if _SCRIPT.match(line):
                break
            if is_body and (included := re.fullmatch(r"<@? +([\w./].*)", line)):
                text = read_text(self._path.parent / included[1].strip(), MAX_BYTES)
                line = self._counted(text, number)
            if is_body or not _COMMENT.match(line):
                lines.append((number, line))
        while lines and (not lines[-1][1].strip() or _COMMENT.match(lines[-1][1])):
            lines.pop()
        return lines

    def _filled(self, line: str, number: int) -> str:
        for _ in range(_MAX_NESTING):
            line = _VARIABLE.sub(lambda found: self._counted(self._value(found), number), line)
        return line

    def _value(self, found: re.Match[str]) -> str:
        match found[1].split():
            case ["key"]:
                return KEY
            case ["$uuid" | "$guid" | "$random.uuid"]:
                return _UUID
            case ["$timestamp"]:
                return str(int(time.time()))
            case ["$processEnv", name]:
                return os.environ.get(name, found[0])
        return self._variables.get(found[1].strip(), found[0])

    def _counted(self, text: str, number: int) -> str:
        """Count added text towards the limit, since nested variables can expand enormously."""
        self._bytes_left -= len(text)
        if self._bytes_left < 0:
            expected = f"expected variables and files to add at most {MAX_BYTES >> 20} MiB"
            raise BadInput(self._path, expected, number)
        return text
