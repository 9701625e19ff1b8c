"""Signs tokens, and publishes the keys."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

KEYS = {
    "one": ("RS256", rsa.generate_private_key(65537, 2048)),
    "two": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "three": ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    "four": ("ES256", ec.generate_private_key(ec.SECP256R1())),
}


def token(signer="one", kid="", **claims):
    """A claim or a `kid` of None is left out."""
    algorithm, key = KEYS[signer]
    claims = {"sub": "shop-a", "exp": time.time() + 3600, **claims}
    head = {} if kid is None else {"kid": kid or signer}
    return jwt.encode({n: v for n, v in claims.items() if v is not None}, key, algorithm, head)


def jwk(name, **members):
    algorithm, key = KEYS[name]
    public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), True)
    return {**public, "kid": name, **members}


def jwks(*keys):
    return json.dumps({"keys": [jwk(k) if k in list(KEYS) else k for k in keys]}).encode()
