"""Telling apart two callers who have the same `scope` values and use the same key.

The default scope knows three headers. If merchants are told apart by a fourth, they all count as
one caller, and the second to use the key `order-1` would be shown the first one's receipt. So a
record keeps a short digest of other headers, and a retry must match them. The easier the key is to
hit by chance, and the less the scope says, the more headers count.

A record stores this as text, which is part of the stored format:

    AUTH-SCHEME LEVEL name=digest name=digest ...

The scheme of the `Authorization` header is `-` if there was none. The names are kept so that the
log can say which header differed, and so that the lists below can change.
"""

import base64
import re
from collections import defaultdict
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from hashlib import sha256
from urllib.parse import quote, unquote

from multidict import MultiMapping

from proxy.rules.keys import KeyScheme
from proxy.rules.selectors import cookies_in, host_name


class Level(IntEnum):
    """Which headers a retry must repeat. `Host` counts at each level but CALLER_HEADERS."""

    HOST_ONLY = 0
    CALLER_HEADERS = 1
    CALLER_HEADERS_AND_COOKIES = 2
    ALL_HEADERS = 3


def _names(*patterns: str) -> re.Pattern[str]:
    """Each is searched for in a name in lower case. A word between < and > must stand alone."""
    text = "|".join(patterns).replace("<", "(?<![a-z])").replace(">", "(?![a-z])")
    return re.compile(text)


# A name that ends in one of these is a caller's, whatever it begins with. Examples are
# x-signature-merchant-id, x-trace-user and _time_session, a Rails application's cookie.
_ENDS_WITH_A_CALLER = _names(
    r"^(?!sec-).*(user|account|merchant|tenant|customer|certificate)[-_]?(id|name)?$|^_.*_session$"
)
# Other names with these words never count, even beside a word for a caller, as in
# x-fapi-customer-ip-address, x-auth-date and x-csrf-token.
_NEVER = _names(
    # One-time values. But x-hmac-access-key names the signer, and sign_in_token is a credential.
    r"(signature|<sign?>(?![-_]in>)|hmac)(?!.*(key|user|client))",
    r"nonce|one-?time|<t?otp(code|token)?>|<dpop>|(mfa|2fa|waf|postman)[-_]token|captcha|turnstile",
    r"csrf|xsrf|forgery|verification-?token|authenticity|<form[-_](key|token)",
    # The key, the client program and the connection.
    r"idempoten|user[-_]?agent|^sec-|<(client|user|customer)?ip(v[46])?>",
    r"(ssl|tls)[-_]session|<ja[34]|<tls[-_]fingerprint",
    # Times, traces and retry counters.
    r"<(date|time)>|<ts$|time$|time(stamp|out|zone)>",
    r"trace|<span(?!ish)|telemetry|retry|retrie[sd]|attempt",
    r"<(req|request|correlation|interaction|invocation)[-_]?([ug]u)?id>",
)
_CERTIFICATE = r"cert|<ssl[-_]client>|(ssl|tls|client)[-_](dn|cn|subject)>|(ssl|client).*print$"
_SAYS_WHO_IS_CALLING = _names(
    r"auth(?!ority)|token|key|secret|credential|passw|jwt|assertion|oidc|sess|login|logged",
    r"<(s?sid|pass|passphrase|pwd|bearer|ticket|sso|saml|licen[cs]e)>|^\.aspnet.*cookie",
    r"user|<uid>|<sub>|subject|principal|identity|email|remember|consumer|customer|on-behalf",
    r"shopper|buyer|payer|<owner|subscriber|impersonat|<act(or|-as)>|<psu-(corporate-)?id$",
    r"account|merchant|tenant|organi[sz]ation|company|workspace|partner|seller|vendor",
    r"<(acct|org|shop|store|team|business|member|caller|realm|usr|cust|mch|mid)(id|name|code)?>",
    r"<(client|app|application|project|site|api|access|profile)[-_]?id>|<client-(name|code)$",
    rf"<dn>|{_CERTIFICATE}",
)
_KNOWN_TO_CHANGE = _names(
    r"^((x-(amz-|ms-)?)?content-|accept)|^(repr-)?digest$",
    # Transport and caching.
    r"^(connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|priority|pragma)$",
    r"^(cache-control|early-data|http2-settings|proxy-connection|upgrade-insecure-requests)$",
    # Tracing, dates and retry counters.
    r"baggage|<b3>|newrelic|datadog|instana|dynatrace|^sw8|^x-ot-|^request-context$",
    r"^(x-(haproxy-)?unique-id|rndr-id|singularityheader|ms-cv)$|^(uberctx|pinpoint)-|correlation",
    r"<(flow|activity|log|execution)-?id$|(sent|received)-at$|deadline|<tr(y|ies)>|receive-count",
    # Forwarding, by proxies, meshes and CDNs.
    r"forwarded|<via$|cdn-loop|^x-(original|envoy|azure|arr|fd|vercel|varnish|amz-cf|appengine)",
    r"^x-(kong|nf|akamai|railway|waws|amzn-tls)-|(ssl|tls)-(cipher|protocol|version)",
    r"^(cf|cloudfront|fastly|fly|akamai|l5d|heroku)-|^x-(request|queue)-start$|^x-(timer|scheme)$",
    r"^max-forwards$|<port>|remote[-_]addr|^x-cf-instance|rate-?limit",
    # What SDKs count and measure.
    r"^amz-sdk-|^x-stainless-|^x-goog-api-client$|redeliver",
)
# Analytics, fraud checks and load balancers renew these cookies by themselves. Some have "session"
# or "user" in their names, but no backend tells its callers apart by them. Each pattern must be
# narrow, since Rails names its session cookie after the application, as in `_gateway_session`.
_THIRD_PARTY_COOKIE = _names(
    r"^_(ga[ct]?|gid|gcl|fbp|dd_s|uet[sv]id|cl[cs]k|cfuvid)>|^_hj(?!.*_session$)",
    r"^(__cf|cf_clearance|__stripe_|awsalb|ai_session|ai_user|ajs_|sbjs_|intercom-)",
    r"^amp_(mktg_)?[0-9a-f]{6}|^mp_.*mixpanel|session-affinity|^ab\.storage|^optimizely",
)
_is_certificate = lru_cache(maxsize=1024)(_names(_CERTIFICATE).search)
_CERTIFICATE_NAME = _names(r"^(?!.*(issuer|<i>)).*(subject|<dn>|<cn>|<uri>|<san>)")
_XFCC = "x-forwarded-client-cert"
_XFCC_NAMES = re.compile(r'(?:^|[;,])\s*((?:subject|uri|san)=(?:"(?:[^"\\]|\\.)+"|[^;,"]+))', re.I)
_AUTH_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9-]{0,23}) ")

# A request can have hundreds of long header names, and a record should stay small.
_MAX_NAMES, _MAX_NAME_LENGTH, _THE_REST = 32, 48, "other-headers"
_DIGEST_CHARACTERS = 16


def level_for(scheme: KeyScheme, *, is_random_key: bool, has_caller: bool) -> Level | None:
    """None if the key and the scope are enough."""
    if not scheme.scope:
        return None
    if not scheme.has_default_scope:  # A scope that the file names is believed.
        return None if is_random_key else Level.HOST_ONLY
    if is_random_key:
        return None if has_caller else Level.CALLER_HEADERS
    return Level.CALLER_HEADERS_AND_COOKIES if has_caller else Level.ALL_HEADERS


def describe_caller(
    scheme: KeyScheme, level: Level | None, headers: MultiMapping[str], salt: bytes
) -> str | None:
    """The text that a record stores."""
    auth_scheme = None
    if authorization := headers.get("Authorization"):
        # A header with no scheme is a bare secret, of which nothing may be kept.
        auth_scheme = found[1] if (found := _AUTH_SCHEME.match(authorization)) else "Bearer"
    if level is None:
        return auth_scheme
    digests = _digests(scheme, level, headers, salt)
    return " ".join([auth_scheme or "-", str(level), *map("=".join, digests.items())])


def auth_scheme_of(stored: str | None) -> str | None:
    auth_scheme = (stored or "-").partition(" ")[0]
    return None if auth_scheme == "-" else auth_scheme


def has_digests(stored: str) -> bool:
    return " " in stored


def differing_header(
    stored: str, scheme: KeyScheme, headers: MultiMapping[str], salt: bytes, *, is_lookup: bool
) -> str | None:
    """The name of a header in which a request differs from a record that `has_digests`."""
    _, number, *digests = stored.split(" ")
    level, then = Level(int(number)), dict(each.split("=") for each in digests)
    now = _digests(scheme, level, headers, salt)
    for name in sorted(then.keys() | now.keys()):
        # An IP address is no host name to compare with, and a GET lacks much of what a POST has.
        may_be_absent = name == "host" or (is_lookup and not _counts(name, Level.CALLER_HEADERS))
        if then.get(name) != now.get(name) and not (
            may_be_absent and (name in then) != (name in now)
        ):
            return name
    return None


def _digests(
    scheme: KeyScheme, level: Level, headers: MultiMapping[str], salt: bytes
) -> dict[str, str]:
    values: dict[str, list[str]] = defaultdict(list)
    if level is not Level.CALLER_HEADERS and (host := host_name(headers.get("Host", ""))):
        values["host"].append(host)
    if level is not Level.HOST_ONLY:
        for name, value in headers.items():
            if value and _counts(name := name.lower(), level) and name not in scheme.key_headers:
                values[name].append(value)
        _reduce_certificates(values)
    if "Cookie" in headers and level >= Level.CALLER_HEADERS_AND_COOKIES:
        for name, value in cookies_in(headers):
            if value and _counts(name := f"cookie:{name.lower()}", level):
                values[name].append(value)

    by_stored_name: dict[str, list[object]] = defaultdict(list)
    for number, name in enumerate(sorted(values, key=lambda name: (name != "host", name))):
        stored_name = _stored_name(name) if number < _MAX_NAMES else _THE_REST
        by_stored_name[stored_name].append((name, values[name]))
    return {
        name: sha256(salt + ascii(pairs).encode()).hexdigest()[:_DIGEST_CHARACTERS]
        for name, pairs in by_stored_name.items()
    }


@lru_cache(maxsize=1024)
def _stored_name(name: str) -> str:
    return quote(name, safe=":", errors="replace")[:_MAX_NAME_LENGTH]


@lru_cache(maxsize=1024)
def _counts(name: str, level: Level) -> bool:
    """For a header, or for a cookie as `cookie:NAME`."""
    is_cookie, name = name.startswith("cookie:"), name.removeprefix("cookie:")
    if name in ("host", "cookie") or (is_cookie and _THIRD_PARTY_COOKIE.search(name)):
        return False
    if _NEVER.search(name):
        return bool(_ENDS_WITH_A_CALLER.search(name))
    if _SAYS_WHO_IS_CALLING.search(name):
        return True
    return level is Level.ALL_HEADERS and (is_cookie or not _KNOWN_TO_CHANGE.search(name))


def _reduce_certificates(values: dict[str, list[str]]) -> None:
    """A mesh renews its certificates every few hours, so only whom they name may count."""
    if not (names := list(filter(_is_certificate, values))):
        return
    naming = {}
    for name in names:
        if _CERTIFICATE_NAME.search(name):
            naming[name] = values[name]
        elif subjects := [subject for each in values[name] for subject in _subjects_in(each)]:
            naming[name] = subjects
    # With no name, a hash or a serial number is all there is to go by. A mesh's own header may name
    # just the gateway that passed the request on, so it stands in for no other.
    if naming.keys() - {_XFCC}:
        for name in names:
            del values[name]
    values.update(naming)


@lru_cache(maxsize=256)
def _subjects_in(value: str) -> list[str]:
    """Of Envoy's or Traefik's summary of a certificate, or of a whole one as PEM or base64."""
    # Traefik percent-encodes all of its summary, so that no `=` is left in it.
    if subjects := _XFCC_NAMES.findall(value if "=" in value else unquote(value)):
        return subjects
    from cryptography import x509  # It is slow to import, and few requests need it.

    # Its parser has several kinds of error for malformed input, none of which matters here.
    with suppress(Exception):
        text = re.sub(r"-----[A-Z ]+-----", "", unquote(value).split("-----END")[0])
        certificate = x509.load_der_x509_certificate(base64.b64decode(text.split(",")[0]))
        subjects.append(certificate.subject.rfc4514_string())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        subjects += names.value.get_values_for_type(x509.UniformResourceIdentifier)
    return [each for each in subjects if each]
