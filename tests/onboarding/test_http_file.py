"""A .http file as editors save it."""

import pytest

from proxy.messages import OutboundRequest
from proxy.onboarding.files import BadInput
from proxy.onboarding.http_file import read_sample

CLEAN = 'POST /pay?a=1\nIdempotency-Key: {{key}}\n\n{"to": "Zoë",\n "id": "{{key}}"}\n'
SENT = OutboundRequest(
    "POST", "/pay?a=1", [(b"Idempotency-Key", b"k")], '{"to": "Zoë",\n "id": "k"}'.encode()
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "payment.http").write_bytes(text.encode(encoding))
        return read_sample(tmp_path / "payment.http", "https://staging.example/api").request("k")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("{{key}}", "{{ key }}"),
        CLEAN.replace("a=1", "a=1 HTTP/1.1 \n# why\nContent-Length: 3"),
        CLEAN.replace("?a=1", "\n    ?a=1"),
        CLEAN.replace("/pay", "https://production.example:8443/pay"),
        CLEAN.replace("/pay", "https://staging.example/api/pay"),
        "@key = 1\n@host=localhost:80\n@url = http://{{host}}\n" + CLEAN.replace("/", "{{url}}/"),
        f"// Shop\nGET /{{{{unset}}}}\n\n### Pay\n# @name pay\n\n{CLEAN}\n\n# done\n###\nGET /",
        CLEAN + "\n> {%\n client.log(1)\n%}\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_spelling_is_the_same_request(read, text, encoding):
    assert read(text, encoding) == SENT


def test_bodies_and_credentials_go_as_an_editor_sends_them(read, tmp_path):
    start = "POST /ü/{{key}}\nAuthorization: Basic a:b\nContent-Type: "
    form = read(start + "application/x-www-form-urlencoded\n\na=1\n&b=2\n")
    assert (form.target, form.headers[0][1], form.body) == ("/%C3%BC/k", b"Basic YTpi", b"a=1&b=2")
    parts = read(start + "multipart/form-data; boundary=x\n\n--x\n\n1\n--x--\n")
    assert parts.body == b"--x\r\n\r\n1\r\n--x--\r\n"
    (tmp_path / "body.json").write_text('["{{key}}"]\n')
    assert read(start + "application/json\n\n< ./body.json").body == b'["k"]'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("POST /pay\nIdempotency-Key: 1", "expected a request with {{key}}"),
        (f"{CLEAN}###\n{CLEAN}", ":7: expected one request"),
        (CLEAN.replace("/pay", "{{base}}/pay"), ":1: {{base}} has no value"),
        (CLEAN.replace("\n\n", "\n"), ":3: expected a header"),
        ("curl -H 'Idempotency-Key: {{key}}' /pay", ":1: expected a method"),
        ("@a = " + "{{a}}" * 50 + "\nPOST /{{key}}/{{a}}", "at most 1 MiB"),
    ],
)
def test_a_fault_names_its_line_and_cause(read, text, cause):
    with pytest.raises(BadInput) as refusal:
        read(text)
    assert cause in str(refusal.value)
