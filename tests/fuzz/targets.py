"""What each parser must do with any bytes: raise only its own error, and keep its promises.

A target takes one input, whose parts are divided by NUL. SEEDS has examples.
"""

import asyncio
import json
import re
import zlib
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import product
from urllib.parse import parse_qsl, quote, unquote
from xml.etree import ElementTree

from multidict import CIMultiDict

from proxy.admission import Quota
from proxy.bodies import (
    canonical_json,
    canonical_xml,
    compression,
    fingerprint,
    forms,
    json_paths,
    replays,
)
from proxy.core.records import RecordPolicy
from proxy.doubts.probes import queries, readings
from proxy.errors import Problem, ResponseLost, SetupError
from proxy.http.client_connection import parse_head
from proxy.http.request_reader import RequestReader
from proxy.http.sockets import Peer
from proxy.messages import HEADER_NAME, HOP_BY_HOP, Response
from proxy.rules import identity, paths
from proxy.rules.keys import KeyScheme
from proxy.rules.outcomes import Outcome, meaning_of
from proxy.rules.probe import Probe
from proxy.rules.remembered import read_origin, remembered, stored_origin
from proxy.rules.selectors import Selector, Sources
from proxy.store.address import DatabaseAddress
from tests.rules import support

_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,(?=[\]}])')  # strings are kept
_LOOP = asyncio.new_event_loop()  # streams need one; it never runs


def _text(data):
    return data.decode(errors="surrogateescape")


def _parts(data, count):
    return (data.split(b"\0", count - 1) + [b""] * count)[:count]


def _meaning(text):
    """By the standard library. Numbers are wrapped, since Decimal(1) == True."""

    def number(digits):
        try:
            return (Decimal(digits),)
        except InvalidOperation:  # an exponent beyond even Decimal
            return digits

    return json.loads(text, parse_int=number, parse_float=number)


def json_text(data):
    if (text := json_paths.valid_text(data)) is not None:
        whole = _meaning(text)
        found = [(c.name, _meaning(text[c.start : c.end])) for c in json_paths.children(text)]
        if isinstance(whole, dict | list):
            items = whole.items() if isinstance(whole, dict) else enumerate(whole)
            assert dict(found) == {str(name): value for name, value in items}
    with suppress(forms.Unreadable):
        canonical = canonical_json.read(data.removeprefix(b"\xef\xbb\xbf"))[1].decode()
        assert text is not None
        assert _meaning(_TRAILING_COMMA.sub(r"\1", canonical)) == whole


def form(data):
    pairs = forms.parse_form(_text(data))
    if data.isascii():
        expected = parse_qsl(data.decode(), keep_blank_values=True, errors="surrogateescape")
        assert [(name, value or "") for name, value in pairs] == expected


def body(data):
    content_type, path, content = _parts(data, 3)
    sent = fingerprint.Body(content, _text(content_type))
    wanted = _text(path)[:100]
    for ignore in ((), (wanted,)):
        terms = RecordPolicy("canonical", ignore, 1, 1, "hold")
        examined = fingerprint.examine(sent, terms, (wanted,))
        assert len(examined.digest) == 32
        assert all(type(value) is str for value in examined.fields.get(wanted, ()))
        if not examined.unreadable:  # reading a field changes no fingerprint
            assert fingerprint.examine(sent, terms).digest == examined.digest


def compressed(data):
    """Any bytes inflate within the bound or are refused, and compressing changes no digest."""
    for coding in ("gzip", "deflate"):
        assert (compression.inflated_size(data, coding, 1000) or 0) <= 1000
    terms, label = RecordPolicy("canonical", (), 1, 1, "hold"), "application/json"
    expected = fingerprint.examine(fingerprint.Body(data, label), terms, ("a",))
    for coding, wbits in (("gzip", 31), ("deflate", 15), ("deflate", -15)):
        packed = fingerprint.Body(zlib.compress(data, wbits=wbits), label, coding)
        assert fingerprint.examine(packed, terms, ("a",)) == expected


def xml(data):
    """Where the standard library's canonical form is the same, so is the digest."""
    with suppress(forms.Unreadable, ElementTree.ParseError):
        digest, _ = canonical_xml.read(data, None, (), ())
        assert b"<!DOCTYPE" not in data[:9]
        # That form drops a namespace that only a value uses, and misplaces some declarations.
        if "xmlns" not in data.replace(b"\0", b"").decode("latin-1") and b"?" not in data:
            again = ElementTree.canonicalize(data).encode()
            assert canonical_xml.read(again, None, (), ())[0] == digest


def echo(data):
    """What is copied into a response leaves it JSON, and can be read back with the same meaning."""
    path, request, stored = _parts(data, 3)
    path, label = path.decode(errors="replace")[:100], "application/json"
    for _, text in fingerprint.json_at(fingerprint.Body(request, label), (path,)):
        names = path.split(".")
        assert _meaning(text) == json_paths.member(_meaning(request.decode("utf-8-sig")), names)
        assert json_paths.member(
            _meaning(json_paths.with_text_at(b"{}", names, text.encode())), names
        ) == _meaning(text)
        after = json_paths.with_text_at(stored, names, text.encode())
        assert after == stored or json_paths.valid_text(after)


def path(data):
    written, sent = _parts(data, 2)
    readings = paths.readings(_text(sent))
    assert readings and all(all(reading) for reading in readings)
    try:
        pattern = paths.PathPattern.parse(written.decode(errors="replace"))  # the file is UTF-8
    except ValueError as error:
        assert str(error).startswith("expected")
        return
    if (segments := pattern.segments_as_sent(_text(sent))) is not None:
        assert pattern.values(segments).keys() == dict(pattern.names).keys()
    assert pattern.covers(pattern) and pattern.overlaps(pattern)
    own = "/".join(quote(each, "", errors="surrogateescape") for each in pattern.filled("x"))
    folded = ([segment.casefold() for segment in each] for each in paths.readings(f"/{own}"))
    assert any(pattern.matches(each) for each in folded)


def key(data):
    selector_text, value, query = map(_text, _parts(data, 3))
    try:
        selector = Selector.parse(selector_text)
    except ValueError as error:
        assert str(error).startswith("expected")
        return
    assert Selector.parse(str(selector)) == selector
    headers = CIMultiDict({"key": value, "cookie": value})
    sources = Sources(headers, query, {"key": value}, {"key": [value]}, {selector: [value]})
    for key_format, spelling in product(("any", "uuid4"), ("exact", "lenient")):
        scheme = KeyScheme((selector,), (selector,), (), key_format, spelling, "uuids")
        rule = support.rule(scheme).with_changes(remember={"name": selector})
        with suppress(Problem):
            valid = support.key_in(scheme, sources)
            assert valid.text and "\0" not in valid.text
            assert len(identity.identify(scheme, "", valid, sources).id) == 32
            assert json.dumps(remembered(rule, sources), ensure_ascii=False).encode()
            assert read_origin(stored_origin(rule, value, valid.spellings))


def repeated_key(data):
    """A header that a library has joined with itself holds the same key, or none."""
    once, lenient = _text(data).strip(" \t"), support.key_scheme(key_spelling="lenient")
    with suppress(Problem):
        alone = support.key_in(lenient, support.sources(once)).text
        if "," not in once:
            assert support.key_in(lenient, support.sources(f"{once}, {once}")).text == alone


def outcome(data):
    """No body makes the matcher fail, and only JSON matches a member."""
    path, wanted, coding, content = _parts(data, 4)
    entry = Outcome.model_construct(then="free", body={_text(path)[:100]: (_text(wanted),)})
    found = meaning_of([entry], Response(200, [(b"Content-Encoding", coding)], content), 10_000)
    if found is entry and not coding:
        json.loads(content, parse_int=len)


def replay(data):
    coding, accept_encoding, content = _parts(data, 3)
    answer = Response(200, [(b"Content-Encoding", coding)], content)
    decode = replays.needs_decoding(answer, _text(accept_encoding))
    adapted = replays.adapted(answer, decode, {"duplicate": True}, 10_000)
    assert len(adapted.body) <= max(len(content), 10_000) * 2 + 20
    if not coding and (text := json_paths.valid_text(content)):
        before = _meaning(text)
        after = {**before, "duplicate": True} if isinstance(before, dict) else before
        assert _meaning(adapted.body) == after


def probe(data):
    pick, content = _parts(data, 2)
    finding = readings.read(
        Probe.model_construct(path="/", pick=_text(pick)), Response(200, [], content)
    )
    if finding.verdict == "found":
        assert json_paths.valid_text(finding.payment.body) and finding.payment.body in content
    if finding.verdict == "absent":
        assert b"[]" in b"".join(content.split())


def probe_question(data):
    """A record's values stay text in the probe's path, headers and body."""
    key, order, host = (each.decode(errors="replace") for each in _parts(data, 3))
    asking = Probe(
        method="POST",
        path="/{key}/{order}",
        headers={"X-Order": "{order}"},
        body={"by": "{order}"},
        host="payment",
    )
    rule = support.rule(remember={"order": "body:order"}, probe=asking)
    origin = stored_origin(rule, host, ())
    subject = queries.ProbedRecord(b"", "a", 1, key, "POST", "/", {"order": order}, origin)
    with suppress(queries.CannotProbe):
        inquiry = queries.lookup_for(rule, asking, subject)
        for values in inquiry.values:
            asked = queries.build_request(asking, inquiry, values)
            assert [unquote(each) for each in asked.target.split("/")] == ["", key, order]
            assert not any(set(value) & set(b"\r\n\0") for _, value in asked.headers)
            assert json.loads(asked.body) == {"by": order}


def answer(data):
    """Whatever head the backend sends can be passed on, stored and read back."""
    head, content = _parts(data, 2)
    with suppress(ResponseLost):
        parsed = parse_head(head + b"\r\n\r\n")
        for name, value in [*parsed.headers, (b"reason", parsed.reason)]:
            assert HEADER_NAME.fullmatch(name.decode()) and not set(value) & set(b"\r\n\0")
            assert name.lower() not in HOP_BY_HOP | {b"content-length"}
        stored = Response.unpack(200, Response(200, parsed.headers, content).pack())
        unstored = (b"set-cookie", b"set-cookie2", b"idempotent-replayed")
        assert stored.headers == [f for f in parsed.headers if f[0].lower() not in unstored]
        assert stored.body == content


def _requests_in(pieces):
    reader, found, message = RequestReader(Peer(_LOOP), 1024, Quota(2**30)), [], None
    with suppress(Problem):
        for piece in pieces:
            reader.unread += piece
            while reader.may_go_on and (message := message or reader.read_head()):
                reader.read_body()
                if not reader.body.is_eof():
                    break
                content = reader.whole_body + reader.body.read_nowait()
                found.append((message.path, message.raw_headers, content))
                message = None
    return found, reader.may_go_on


def requests(data):
    """Where the reads end changes nothing about what is asked."""
    whole, is_sure = _requests_in([data])
    bytewise, _ = _requests_in(data[at : at + 1] for at in range(len(data)))
    assert whole == bytewise or not is_sure


def database_url(data):
    with suppress(SetupError):
        address = DatabaseAddress.parse("postgresql://" + _text(data))
        assert len(address.urls) == len(address.hosts) > 0


_JSON = b'{"a": [1.50, -0, 2E+3, true, null], "key": {"b": "\\u00e9\\ud800"}, "duplicate": []}'
_PART = b"--b\r\nContent-Disposition: form-data; name=\"a\"; name*0*=utf-8''%41\r\n\r\n1\r\n--b--"
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"

SEEDS = {
    json_text: [_JSON, b"[[1e-2]]", b'\xef\xbb\xbf{"a":"b"}'],
    form: [b"a=1&b[c]=%C3%A9+x&&d&e="],
    body: [
        b"application/json\0a.0\0" + _JSON,
        b"application/x-www-form-urlencoded\0a.b\0a[b]=1&c=%ff",
        b'multipart/form-data; boundary="b"\0a\0' + _PART,
        b"text/xml; charset=utf-8\0a.b\0<p:a xmlns:p='u' p:c='p:d'> <b>1</b><?e f?></p:a>",
        b"application/jwt\0a\0eyJhbGciOiJub25lIn0.eyJhIjoxLjUwfQ.c2ln",
    ],
    compressed: [_JSON, zlib.compress(_JSON), zlib.compress(_JSON, wbits=31)],
    xml: [b"<a c='&#49;' b=''> <b>&lt;<![CDATA[&]]></b><!-- c --><c/>d</a>", b"<!DOCTYPE a><a/>"],
    echo: [b"a.0\0%b\0%b" % (_JSON, _JSON), b'key\0%b\0{"key":1,"key":2}' % _JSON],
    path: [b"/Pay/{id}/*/%C3%A9/**\0//pay/./1;a=b/..%2Fx\\y#z"],
    key: [
        b'header:key\0"a\\"b"',
        b"cookie:a\0a=1; b=2",
        b"query:k\0\0k=3f2b8c1e-0000-4000-8000-000000000000",
    ],
    repeated_key: [b'"k";a=1;b="c"', b"a,b, a,b"],
    outcome: [b"a.0\x001.5\0\0" + _JSON, b"key\0*\0gzip\0x"],
    replay: [b"\0\0" + _JSON, b"deflate\0gzip;q=0.0, *\0x\x9c\xab\xae\x05\x00\x01u\x00\xf9"],
    probe: [b"a.0\0" + _JSON, b'data.0\0{"data": []}'],
    probe_question: [b'k/1\0{key} "A"\0shop.example'],
    answer: [
        b"HTTP/1.1 200 OK\r\nA: 1\r\n 2\nConnection: a, close\r\nContent-Length: 2, 2\0ok",
        b"HTTP/1.0 201\nSet-Cookie: a\nTransfer-Encoding: chunked",
    ],
    requests: [
        b"POST /?\xc3\xa9 HTTP/1.1\r\nHost: a\r\n%b1;x\r\na\r\n0\r\nT: 1\r\n\r\n" % _CHUNKED * 2,
        b"PUT http://a/ HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c\r\n"
        b"Content-Length: 1\r\n\r\nx\r\nGET / HTTP/1.0\r\n\r\n",
    ],
    database_url: [
        b"u:p%40@a:1,[::1]:2/db?ssl=true&connect_timeout=3&pgbouncer=true&schema=s",
        b"/db?host=a,b&port=1,2&sslcert=x",
    ],
}
