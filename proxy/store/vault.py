"""Encryption at rest. The layouts here are part of the stored format.

A value is `00 bytes` when plain, or `01 key-id(4) nonce(12) ciphertext` under AES-256-GCM.
A fingerprint is its 32 bytes when plain, or `key-id(4) HMAC-SHA256(32)`.
A request digest is `request(16)`, followed by `voucher(4) vouched(12)` if it has those.
"""

import hmac
import json
import os
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from cryptography.exceptions import InvalidTag
from pydantic import TypeAdapter

from proxy.core.digests import RequestDigest
from proxy.core.records import AttemptResult, Claim, RecordPolicy
from proxy.messages import Response

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_PLAIN, _SEALED = b"\0", b"\1"
_PLAIN_FINGERPRINT_BYTES = 32
_ABOVE_ALL = b"\xff" * 32
_REMEMBERED = TypeAdapter(dict[str, str])


@cache
def _aes_gcm() -> "type[AESGCM]":
    """Importing this is a tenth of a command's start, and only `encryption` needs it."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM


def key_id(key: bytes) -> bytes:
    return hmac.digest(key, b"id", "sha256")[:4]


class Vault:
    """Encrypts with the first key and decrypts with any. With no keys, values are stored plain."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.use(keys)

    def use(self, keys: Sequence[bytes]) -> None:
        self._keys = {key_id(key): key for key in keys}
        self._sealing_id = key_id(keys[0]) if keys else None

    def seal_fingerprint(self, record_id: bytes, fingerprint: bytes) -> bytes:
        if self._sealing_id is None:
            return fingerprint
        return self._keyed(self._sealing_id, record_id, fingerprint)

    def fingerprint_matches(
        self, record_id: bytes, stored: bytes, fingerprint: bytes
    ) -> bool | None:
        """Returns None if the key that it was stored under is no longer configured."""
        if len(stored) == _PLAIN_FINGERPRINT_BYTES:
            return stored == fingerprint
        if stored[:4] not in self._keys:
            return None
        return hmac.compare_digest(stored, self._keyed(stored[:4], record_id, fingerprint))

    def seal_request_digest(self, digest: RequestDigest) -> bytes:
        return b"".join(self._blinded(self._sealing_id, digest))

    def ranges_like(self, digest: RequestDigest) -> Iterator[tuple[bytes, bytes]]:
        """The stored digests of the same request and account, under any key or none."""
        for used_id in (None, *self._keys):
            request, voucher, vouched = self._blinded(used_id, digest)
            yield request + voucher + vouched, request + voucher + vouched
            if voucher:  # What another voucher said cannot tell the accounts apart.
                yield request, request + voucher
                yield request + voucher + _ABOVE_ALL, request + _ABOVE_ALL

    def seal_response(self, record_id: bytes, attempt: str, response: Response) -> bytes:
        return self._seal(record_id, f"answer {attempt} {response.status}", response.pack())

    def seal_result(self, result: AttemptResult) -> bytes | None:
        claim, response = result.claim, result.response
        return self.seal_response(claim.id, claim.attempt, response) if response else None

    def open_response(
        self, record_id: bytes, attempt: str, status: int, stored: bytes
    ) -> Response | None:
        packed = self._open(record_id, f"answer {attempt} {status}", stored)
        try:
            return None if packed is None else Response.unpack(status, packed)
        except ValueError:
            return None

    def seal_remembered(self, record_id: bytes, values: dict[str, str] | None) -> bytes | None:
        return self._seal(record_id, "remembered", json.dumps(values).encode()) if values else None

    def open_remembered(self, record_id: bytes, stored: bytes | None) -> dict[str, str] | None:
        """None if there are values that cannot be opened."""
        if stored is None:
            return {}
        text = self._open(record_id, "remembered", stored)
        try:
            return None if text is None else _REMEMBERED.validate_json(text)
        except ValueError:
            return None

    def search_tokens(self, remembered: dict[str, str]) -> str:
        """What the index holds of a record's remembered values."""
        return " ".join({self._token(self._sealing_id, each) for each in remembered.values()})

    def tokens_like(self, value: str) -> list[str]:
        """The tokens that a value may be stored under, with any key or none."""
        return [self._token(used_id, value) for used_id in (None, *self._keys)]

    def claim_columns(self, claims: list[Claim]) -> dict[str, Any]:
        """The parameters of the fragment `claims`."""
        optional: dict[str, list[Any]] = {
            "owner": [each.owner for each in claims],
            "caller": [each.caller for each in claims],
            "request_digest": [
                each.request_digest and self.seal_request_digest(each.request_digest)
                for each in claims
            ],
            "remembered": [self.seal_remembered(c.id, c.remembered) for c in claims],
            "search_tokens": [
                self.search_tokens(each.remembered) if each.remembered else None for each in claims
            ],
        }
        return {
            "ids": [each.id for each in claims],
            "attempt": [each.attempt for each in claims],
            "key": [each.key for each in claims],
            "route": [each.route for each in claims],
            "method": [each.method for each in claims],
            "path": [each.path for each in claims],
            "terms": [each.policy.stored for each in claims],
            "keying": [each.scheme_mark for each in claims],
            "origin": [each.origin for each in claims],
            "fingerprint": [self.seal_fingerprint(each.id, each.fingerprint) for each in claims],
            # The driver is slow to encode nulls, and Postgres pads a missing array with them.
            **{name: values if any(values) else None for name, values in optional.items()},
        }

    def open_row(self, row: Any) -> dict[str, Any]:
        """A record's columns by name, with None for `policy` or `remembered` if unreadable."""
        columns = dict(row)
        columns["policy"] = RecordPolicy.from_stored(columns.pop("terms"))
        columns["remembered"] = self.open_remembered(row["id"], row["remembered"])
        return columns

    def _seal(self, record_id: bytes, purpose: str, value: bytes) -> bytes:
        if self._sealing_id is None:
            return _PLAIN + value
        nonce = os.urandom(12)
        sealed = self._cipher(self._sealing_id, record_id).encrypt(nonce, value, purpose.encode())
        return b"".join((_SEALED, self._sealing_id, nonce, sealed))

    def _open(self, record_id: bytes, purpose: str, stored: bytes) -> bytes | None:
        if stored[:1] == _PLAIN:
            return stored[1:]
        used_id, nonce, sealed = stored[1:5], stored[5:17], stored[17:]
        if stored[:1] != _SEALED or used_id not in self._keys or not sealed:
            return None
        try:
            return self._cipher(used_id, record_id).decrypt(nonce, sealed, purpose.encode())
        except (InvalidTag, ValueError):
            return None

    def _cipher(self, used_id: bytes, record_id: bytes) -> "AESGCM":
        """Derives a key for this record alone.

        A value that is copied to another record then fails to open, and no key is used often
        enough for random nonces to collide.
        """
        return _aes_gcm()(hmac.digest(self._keys[used_id], b"seal" + record_id, "sha256"))

    def _blinded(self, used_id: bytes | None, digest: RequestDigest) -> tuple[bytes, bytes, bytes]:
        """With a key, a reader of the database cannot test guesses at a request's body."""
        request, voucher, vouched = digest.request, digest.voucher, digest.vouched
        if used_id is not None:
            request = hmac.digest(self._keys[used_id], b"request" + request, "sha256")
        # Mixing the request in keeps the column from linking one account's records.
        vouched = vouched and sha256(request + vouched).digest()
        return request[:16], voucher[:4], vouched[:12]

    def _token(self, used_id: bytes | None, value: str) -> str:
        key = b"" if used_id is None else self._keys[used_id]
        message = b"search" + value.strip().encode(errors="surrogatepass")
        return hmac.digest(key, message, "sha256")[:8].hex()

    def _keyed(self, used_id: bytes, record_id: bytes, fingerprint: bytes) -> bytes:
        message = b"fingerprint" + record_id + fingerprint
        return used_id + hmac.digest(self._keys[used_id], message, "sha256")
