"""Encryption at rest. The layouts here are part of the stored format.

A value is `00 bytes` when plain, or `01 key-id(4) nonce(12) ciphertext` under AES-256-GCM.
A fingerprint is its 32 bytes when plain, or `key-id(4) HMAC-SHA256(32)`.
"""

import hmac
import json
import os
from collections.abc import Sequence
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import TypeAdapter

from proxy.core.records import AttemptResult, RecordPolicy
from proxy.messages import Response

_PLAIN, _SEALED = b"\0", b"\1"
_PLAIN_FINGERPRINT_BYTES = 32
_REMEMBERED = TypeAdapter(dict[str, str])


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

    def seal_answer(self, record_id: bytes, attempt: str, response: Response) -> bytes:
        return self._seal(record_id, f"answer {attempt} {response.status}", response.pack())

    def seal_result(self, result: AttemptResult) -> bytes | None:
        claim, response = result.claim, result.response
        return self.seal_answer(claim.id, claim.attempt, response) if response else None

    def open_answer(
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

    def _cipher(self, used_id: bytes, record_id: bytes) -> AESGCM:
        """Derives a key for this record alone.

        A value that is copied to another record then fails to open, and no key is used often
        enough for random nonces to collide.
        """
        return AESGCM(hmac.digest(self._keys[used_id], b"seal" + record_id, "sha256"))

    def _keyed(self, used_id: bytes, record_id: bytes, fingerprint: bytes) -> bytes:
        message = b"fingerprint" + record_id + fingerprint
        return used_id + hmac.digest(self._keys[used_id], message, "sha256")
