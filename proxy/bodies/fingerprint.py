"""A request's fingerprint, and the values in its body that `body:` selectors name.

`examine` reads a body once for both. A body that has no canonical form, such as malformed JSON or
an image, is compared by its bytes. `fingerprint` then adds the method, the path and the query.
"""

import base64
import binascii
import json
import re
from codecs import BOM_UTF8
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain

from msgspec import Struct

from proxy.bodies import canonical_json, canonical_xml, large_json
from proxy.bodies.compression import coding_in, inflate
from proxy.bodies.forms import (
    Pair,
    Unreadable,
    canonical_form,
    form_in_pieces,
    header_parameter,
    parse_form,
    parse_multipart,
)
from proxy.bodies.large_json import Member
from proxy.core.records import RecordPolicy
from proxy.messages import Body

Fields = dict[str, list[str]]
# The canonical form in pieces, if there is one, and what stands at each wanted path.
_Read = tuple[Iterable[bytes] | None, Mapping[str, Sequence[str | Member]]]

# All are arbitrary, but stored records depend on them.
MAX_INFLATED_BYTES = 10 * 1024 * 1024
MAX_JWT_BYTES = 1024 * 1024
MAX_REPEATS = 100
_LONG_VALUE_CHARACTERS = 16384

_IN_QUERY = "query:"  # An entry of `ignore` that starts so names a query parameter.
_SIGNED_JWT = re.compile(rb"([\w-]++)={0,2}\.([\w-]++)={0,2}\.[\w-]*+={0,2}")
_NOT_A_JWT = "it is not a signed JWT whose header and claims are JSON objects"


class ParsedBody(Struct, frozen=True):
    digest: bytes
    fields: Fields  # A number has one spelling here, since these values make the ids of records.
    unreadable: str | None = None  # Why the wanted fields could not be read.
    as_sent: Fields | None = None  # The fields that the caller spelled in another way.


def examine(body: Body, policy: RecordPolicy, wanted: tuple[str, ...] = ()) -> ParsedBody:
    """The body's digest under this policy, and the values at each of the `wanted` paths."""
    canonical: Iterable[bytes] | None = None
    fields: Fields = {}
    as_sent: Fields = {}
    plain, unreadable = body, None
    if body.content and (wanted or policy.compare == "canonical"):
        ignore = policy.ignore and tuple(e for e in policy.ignore if not e.startswith(_IN_QUERY))
        try:
            plain = _inflated(body) if body.content_encoding else body
            pieces, found = _read(plain, ignore, wanted)
            texts, as_sent = _as_fields(found) if found else ({}, {})
            canonical = pieces
            fields = texts and {path: _bounded(values) for path, values in texts.items()}
        except Unreadable as error:
            unreadable = str(error) if wanted else None
    if policy.compare == "none":
        return ParsedBody(b"", fields, unreadable, as_sent or None)
    if policy.compare == "bytes":
        canonical = (b"bytes:", body.content)
    digest = sha256()
    for piece in canonical or (b"bytes:", plain.content):
        digest.update(piece)
    return ParsedBody(digest.digest(), fields, unreadable, as_sent or None)


def json_at(body: Body, paths: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each path at which the body has one value, with that value as JSON text."""
    try:
        _, found = _read(_inflated(body), (), paths)
    except Unreadable:
        return []
    single = ((path, values[0]) for path, values in found.items() if len(values) == 1)
    return [(path, json.dumps(v) if isinstance(v, str) else v.json) for path, v in single]


def was_compared_by_bytes(body: Body) -> bool:
    """Whether releases 1 and 2 stored the digest of this body's bytes, even under `canonical`."""
    media_type = _media_type(body)
    return bool(coding_in(body.content_encoding)) or _is_xml(media_type) or _is_jwt(media_type)


def _as_fields(found: Mapping[str, Sequence[str | Member]]) -> tuple[Fields, Fields]:
    """The values as selectors read them, and the numbers among them that were spelled otherwise."""
    fields: Fields = {}
    as_sent: Fields = {}
    for path, values in found.items():
        texts = fields[path] = []
        for each in values:
            if isinstance(each, str):
                texts.append(each)
            elif isinstance(each.value, dict | list):
                raise Unreadable("an object or a list stands where this route reads one value")
            elif each.value is not None:
                texts.append(text := canonical_json.text_of(each.value))
                if not isinstance(each.value, str) and each.json != text:
                    as_sent[path] = [each.json]
    return fields, as_sent


def _bounded(values: list[str]) -> list[str]:
    if len(values) > MAX_REPEATS:
        raise Unreadable(f"a field is repeated more than {MAX_REPEATS} times")
    return [value if len(value) <= _LONG_VALUE_CHARACTERS else _cut(value) for value in values]


def _cut(value: str) -> str:
    """The start of a huge value and its digest, so it stays distinct but is cheap to handle."""
    return value[:_LONG_VALUE_CHARACTERS] + sha256(value.encode(errors="surrogatepass")).hexdigest()


def _inflated(body: Body) -> Body:
    if not (coding := coding_in(body.content_encoding)):
        return body
    return Body(inflate(body.content, coding, MAX_INFLATED_BYTES), body.content_type)


def _media_type(body: Body) -> str:
    return body.content_type.partition(";")[0].strip().lower()


def _is_xml(media_type: str) -> bool:
    return media_type in ("application/xml", "text/xml") or media_type.endswith("+xml")


def _is_jwt(media_type: str) -> bool:
    return media_type in ("application/jwt", "application/jose") or media_type.endswith("+jwt")


def _read(body: Body, ignore: tuple[str, ...], wanted: tuple[str, ...]) -> _Read:
    if not body.content:
        return None, {}
    media_type = _media_type(body)
    if media_type == "application/json" or media_type.endswith("+json"):
        return _read_json(body.content, ignore, wanted)
    if media_type == "application/x-www-form-urlencoded":
        return _read_form(body.content, ignore, wanted)
    if media_type.startswith("multipart/"):
        return _read_multipart(body, ignore, wanted)
    if _is_xml(media_type):
        charset = header_parameter(body.content_type, "charset")
        digest, found = canonical_xml.read(body.content, charset, wanted, ignore)
        return (b"xml:", digest), found
    if _is_jwt(media_type):
        return _read_json(_claims_of(body.content), ignore, wanted, b"jwt:")
    if wanted and media_type in ("text/plain", ""):
        # Stored records compare such a body by its bytes, so `ignore` can leave nothing out.
        return None, _read_json(body.content, (), wanted)[1]
    raise Unreadable("its Content-Type is not that of JSON, a form, XML or a JWT")


def _read_json(
    content: bytes, ignore: tuple[str, ...], wanted: tuple[str, ...], label: bytes = b"json:"
) -> _Read:
    content = content.removeprefix(BOM_UTF8)
    if not (ignore or wanted) and len(content) <= large_json.WHOLE_BYTES:  # Most payments.
        return (label, canonical_json.read(content)[1]), {}
    pieces, found = large_json.read(content, wanted, ignore)
    return (label, *pieces), {path: [found[path]] if path in found else [] for path in wanted}


def _claims_of(token: bytes) -> bytes:
    """The claims as JSON text. Nothing is verified, since that is the backend's work.

    PyJWT is not used, because it judges the header even when it checks no signature. It would
    refuse extensions that only the backend knows, and a new version could change a stored digest.
    """
    if len(token) > MAX_JWT_BYTES:
        raise Unreadable(f"its JWT is over {MAX_JWT_BYTES} bytes")
    if not (parts := _SIGNED_JWT.fullmatch(token.strip())):
        raise Unreadable(_NOT_A_JWT)
    try:
        header, claims = (base64.urlsafe_b64decode(each + b"==") for each in parts.groups())
        large_json.read(header, (), ())
    except (binascii.Error, Unreadable):
        raise Unreadable(_NOT_A_JWT) from None
    if not (header.lstrip().startswith(b"{") and claims.lstrip().startswith(b"{")):
        raise Unreadable(_NOT_A_JWT)
    return claims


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
    fields, ignored = {}, _form_names(*ignore)
    for path in wanted:
        names = _form_names(path)
        contents = (part.content for part in parts if part.name in names)
        fields[path] = [each.decode(errors="surrogateescape") for each in contents]
    compared = (part for part in parts if part.name not in ignored)
    digests = [sha256(part.head).digest() + sha256(part.content).digest() for part in compared]
    return (b"multipart:", *digests), fields


def fingerprint(
    method: str, path: str, query: str, body_digest: bytes, ignore: tuple[str, ...] = ()
) -> bytes:
    head = f"request{len(method)}:{method}{len(path)}:{path}".encode(errors="surrogatepass")
    form = b""
    if query and f"{_IN_QUERY}**" not in ignore:
        pairs = [pair for pair in parse_form(query) if _IN_QUERY + pair[0] not in ignore]
        form = b"".join(canonical_form([pairs]))
    return sha256(b"%b%d:%b%b" % (head, len(form), form, body_digest)).digest()


Label = tuple[bytes, str, str, str, tuple[str, ...], tuple[str, ...]]

# These arbitrary bounds keep the cache to a few MiB, whatever callers send.
MAX_BODIES = 4096
_MAX_CHARACTERS = 512  # For one body's headers and fields together.
_CHARACTERS_FOR_A_VALUE = 50  # Even an empty string takes this many bytes.


def label_of(body: Body, policy: RecordPolicy, wanted: tuple[str, ...]) -> Label:
    """All that `examine` depends on. The body itself is not kept."""
    content, content_type, encoding = body.content, body.content_type, body.content_encoding
    return sha256(content).digest(), content_type, encoding, policy.compare, policy.ignore, wanted


class RecentBodies:
    """What `examine` found in recent bodies, so that a retry of the same bytes is not parsed."""

    def __init__(self) -> None:
        self._examined: OrderedDict[Label, ParsedBody] = OrderedDict()
        self.get = self._examined.get

    def keep(self, label: Label, examined: ParsedBody) -> None:
        size = len(label[1]) + len(label[2])
        for values in chain(examined.fields.values(), (examined.as_sent or {}).values()):
            size += sum(map(len, values)) + len(values) * _CHARACTERS_FOR_A_VALUE
        if size <= _MAX_CHARACTERS:
            self._examined[label] = examined
            if len(self._examined) > MAX_BODIES:
                self._examined.popitem(last=False)
