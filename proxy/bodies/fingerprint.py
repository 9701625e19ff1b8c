"""A request's fingerprint, and the values in its body that `body:` selectors name.

`examine` reads a body once for both. A body that has no canonical form, such as malformed JSON or
an image, is compared by its bytes. `fingerprint` then adds the method, the path and the query.
"""

from codecs import BOM_UTF8
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

from proxy.bodies import canonical_json, large_json
from proxy.bodies.forms import (
    Pair,
    Unreadable,
    canonical_form,
    form_in_pieces,
    parse_form,
    parse_multipart,
)
from proxy.core.records import RecordPolicy
from proxy.messages import Body

Fields = dict[str, list[str]]
_Read = tuple[Iterable[bytes] | None, Fields]  # The canonical form in pieces, if there is one.

# Both are arbitrary, but stored records depend on them.
MAX_REPEATS = 100
_LONG_VALUE_CHARACTERS = 16384


class ParsedBody(NamedTuple):
    digest: bytes
    fields: Fields
    unreadable: str | None = None  # Why the wanted fields could not be read.


def examine(body: Body, policy: RecordPolicy, wanted: tuple[str, ...] = ()) -> ParsedBody:
    """The body's digest under this policy, and the values at each of the `wanted` paths."""
    canonical: Iterable[bytes] | None = None
    fields: Fields = {}
    unreadable = None
    if body.content and (wanted or policy.compare == "canonical"):
        try:
            canonical, found = _read(body, policy.ignore, wanted)
            fields = found and {path: _bounded(values) for path, values in found.items()}
        except Unreadable as error:
            unreadable = str(error) if wanted else None
    if policy.compare == "none":
        return ParsedBody(b"", fields, unreadable)
    if policy.compare == "bytes" or canonical is None:
        canonical = (b"bytes:", body.content)
    digest = sha256()
    for piece in canonical:
        digest.update(piece)
    return ParsedBody(digest.digest(), fields, unreadable)


def _bounded(values: list[str]) -> list[str]:
    """Cuts a huge value short and adds its digest, so it stays distinct but is cheap to handle."""
    if len(values) > MAX_REPEATS:
        raise Unreadable(f"a field is repeated more than {MAX_REPEATS} times")
    return [
        value
        if len(value) <= _LONG_VALUE_CHARACTERS
        else value[:_LONG_VALUE_CHARACTERS]
        + sha256(value.encode(errors="surrogatepass")).hexdigest()
        for value in values
    ]


def _read(body: Body, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> _Read:
    if body.content_encoding.strip().lower() not in ("", "identity"):
        raise Unreadable("it is compressed")
    media_type = body.content_type.partition(";")[0].strip().lower()
    if media_type == "application/json" or media_type.endswith("+json"):
        return _read_json(body.content, ignore, wanted)
    if media_type == "application/x-www-form-urlencoded":
        return _read_form(body.content, ignore, wanted)
    if media_type.startswith("multipart/"):
        return _read_multipart(body, ignore, wanted)
    if wanted and media_type in ("text/plain", ""):
        # Stored records compare such a body by its bytes, so `ignore` can leave nothing out.
        return None, _read_json(body.content, (), wanted)[1]
    raise Unreadable("its Content-Type is neither JSON nor a form")


def _read_json(content: bytes, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> _Read:
    content = content.removeprefix(BOM_UTF8)
    if not (ignore or wanted) and len(content) <= large_json.WHOLE_BYTES:  # Most payments.
        return (b"json:", canonical_json.read(content)[1]), {}
    pieces, found = large_json.read(content, wanted, ignore)
    return (b"json:", *pieces), {path: _as_values(found.get(path)) for path in wanted}


def _as_values(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        raise Unreadable("an object or a list stands where this route reads one value")
    return [] if value is None else [canonical_json.text_of(value)]


def _form_names(*paths: str) -> set[str]:
    """In a form, `a.b` is a field of that name or `a[b]`."""
    split = (path.split(".") for path in paths)
    return {*paths, *(first + "".join(f"[{name}]" for name in rest) for first, *rest in split)}


def _read_form(content: bytes, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> _Read:
    # `curl -d` labels JSON as a form. Read as one, its key would silently be missed.
    if content.lstrip()[:1] in (b"{", b"["):
        raise Unreadable("it looks like JSON, but its Content-Type says that it is a form")
    fields: Fields = {path: [] for path in wanted}
    ignored = _form_names(*ignore)

    def compared() -> Iterator[list[Pair]]:
        for pairs in form_in_pieces(content):
            for path, values in fields.items():
                names = _form_names(path)
                values += [value or "" for name, value in pairs if name in names]
                del values[MAX_REPEATS + 1 :]
            yield [pair for pair in pairs if pair[0] not in ignored] if ignored else pairs

    return chain([b"form:"], canonical_form(compared())), fields


def _read_multipart(body: Body, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> _Read:
    parts = parse_multipart(body.content_type, body.content)
    fields = {}
    for path in wanted:
        names = _form_names(path)
        fields[path] = [
            p.content.decode(errors="surrogateescape") for p in parts if p.name in names
        ]
    ignored = _form_names(*ignore)
    digests = [
        sha256(part.head).digest() + sha256(part.content).digest()
        for part in parts
        if part.name not in ignored
    ]
    return (b"multipart:", *digests), fields


def fingerprint(method: str, path: str, query: str, body_digest: bytes) -> bytes:
    head = f"request{len(method)}:{method}{len(path)}:{path}".encode(errors="surrogatepass")
    form = b"".join(canonical_form([parse_form(query)])) if query else b""
    return sha256(b"%b%d:%b%b" % (head, len(form), form, body_digest)).digest()


Label = tuple[bytes, str, str, str, tuple[str, ...], tuple[str, ...]]

# These arbitrary bounds keep the cache to a few MiB, whatever callers send.
MAX_BODIES = 4096
_MAX_CHARACTERS = 512  # For one body's headers and fields together.
_CHARACTERS_FOR_A_VALUE = 50  # Even an empty string takes this many bytes.


def label_of(body: Body, policy: RecordPolicy, wanted: tuple[str, ...]) -> Label:
    """All that `examine` depends on. The body itself is not kept."""
    content, content_type, encoding = body
    return sha256(content).digest(), content_type, encoding, policy.compare, policy.ignore, wanted


class RecentBodies:
    """What `examine` found in recent bodies, so that a retry of the same bytes is not parsed."""

    def __init__(self) -> None:
        self._examined: OrderedDict[Label, ParsedBody] = OrderedDict()
        self.get = self._examined.get

    def keep(self, label: Label, examined: ParsedBody) -> None:
        size = len(label[1]) + len(label[2])
        for values in examined.fields.values():
            size += sum(map(len, values)) + len(values) * _CHARACTERS_FOR_A_VALUE
        if size <= _MAX_CHARACTERS:
            self._examined[label] = examined
            if len(self._examined) > MAX_BODIES:
                self._examined.popitem(last=False)
