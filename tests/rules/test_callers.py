"""Which headers a retry must repeat, from both sides, and the digests that records store."""

import base64
import datetime
import json
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from msgspec.structs import replace

from proxy.core.records import Record
from proxy.core.transitions import State
from proxy.rules.accounts import request_digest
from proxy.rules.identity import FoundKey
from proxy.rules.keys import Key
from proxy.rules.selectors import ISSUER, Selector
from proxy.store.vault import Vault
from tests.rules.support import UUID, identity, key_scheme, rule, sources

DEFAULT = rule(
    key_scheme("header:authorization header:x-api-key header:api-key", unique_keys="uuids")
)
TOKEN = {"authorization": "Bearer a"}


def differing(first, retry, key="order-1", its_rule=DEFAULT):
    claimed = identity(its_rule, key, **first)
    record = Record(claimed.id, State.COMPLETED, "", 1, claimed.owner, b"", None, 0)
    record.caller = claimed.describe_caller()
    return identity(its_rule, key, **retry).mismatch(record)


@pytest.mark.parametrize(
    "name",
    """x-merchant-key x-user-id x-forwarded-user x-auth-token x-tenant x-account-id x-client-id
    x-consumer-username x-ms-client-principal-id cf-access-jwt-assertion x-amzn-oidc-identity
    x-shopify-shop-domain stripe-account ocp-apim-subscription-key l5d-client-id x-session-id
    x-auth-request-email x-ssl-client-dn remote-user x-org-id x-shopper-reference x-buyer-id
    x-payer-id psu-id x-mch-id x-shopname x-client-name x-client-cn x-ssl-fingerprint x-pwd x-ticket
    x-signature-merchant-id x-signature-account tpp-signature-certificate x-trace-user-id
    x-idempotency-tenant x-ts-api-key x-mfa-session x-retrieval-key x-otpbank-api-key
    x-client-mtls-fingerprint""".split(),  # noqa: SIM905
)
def test_a_header_that_says_who_is_calling_counts(name):
    assert differing(TOKEN | {name: "a"}, TOKEN | {name: "b"}) == name
    assert differing(TOKEN | {name: "a"}, TOKEN) == differing(TOKEN, TOKEN | {name: "a"}) == name
    assert differing({name: "a"}, {name: "b"}, UUID) == name
    assert not differing(TOKEN | {name: "a"}, TOKEN | {name: "b"}, UUID)


@pytest.mark.parametrize(
    "name",
    """accept-language content-length user-agent sec-ch-ua date x-amz-date x-request-id traceparent
    tracestate baggage x-b3-spanid x-amzn-trace-id x-cloud-trace-context sentry-trace newrelic
    x-datadog-parent-id x-forwarded-for x-forwarded-host forwarded via x-real-ip true-client-ip
    cf-ray cf-connecting-ip x-envoy-attempt-count x-envoy-expected-rq-timeout-ms x-request-start
    x-azure-ref x-amz-cf-id amz-sdk-request amz-sdk-invocation-id x-stainless-retry-count
    x-stripe-client-user-agent x-stripe-client-telemetry postman-token x-csrf-token x-xsrf-token
    x-nonce x-hub-signature-256 x-jws-signature dpop g-recaptcha-response x-fapi-interaction-id
    x-fapi-customer-ip-address x-ms-client-request-id x-correlation-id x-timestamp connection
    x-idempotency-key x-original-uri x-authenticity-token x-form-key x-totp x-mfa-token x-auth-ts
    x-aws-waf-token x-useragent x-userip x-sent-at x-try-count upstash-retried x-request-deadline
    x-aws-sqsd-receive-count x-flow-id x-ms-activity-id ms-cv uberctx-a max-forwards x-ssl-cipher
    x-amzn-tls-version x-ja3-fingerprint x-haproxy-unique-id x-content-sha256 sec-fetch-user
    x-client-ja3-fingerprint x-client-tls-fingerprint""".split(),  # noqa: SIM905
)
def test_what_changes_between_honest_retries_never_counts(name):
    assert not differing({name: "1"}, {name: "2"}) and not differing({}, {name: "2"})


def test_other_headers_and_cookies_count_as_far_as_the_key_and_scope_leave_doubt():
    def differs(name, one, other, *, base=TOKEN, **options):
        return differing(base | {name: one}, base | {name: other}, **options)

    assert differs("x-front", "a", "b", base={}) == "x-front"
    assert not differs("x-front", "a", "b") and not differs("x-front", "a", "b", base={}, key=UUID)
    assert differs("cookie", "PHPSESSID=a", "PHPSESSID=b") == "cookie:phpsessid"
    assert not differs("cookie", "sid=a; theme=1; _ga=1; csrftoken=1", "csrftoken=2; sid=a; _ga=2")
    assert not differs("cookie", "sid=a", "sid=b", base={}, key=UUID)
    assert not differs(
        "x-user-id", "a", "b", its_rule=rule(key_scheme("header:authorization header:a"))
    )


@pytest.mark.parametrize("name", ["_time_session", "_trace_session", "sign_in_token", "ssid"])
def test_a_session_cookie_counts_whatever_else_its_name_holds(name):
    def cookies(session, other):
        others = f"aws-waf-token={other}; heroku-session-affinity={other}; form_key={other}"
        return TOKEN | {"cookie": f"{name}={session}; {others}"}

    assert differing(cookies("a", 1), cookies("b", 1)) == f"cookie:{name}"
    assert not differing(cookies("a", 1), cookies("a", 2))


def test_the_host_name_counts_under_any_scope_but_none():
    def differs(one, other, **options):
        return differing({"host": one}, {"host": other}, **options)

    named, unscoped = rule(key_scheme("header:x-shop")), rule(key_scheme(""))
    assert differs("a.example", "b.example") == differs("a", "b", its_rule=named) == "host"
    assert not differs("a", "b", its_rule=unscoped) and not differs("a", "b", key=UUID)
    for other in ("A.example.:8443", "10.0.0.1:80", "[::1]:80", "localhost:8080"):
        assert not differs("a.example", other)


def certificate(name):
    key, now = Ed25519PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now, now)
    return builder.sign(key, None)


def test_a_renewed_certificate_is_the_same_caller():
    def xfcc(text):
        return {"x-forwarded-client-cert": text}

    def forms(name):
        made = certificate(name)
        der = base64.b64encode(made.public_bytes(Encoding.DER)).decode()
        return [
            xfcc(f'By=spiffe://us;Hash={der[-9:]};Subject="";URI=spiffe://{name}'),
            {"ssl-client-cert": quote(made.public_bytes(Encoding.PEM))},
            {"client-cert": f":{der}:"},
            {"x-ssl-client-dn": name, "x-ssl-client-sha1": der[-20:]},
            {"x-client-cn": name, "x-client-fingerprint": der[-20:]},
            {"x-forwarded-tls-client-cert-info": quote(f'Subject="CN={name}";NA="{der[-9:]}"')},
        ]

    for first, renewed, other in zip(forms("ann"), forms("ann"), forms("bob"), strict=True):
        assert not differing(first, renewed) and differing(first, other)
    assert differing(xfcc("Hash=1"), xfcc("Hash=2"))


def test_a_record_stays_small_and_keeps_no_secret_however_many_headers_there_are():
    many = {f"x-{number}-{'n' * 500}": "1" for number in range(400)}
    assert len(identity(DEFAULT, "k", **many).describe_caller()) < 2500
    assert differing(many, many | {f"x-99-{'n' * 500}": "2"}) == "other-headers"
    assert identity(DEFAULT, UUID, authorization="sk_live_1").describe_caller() == "Bearer"


def test_a_padded_jwt_names_its_account_and_a_whole_cookie_header_does_not():
    def account(header, template, **claims):
        payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode()
        sent = sources("k", **{header: template.format(f"e30=.{payload}.cw==")})
        return request_digest(FoundKey(key_scheme(f"header:{header}"), "m", Key("k"), sent), b"f")

    ann = account("x-jwt", "{}", sub="ann", exp=1)
    assert account("x-jwt", "{}", sub="ann", exp=22) == ann != account("x-jwt", "{}", sub="bob")
    assert account("cookie", "t={}", sub="ann") == account("cookie", "t={}; a=1", sub="ann")


def test_the_stored_digests():
    """These are in users' databases. Never edit them."""
    headers = {"authorization": "Basic c2tfbGl2ZV8xOg==", "host": "shop.example", "x_user": "7"}
    assert identity(DEFAULT, "order-1", **headers).describe_caller() == (
        "Basic 2 host=7fb30f091130c91e authorization=e3ae05ad23674827 x-user=7cff114624c5adfa"
    )

    found = FoundKey(DEFAULT.key_scheme, "mark", Key("order-1"), sources("order-1", **headers))
    by_token = replace(found, scheme=key_scheme("jwt:sub")).with_vouched(
        {Selector("jwt", "sub"): ["a"], ISSUER: ["i"]}
    )
    stored = [
        vault.seal_request_digest(request_digest(each, b"f" * 32)).hex()
        for each in (found, by_token)
        for vault in (Vault(), Vault([b"k" * 32]))
    ]
    assert stored == [
        "b79cf0a4a273eefab7a408f23e757dd6",
        "59d2fe2808fb3c78a5c5765f0e2b43a1",
        "9173e609d154c46421e9c40c4035ce20c0db5cb592a943d3ab6bba6c3bce9252",
        "254abfaa63262dfda1ce3ec2ceb7c69bc0db5cb5a1449a4109b9909917ba2585",
    ]
