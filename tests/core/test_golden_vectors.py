"""These digests are in users' databases. If one changes, a retry is charged again.

Never edit a vector. tests/releases/test_stored_format.py checks whole rows in the same spirit.
"""

from hashlib import sha256

import pytest

from proxy.bodies.fingerprint import fingerprint
from proxy.core.digests import owner, record_id, scope_digest, unique_record_id
from proxy.rules.keys import mark_of
from proxy.rules.paths import PathPattern
from tests.bodies.support import FORM, JSON, digest, multipart
from tests.rules.support import UUID, key_scheme

SCOPES = [
    (
        [],
        "44c4501526bb308ca636eadc78830cbbca190af7738a9d6037605db3c337a18c",
    ),
    (
        [("header:authorization", "Bearer sk_test_1")],
        "44c4501526bb308c40eeb1b92196af7b884669c82b4dd4d2b58075e482b9e477",
    ),
    (
        [("body:meterCode", "calls"), ("header:x-api-key", "clé")],
        "44c4501526bb308cef46310169a5bbb827309f73aad2b4af4ccfe35d31ad8015",
    ),
    (
        [("cookie:shop", "\udcff")],
        "44c4501526bb308c9dcdf8188df5cd113985be3478216488d9cd4320466a14ca",
    ),
]
REQUESTS = [
    (
        ("POST", "/pay", ""),
        (b"", JSON),
        {},
        "5ddb69d6046f2ea6d5160704eb2fdbe04e27b4d6d450592ad449bb8d871ce571",
    ),
    (
        ("POST", "/Pay/%31", "b=2&a=1&a=0&flag"),
        (b"", JSON),
        {},
        "2050596570b286277226942b5f31480c214fede0b4d1c03476f356aae11c04bc",
    ),
    (
        ("POST", "/pay", ""),
        (b'{"b": [1.50, -0, 1E3, true, null], "a": "\xc3\xa9\xf0\x9f\x98\x80"}', JSON),
        {},
        "328e25108df2c035087aa70fad78e349fadc859a76cfb0e0a00bd24510d488c8",
    ),
    (
        ("POST", "/pay", ""),
        (b'{"a": 1, "meta": {"sent_at": 5}}', JSON),
        {"ignore": ["meta.sent_at"]},
        "f6b37fb6a532878a59f8c27646718a78b1b6fac9298181f731325c11d2d55a9c",
    ),
    (
        ("POST", "/pay", ""),
        (b'{"a": 1, "a": 2}', JSON),
        {},
        "d5fa92d7aa43ce27da91187fa75c3ef622619b358003388d4b961f33b5adf863",
    ),
    (
        ("POST", "/pay", ""),
        (b"b=x+y&a=%C3%A9", FORM),
        {},
        "57f9a20ca1a9d199f3ec42dabb51a5ac4a8ff6d8d5bac084e22f3f31522c8d76",
    ),
    (
        ("POST", "/pay", ""),
        multipart(b"B", (b"a", b"1")),
        {},
        "1b4b257c37f5075702ed2a80c47764f80b381985635b5456b4d66688117fc799",
    ),
    (
        ("PUT", "/pay", ""),
        (b'{"a": 1}', JSON),
        {"compare": "bytes"},
        "5290f11bea49a86641247f539fd84c44be57db83df5b57d9e5f79d965afc1ab7",
    ),
    (
        ("PUT", "/pay", ""),
        (b'{"a": 1}', JSON),
        {"compare": "none"},
        "67fc24676ad291e7fdb9117b22360014a3bc3c4307ead1756ff0b6c523432e4c",
    ),
]


@pytest.mark.parametrize(("parts", "expected"), SCOPES)
def test_record_ids(parts, expected):
    assert record_id(scope_digest(parts), "órder-1").hex() == expected


@pytest.mark.parametrize(("line", "body", "rule", "expected"), REQUESTS)
def test_fingerprints(line, body, rule, expected):
    assert fingerprint(*line, digest(*body, **rule)).hex() == expected


def test_the_ids_and_owners_of_unique_keys():
    key, account = f"órder-{UUID}", [("header:stripe-account", "acct_1")]
    assert [unique_record_id(scope_digest(each), key).hex() for each in ([], account)] == [
        "afde8c722ceccf92d44900c4c59ee2f5640d94302d938b31ccdafae2a5114fea",
        "afde8c722ceccf9222c1cd6fa37a5fad215ca7daeb4d984b6cacd2d8bc93ab1d",
    ]
    caller = scope_digest([("header:authorization", "Bearer sk_test_1")])
    assert owner(caller, key).hex() == "cb2d75141ca462436f6897f0a4cf9a43"


@pytest.mark.parametrize(
    ("key_format", "spelling", "unique", "expected"),
    [("any", "exact", "never", "aaf8c7d3"), ("uuid4", "lenient", "uuids", "f1ef31f3")],
)
def test_the_marks_of_key_schemes(key_format, spelling, unique, expected):
    its = key_scheme(
        namespace="path:shop", format=key_format, key_spelling=spelling, unique_keys=unique
    )
    assert mark_of(its.stored(PathPattern.parse("/shops/{shop}/pay"))) == expected


def test_the_recipes_spelled_out():
    scope = sha256(b"scope20:header:authorization8:Bearer a").digest()
    assert scope_digest([("header:authorization", "Bearer a")]) == scope
    assert record_id(scope, "k") == sha256(b"k").digest()[:8] + sha256(scope + b"k").digest()[8:]
    body = sha256(b'json:{"a":15e-1,"b":[1e2,],}').digest()
    assert digest('{"b": [100], "a": 1.50}') == body
    expected = sha256(b"request4:POST4:/pay6:1:x1:1" + body).digest()
    assert fingerprint("POST", "/pay", "x=1", body) == expected


@pytest.mark.parametrize(
    ("within", "past"),
    [
        ("[" * 100 + "]" * 100, "[" * 101 + "]" * 101),
        ("1" * 1000, "1" * 1001),
        ("1e9999", "1e10000"),
    ],
    ids=["depth", "length", "exponent"],
)
def test_where_json_starts_to_be_compared_by_its_bytes(within, past):
    assert digest(within) == digest(within + " ")
    assert digest(past) == digest(past, compare="bytes") != digest(past + " ")


def test_the_digest_of_xml():
    namespace = sha256(b"urn:pay").hexdigest()
    parts = ["<", namespace, "Pay", "@", "", "a", "é", "", "@", "", "b", "p:Card", namespace]
    parts += ["<", "", "Sum", "'", " 1<", "", ">", "?", "do", "it", ">", ""]
    expected = sha256(b"xml:" + sha256("\0".join(parts).encode()).digest()).digest()
    document = (
        "<p:Pay xmlns:p='urn:pay' b='p:Card' a='é'> <Sum> 1&lt;</Sum><N>1</N><?do it?></p:Pay>"
    )
    assert digest(document, "text/xml", ignore=["Pay.N"]) == expected


def test_the_digests_of_a_jwt_and_of_compressed_bodies():
    token = "eyJhbGciOiJub25lIn0.eyJhIjoxLjUwfQ.c2ln"
    assert digest(token, "application/jwt") == sha256(b'jwt:{"a":15e-1,}').digest()
    packed = bytes.fromhex("789cabae0500017500f9")
    assert digest(packed, JSON, "deflate") == sha256(b"json:{}").digest()
    assert digest(packed, "image/png", "deflate") == sha256(b"bytes:{}").digest()


def test_an_ignored_query_parameter_is_as_if_it_had_not_been_sent():
    expected = sha256(b"request4:POST4:/pay6:1:x1:1").digest()
    assert fingerprint("POST", "/pay", "n=2&x=1", b"", ("query:n", "x")) == expected
