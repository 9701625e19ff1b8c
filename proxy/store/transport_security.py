"""What a database URL and libpq's variables demand of the connection: honoured, or refused."""

import os
import ssl
from typing import Any

from proxy.errors import SetupError
from proxy.telemetry.logs import log

_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "requiressl": "PGREQUIRESSL",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "sslcert": "PGSSLCERT",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "sslkey": "PGSSLKEY",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
}
# asyncpg has none of these. Each may have only the values that need nothing of it.
_TOLERATED = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0", "1"),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
}
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_WEAK = _MODES[:3]
_SSL_AS_MODE = {mode: mode for mode in _MODES} | {"false": "", "0": "", "off": "", "": ""}
_SSL_AS_MODE |= dict.fromkeys(("true", "1", "on", "no-verify"), "require")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


def secure(options: dict[str, str], *, is_local: bool) -> dict[str, Any]:
    """Rewrites `options` for asyncpg, and returns what it takes only as an argument.

    The variables say nothing about a Unix socket, such as the embedded database's.
    """
    inherited = {
        name: value
        for name, variable in _VARIABLES.items()
        if not is_local and (value := os.environ.get(variable, "").strip())
    }
    given = inherited | options
    for name, tolerated in _TOLERATED.items():
        if name in given and given[name] not in tolerated:
            source = f"database.url: {name}" if name in options else _VARIABLES[name]
            raise SetupError(
                f"{source} asks for what the proxy's driver cannot do. Remove it, and use "
                "sslmode=verify-full for a private connection to a verified server."
            )
        options.pop(name, None)
    if mode := _mode(options, given):
        options["sslmode"] = mode

    if given.get("sslrootcert") == "system" and (mode != "disable" or "sslrootcert" in options):
        options.pop("sslrootcert", None)
        del given["sslrootcert"]
        return {"ssl": _load_certificates(given)}
    if any(name in options for name in _FILES):
        _load_certificates(options)  # now, or a bad file would pass for an outage
    return {}


def _mode(options: dict[str, str], given: dict[str, str]) -> str:
    """The strongest that is asked for, or nothing."""
    alias = _SSL_AS_MODE.get(options.pop("ssl", "").lower())
    if alias is None:
        raise SetupError(f"database.url: ssl must be true, false or one of {', '.join(_MODES)}.")
    mode = options.get("sslmode") or alias or given.get("sslmode", "")
    demands = {"ssl": alias} if alias and alias not in _WEAK else {}
    if given.get("requiressl") == "1":
        demands["requiressl"] = "require"
    if given.get("channel_binding") == "require":
        log.warning("channel_binding is not supported; use sslmode=verify-full to trust the server")
        demands["channel_binding"] = "require"
    if demands and mode == "disable":
        raise SetupError(f"database.url: {next(iter(demands))} needs TLS, but sslmode is disable.")
    if mode and mode not in _MODES:
        return mode  # the driver refuses it by name
    return max(filter(None, (mode, *demands.values())), key=_MODES.index, default="")


def _load_certificates(given: dict[str, str]) -> ssl.SSLContext:
    for name in _FILES:
        if name in given and not os.access(given[name], os.R_OK):
            raise SetupError(f"database.url: {name} names {given[name]}, which cannot be read.")
    try:
        context = ssl.create_default_context(cafile=given.get("sslrootcert"))
        context.set_alpn_protocols(["postgresql"])  # sslnegotiation=direct needs it
        if given.get("ssl_min_protocol_version") == "TLSv1.3":
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        if "sslcrl" in given:
            context.load_verify_locations(given["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if "sslcert" in given:
            password = given.get("sslpassword", "")  # with None, OpenSSL would prompt
            context.load_cert_chain(given["sslcert"], given.get("sslkey"), password)
    except OSError as error:
        names = " or ".join(name for name in _FILES if name in given)
        raise SetupError(
            f"database.url: the file of {names} cannot be loaded ({error.strerror}). "
            "Each must be readable and in PEM form, and sslcert needs its sslkey."
        ) from None
    return context
