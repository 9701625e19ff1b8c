"""Verifying JSON Web Tokens, for `jwt:` selectors and for the admin listener's single sign-on.

`Verifier` goes from a request's headers to the claims of its token. Checking a signature is slow,
so it caches each verified token until an issuer's keys change. A `KeySet` holds one issuer's
keys, from a URL, a file or a shared secret. It reads them again every few minutes, and sooner when
a token is signed by a key that it does not have.
"""

import asyncio
import json
import math
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import jwt
from jwt import PyJWK
from jwt.types import Options
from jwt.utils import base64url_encode
from multidict import MultiMapping

from proxy.bodies.json_paths import member, texts_at
from proxy.errors import NoResponse, Problem
from proxy.fields.scalars import MAX_FILE_BYTES, read_small_file
from proxy.messages import Fetch, OutboundRequest
from proxy.rules.sections import Jwt
from proxy.rules.selectors import Sources
from proxy.telemetry import metrics
from proxy.telemetry.logs import describe, log

# These are all arbitrary.
REFRESH_S = 300  # A key that the issuer withdraws is accepted for at most this long.
PAUSE_S = 10  # The least time between readings, so that forged tokens cannot flood the issuer.
PAUSE_WITH_NO_KEYS_S = 2  # Shorter, because every payment is refused meanwhile.
MAX_KEYS = 1000
CACHED_BYTES = 4 * 1024 * 1024  # Of tokens. Their claims take a few times as much.
_MOST_KEYS_TRIED = 8  # For a token that does not name its key.
_EARLY_S = 5  # An issuer's clock may be ahead, and a token is used as soon as it is made.

# This warning would break into the log's lines. `doctor` reports short keys instead.
warnings.filterwarnings("ignore", category=jwt.warnings.InsecureKeyLengthWarning)

_ACCEPT = [(b"Accept", b"application/json"), (b"User-Agent", b"idempotency-proxy")]
_PRIVATE_MEMBERS = ("d", "p", "q", "dp", "dq", "qi", "oth")
# `_is_for` checks `aud`. Issuers put numbers in `sub` and `jti`, and `iat` promises nothing.
_UNCHECKED = Options(verify_aud=False, verify_iat=False, verify_sub=False, verify_jti=False)

Keys = tuple[PyJWK, ...]
Claims = Mapping[str, Any]
Clock = Callable[[], float]


def claim(claims: Any, path: str) -> Any:
    """The claim at a path, or None.

    A name may itself hold dots, as in `https://shop.example/org.id`, so at each level the longest
    name that is present counts.
    """
    name = path
    while isinstance(claims, Mapping) and name not in claims and "." in name:
        name = name.rpartition(".")[0]
    if not isinstance(claims, Mapping):
        name = path.partition(".")[0]
    value = member(claims, [name])
    return value if name == path or value is None else claim(value, path[len(name) + 1 :])


def claim_texts(claims: Any, path: str) -> list[str]:
    """A claim as a selector's value. An object or a list gives no value."""
    return texts_at([claim(claims, path)], "0")


class KeySet:
    """One issuer's keys. If their source fails, the last ones that were read stay in use."""

    def __init__(
        self, check: Jwt, fetch: Fetch, clock: Clock, on_change: Callable[[], None]
    ) -> None:
        self._check, self._fetch, self._clock, self._on_change = check, fetch, clock, on_change
        self.keys: Keys = ()  # It stays the same object until the source changes.
        self.is_stale = False  # The last reading failed, so the issuer may have newer keys.
        self._listed: list[Any] | None = None
        self._read_at: float | None = None
        self._reading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def refresh(self) -> None:
        """Reads the source, unless that was just done. Concurrent calls share one reading."""
        pause_s = PAUSE_S if self.keys else PAUSE_WITH_NO_KEYS_S
        if self._read_at is None or not 0 <= self._clock() - self._read_at < pause_s:
            self._begin_reading()
        if self._reading:
            await asyncio.wait([self._reading])  # A caller who hangs up does not cancel it.

    def close(self) -> None:
        for pending in (self._timer, self._reading):
            if pending:
                pending.cancel()

    def _begin_reading(self) -> None:
        if self._reading is None:
            self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            listed = await fetch_keys(self._check, self._fetch)
            if listed != self._listed:
                self.keys = await asyncio.to_thread(usable_keys, listed, self._check)
                self._listed = listed
                self._on_change()
            cause = None if self.keys else "it has no key that can verify a signature"
        except Exception as error:  # Whatever failed, the next reading must still be scheduled.
            cause = str(error) if isinstance(error, NoResponse) else describe(error)
        self._read_at, self._reading = self._clock(), None
        self.is_stale = cause is not None
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(REFRESH_S, self._begin_reading)
        if cause:
            log.warning("cannot read the JWKS", cause=cause, keys_at_hand=len(self.keys))
        if self._check.secret is None:
            metrics.JWKS_FETCHES.labels("failed" if cause else "ok").inc()


async def fetch_keys(check: Jwt, fetch: Fetch) -> list[Any]:
    """The set's `keys`, usable or not. Raises NoResponse."""
    if check.secret is not None:
        secret = base64url_encode(check.secret.encode(errors="surrogateescape")).decode()
        return [{"kty": "oct", "alg": each, "k": secret} for each in ("HS256", "HS384", "HS512")]
    if check.jwks_file is not None:
        try:
            content = await asyncio.to_thread(read_small_file, check.jwks_file)
        except ValueError as error:
            raise NoResponse(f"{check.jwks_file} {error}") from None
    else:
        url = check.jwks_url
        request = OutboundRequest("GET", "", _ACCEPT, url=url, max_response_bytes=MAX_FILE_BYTES)
        response = await fetch(request)
        if response.status != 200:
            raise NoResponse(f"it answered {response.status}")
        content = response.body
    with suppress(ValueError, RecursionError):
        document = json.loads(content)
        if isinstance(document, dict) and isinstance(listed := document.get("keys"), list):
            return listed[:MAX_KEYS]
    raise NoResponse('it is not a JSON Web Key Set, which is JSON of the form {"keys": [...]}')


def usable_keys(listed: list[Any], check: Jwt) -> Keys:
    """Each is bound to one algorithm. Anyone can read a URL, so a secret there proves nothing."""
    keys = []
    for each in listed:
        with suppress(Exception):  # One unsupported key must not make the others unusable.
            if each.get("use", "sig") == "sig" and "verify" in each.get("key_ops", ["verify"]):
                keys.append(PyJWK({name: each[name] for name in each.keys() - _PRIVATE_MEMBERS}))
    return tuple(key for key in keys if key.key_type != "oct" or not check.jwks_url)


class Verifier:
    def __init__(self, fetch: Fetch, clock: Clock = time.time) -> None:
        self._fetch, self._clock = fetch, clock
        self._key_sets: dict[object, KeySet] = {}  # By `_source_of`.
        self._verified: OrderedDict[tuple[Jwt, str], Claims] = OrderedDict()
        self._cached_bytes = 0
        self._logged: set[str] = set()

    def apply(self, checks: Iterable[Jwt]) -> None:
        """After a reload: files are read again, and URLs that no rule names are forgotten."""
        kept = {_source_of(check) for check in checks if check.jwks_url}
        for source in self._key_sets.keys() - kept:
            self._key_sets.pop(source).close()
        self._forget_tokens()
        self._logged.clear()

    async def claims(self, check: Jwt, headers: MultiMapping[str]) -> Claims:
        """Raises Problem: `token_invalid`, or `authorizer_unavailable` if keys are lacking."""
        tokens = {_without_scheme(value) for value in Sources(headers, "", {}).values(check.source)}
        if len(tokens) != 1:  # Given two, the backend might believe the other one.
            raise self.refusal(f"{'two tokens' if tokens else 'no token'} in {check.source}")
        token = tokens.pop()
        try:
            if (claims := self._verified.get((check, token))) is None:
                claims = await self._verify(check, token)
                self._keep(check, token, claims)
            if float(claims.get("exp", math.inf)) <= self._clock():
                raise jwt.ExpiredSignatureError
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise self.refusal(type(error).__name__) from None
        return claims

    def refusal(self, cause: str) -> Problem:
        """The caller is not told why; the log is, once for each cause, which quotes no token."""
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("a token was refused", cause=cause)
        return Problem("token_invalid")

    async def _verify(self, check: Jwt, token: str) -> Claims:
        head = jwt.get_unverified_header(token)
        tried = self._key_set_of(check).keys
        if (claims := _decode(check, token, head, tried)) is not None:
            return claims
        while True:
            key_set = self._key_set_of(check)
            await key_set.refresh()
            if key_set is self._key_set_of(check):  # Otherwise a reload replaced it meanwhile.
                break
        keys, kid = key_set.keys, head.get("kid")
        if keys is not tried and (claims := _decode(check, token, head, keys)) is not None:
            return claims
        has_its_key = kid is not None and any(key.key_id == kid for key in keys)
        if not keys or (key_set.is_stale and not has_its_key):
            raise Problem("authorizer_unavailable")
        raise self.refusal("no key of the issuer has signed it")

    def _key_set_of(self, check: Jwt) -> KeySet:
        if (source := _source_of(check)) not in self._key_sets:
            self._key_sets[source] = KeySet(check, self._fetch, self._clock, self._forget_tokens)
        return self._key_sets[source]

    def _keep(self, check: Jwt, token: str, claims: Claims) -> None:
        if (check, token) not in self._verified:
            self._cached_bytes += len(token)
        self._verified[check, token] = claims
        while self._cached_bytes > CACHED_BYTES:
            (_, oldest), _ = self._verified.popitem(last=False)
            self._cached_bytes -= len(oldest)

    def _forget_tokens(self) -> None:
        self._verified.clear()
        self._cached_bytes = 0


def _source_of(check: Jwt) -> object:
    """Only the fields that say where the keys are, so that rules can share a key set."""
    return check.jwks_url, check.jwks_file, check.secret


def _without_scheme(value: str) -> str:
    """A DPoP token is read like any other. Checking its proof is left to the backend."""
    value = value.strip('"')  # A cookie with a space in it is quoted.
    scheme, _, token = value.partition(" ")
    return token.lstrip() if scheme.lower() in ("bearer", "dpop") else value


def _is_for(audience: tuple[str, ...], claims: Claims) -> bool:
    """Cognito's access tokens have no `aud`, and name the app in `client_id`."""
    named = claims.get("aud", claims.get("client_id"))
    return any(each in audience for each in (named if isinstance(named, list) else [named]))


def _decode(check: Jwt, token: str, head: Mapping[str, Any], keys: Keys) -> dict[str, Any] | None:
    """None if none of the keys signed it. Raises PyJWTError if it is bad in another way."""
    kid = head.get("kid")
    fitting = [
        key
        for key in keys
        if key.algorithm_name == head.get("alg") and (kid is None or key.key_id in (kid, None))
    ]
    for key in fitting[:_MOST_KEYS_TRIED]:
        try:
            claims = jwt.decode(
                token, key, [key.algorithm_name], _UNCHECKED, issuer=check.issuer, leeway=_EARLY_S
            )
        except jwt.InvalidSignatureError:
            continue
        if check.audience and not _is_for(check.audience, claims):
            raise jwt.InvalidAudienceError
        return claims
    return None
