"""Compressed bodies, JWTs and XML: what is the same request, what is not, and what is refused."""

import base64
import gzip
import json
import subprocess
import sys
import zlib

import jwt
import pytest
from msgspec.structs import astuple

from proxy.bodies import canonical_xml
from proxy.bodies.fingerprint import MAX_INFLATED_BYTES, MAX_JWT_BYTES, examine, json_at
from proxy.messages import Body
from tests.bodies.support import FORM, JSON, digest, terms

XML, JWT = "text/xml", "application/jwt"
SOAP = (
    '<s:Envelope xmlns:s="urn:soap"><s:Header><MessageID>m-1</MessageID>{}</s:Header>'
    "<s:Body><Pay>{}</Pay></s:Body></s:Envelope>"
)


def token(claims, header=b'{"alg":"none"}'):
    return b".".join(base64.urlsafe_b64encode(each).rstrip(b"=") for each in (header, claims, b"s"))


def test_a_compressed_body_is_what_it_inflates_to():
    plain = b'{"b": 1.0, "a": 2}'
    spellings = [
        (gzip.compress(plain, mtime=1), "gzip"),
        (gzip.compress(plain, 0, mtime=2), " X-Gzip"),
        (zlib.compress(plain), "deflate"),
        (zlib.compress(plain, wbits=-15), "deflate"),
    ]
    for content, coding in spellings:
        assert digest(content, JSON, coding) == digest('{"a":2,"b":1}') != digest('{"a":3,"b":1}')
        assert examine(Body(content, JSON, coding), terms("none"), ("a",)).fields == {"a": ["2"]}
    assert digest(gzip.compress(b"a"), "image/png", "gzip") == digest(b"a", "image/png")
    assert digest(gzip.compress(b"a"), "image/png", "gzip") != digest(b"b", "image/png")


@pytest.mark.parametrize("label", [JWT, "application/jose", "application/secevent+jwt"])
def test_a_jwt_is_its_claims(label):
    def of(secret, **claims):
        signed = jwt.encode(claims, secret * 32, headers={"kid": secret})
        return digest(signed + "\n", label, ignore=["jti"])

    assert of("a", jti=1, amount=5) == of("b", amount=5, jti=2) != of("a", jti=1, amount=6)
    assert of("a", amount=5) != digest('{"amount":5}')
    critical = token(b'{"a":{"b":"c"}}', b'{"crit":["urn:x"],"urn:x":1}')
    assert examine(Body(critical, label), terms(), ("a.b",)).fields == {"a.b": ["c"]}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("<a x='1' y='2'/>", '<?xml version="1.0"?>\n<a y="2"  x="&#49;"></a>\n'),
        ("<a><b>1</b><c/></a>", "<a>\r\n\t<b>1</b> <!-- why --> <c/>\n</a>"),
        ("<a>&lt;é1</a>", "<a><![CDATA[<]]>&#233;<!-- -->1</a>"),
        ("<p:a xmlns:p='urn:1'/>", "<a xmlns='urn:1' xmlns:unused='urn:2'/>"),
        ("<a><b xmlns='urn:1'/><c/></a>", "<a xmlns:p='urn:1'><p:b/><c xmlns=''/></a>"),
        ("<a>é</a>", "<a>é</a>".encode("utf-16")),
        ("<a>€</a>", "<?xml version='1.0' encoding='windows-1252'?><a>€</a>".encode("cp1252")),
    ],
)
def test_the_same_xml(one, other):
    assert digest(one, XML) == digest(other, "application/soap+xml; action=pay")


def test_xml_is_read_in_the_charset_that_its_label_names():
    assert digest(b"<a>\xe9</a>", f"{XML}; charset=ISO-8859-1") == digest("<a>é</a>", XML)


def test_different_xml():
    documents = [
        *("<a/>", "<A/>", "<a> </a>", "<a>1</a>", "<a> 1</a>", "<a>1.0</a>", "<a><?b c?></a>"),
        *("<a b='1'/>", "<a b='2'/>", "<a b=''/>", "<a><b>1</b></a>", "<a><b/>1</a>"),
        *("<a>1<b/></a>", "<a><b/><c/></a>", "<a><c/><b/></a>", "<a><b><c/></b></a>"),
        *("<a xmlns='urn:1'/>", "<a xmlns='urn:2'/>", "<a xmlns:p='urn:1' p:b='1'/>"),
        *("<a xmlns:p='urn:1' b='p:Card'/>", "<a xmlns:p='urn:2' b='p:Card'/>"),
        *("<a xmlns:p='urn:1'>p:Card</a>", "<a xmlns:p='urn:2'>p:Card</a>"),
    ]
    assert len({digest(each, XML) for each in documents}) == len(documents)


def test_a_path_names_elements_by_their_local_names():
    def of(header, payment):
        return digest(SOAP.format(header, payment), XML, ignore=["Envelope.Header.Nonce"])

    assert of("", "1") == of("<s:Nonce at='1'><a>2</a></s:Nonce>\n<Nonce/>", "1") != of("", "2")
    assert of("<Nonces>1</Nonces>", "") != of("<Nonces>2</Nonces>", "")
    assert of("", "<Nonce>1</Nonce>") != of("", "<Nonce>2</Nonce>")

    body = Body(SOAP.format("<MessageIDs>x</MessageIDs>", "<a>\n 1 </a><a>2</a>").encode(), XML)
    expected = {"Envelope.Header.MessageID": ["m-1"], "Envelope.Body.Pay.a": ["1", "2"], "a": []}
    assert examine(body, terms(ignore=["Envelope.Header"]), tuple(expected)).fields == expected
    assert "children" in examine(body, terms(), ("Envelope.Body",)).unreadable


def nested(depth):
    return b"<a>" * depth + b"</a>" * depth


def test_the_bounds_themselves_are_allowed():
    for body in (
        Body(nested(canonical_xml.MAX_DEPTH), XML),
        Body(b"<a/>".ljust(canonical_xml.MAX_BYTES), XML),
        Body(token(b"{}").ljust(MAX_JWT_BYTES), JWT),
        Body(gzip.compress(b"{}".ljust(MAX_INFLATED_BYTES), 1), JSON, "gzip"),
    ):
        assert astuple(examine(body, terms(), ("id",)))[1:3] == ({"id": []}, None)


UNREADABLE = [
    (Body(gzip.compress(bytes(MAX_INFLATED_BYTES + 1), 1), JSON, "gzip"), "inflates to more"),
    (Body(gzip.compress(b"{}")[:-1], JSON, "gzip"), "one whole gzip"),
    (Body(gzip.compress(b"{}") * 2, JSON, "gzip"), "one whole gzip"),
    (Body(b"{}", JSON, "gzip"), "not valid gzip"),
    (Body(b"{}", JSON, "br"), "neither gzip nor deflate"),
    (Body(b"<!DOCTYPE a [<!ENTITY b 'c'>]><a>&b;</a>", XML), "DTD"),
    (Body("<!DOCTYPE a><a/>".encode("utf-16"), XML), "DTD"),
    (Body(b"<a>&b;</a>", XML), "well-formed"),
    (Body(b"<a/><a/>", XML), "well-formed"),
    (Body(b"<p:a/>", XML), "prefix"),
    (Body(b"<?xml version='1.0' encoding='punycode'?><a/>", XML), "encoding"),
    (Body(b"<?xml version='1.0' encoding='iso-8859-99'?><a/>", XML), "well-formed"),
    (Body(nested(canonical_xml.MAX_DEPTH + 1), XML), "deeper than 100"),
    (Body(b"<a/>".ljust(canonical_xml.MAX_BYTES + 1), XML), "is over"),
    (Body(token(b"{}").ljust(MAX_JWT_BYTES + 1), JWT), "is over"),
    (Body(b"a.b.c", JWT), "not a signed JWT"),
    (Body(token(b"{}") + b".a.b", JWT), "not a signed JWT"),
    (Body(token(b"[]"), JWT), "not a signed JWT"),
    (Body(token(b"{}", b"{"), JWT), "not a signed JWT"),
    (Body(token(b'{"a":1,"a":2}'), JWT), "repeats"),
    (Body(token(b'{"a":' + b"[" * 100 + b"]" * 100 + b"}"), JWT), "deeper than 100"),
]


@pytest.mark.parametrize(("body", "reason"), UNREADABLE, ids=[each for _, each in UNREADABLE])
def test_what_cannot_be_read_says_why_and_is_compared_by_its_bytes(body, reason):
    assert reason in examine(body, terms(), ("id",)).unreadable
    assert examine(body, terms()) == examine(body, terms("bytes"))


WORST = """
import resource, zlib
from proxy.bodies.fingerprint import examine
from proxy.core.records import RecordPolicy
from proxy.messages import Body

packer = zlib.compressobj(wbits=-15)
megabyte = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
laughs = b"".join(b"<!ENTITY e%d '%b'>" % (n + 1, b"&e%d;" % n * 10) for n in range(12))
attributes = b" ".join(b"p:a%x=''" % n for n in range(40_000))
bodies = [
    Body(megabyte * 4096, "application/json", "deflate"),
    Body(b"<!DOCTYPE a [<!ENTITY e0 'ha'>%b]><a>&e12;</a>" % laughs, "text/xml"),
    Body(b"<a>" * 600_000, "text/xml"),
    Body(b"<a xmlns:p='%b' %b/>" % (b"u" * 10**6, attributes), "text/xml"),
    Body(b"<%b>%b</%b>" % (b"n" * 800_000, b"<a/>" * 100_000, b"n" * 800_000), "text/xml"),
    Body(b"W1tb" * 250_000 + b".e30.", "application/jwt"),
]
resource.setrlimit(resource.RLIMIT_DATA, (200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for body in bodies:
    print(bool(examine(body, RecordPolicy("canonical", (), 1, 1, "hold"), ("id",)).unreadable))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this cap")
def test_the_worst_bodies_under_a_cap_on_memory_and_processor_time():
    done = subprocess.run([sys.executable, "-c", WORST], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True", "True", "False", "False", "True"], done.stderr


@pytest.mark.parametrize("padding", [0, 300_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("sent", "in_ids"),
    [("2024.10", "2024.1"), ("1E3", "1000"), ("-0", "0"), ("1" * 30 + ".0", "1" * 30)],
)
def test_a_number_is_also_kept_as_it_was_sent(sent, in_ids, padding):
    content = f'{{"pad": "{"x" * padding}", "a": [{{"b": {sent}}}], "c": {sent}, "d": 15}}'
    parsed = examine(Body(content.encode(), JSON), terms(), ("a.0.b", "c", "d"))
    assert parsed.fields == {"a.0.b": [in_ids], "c": [in_ids], "d": ["15"]}
    assert parsed.as_sent == {"a.0.b": [sent], "c": [sent]}


def test_values_to_echo_keep_their_json_type():
    texts = ["1.50", "9" * 30, '"7"', "null", "false", '{"b":[1E3]}', '"\\ud800"']
    content = "[" + ",".join(texts) + "]"
    found = json_at(Body(content.encode(), JSON), tuple(map(str, range(len(texts) + 1))))
    assert found == [(str(index), text) for index, text in enumerate(texts)]
    assert json_at(Body(b"a=%22&b=1&b=2", FORM), ("a", "b")) == [("a", json.dumps('"'))]
    assert json_at(Body(b"{", JSON), ("a",)) == []
