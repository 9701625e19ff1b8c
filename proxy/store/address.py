"""Turns a database URL into the arguments that asyncpg needs.

Hosting providers write their URLs for libpq or for other drivers, and asyncpg reads some options
differently or not at all. So the URL, and libpq's environment variables, are read here as libpq
would read them. A demand for security that asyncpg cannot meet is refused and never ignored.
"""

import os
import ssl
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, unquote_plus, urlencode

from proxy.errors import SetupError
from proxy.fields.network import split_database_url
from proxy.telemetry.logs import log

# Options of other drivers. asyncpg would pass them to the server, which refuses them.
_OF_OTHER_DRIVERS = (
    "client_encoding",
    "connection_limit",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "pool_timeout",
    "sslcompression",
    "sslsni",
    "supa",
    "target_session_attrs",
    "tcp_user_timeout",
    "uselibpqcompat",
)
# libpq reads a + as a plus, but release 1 read it as a space. In these options it is still a space,
# because they decide which tables are used.
_FORM_ENCODED = ("options", "search_path", "schema")
_MALFORMED = (
    "database.url is malformed. Write postgresql://user:password@host:5432/name, with a number "
    "for the port, and escape any / ? # or % in the password as %2F %3F %23 or %25."
)

# asyncpg supports none of these options, so only the values that need no support are allowed.
_TOLERATED = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0", "1"),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
}
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
# libpq reads each of these options from a variable too, such as require_auth from PGREQUIREAUTH.
_VARIABLES = {
    name: "PG" + name.upper().replace("_", "")
    for name in (*_TOLERATED, *_FILES, "sslmode", "ssl_min_protocol_version")
}
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first
_SSL_AS_MODE = {mode: mode for mode in _MODES} | {"false": "", "0": "", "off": "", "": ""}
_SSL_AS_MODE |= dict.fromkeys(("true", "1", "on", "no-verify"), "require")


class _Server(NamedTuple):
    """Either part is empty where the driver's default holds."""

    host: str
    port: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith("["):
            host, _, port = text[1:].partition("]")
            return cls(unquote(host), port.removeprefix(":"))
        if text.startswith("/") or text.count(":") > 1:  # a folder or a bare IPv6 address
            return cls(text, "")
        host, _, port = text.partition(":")
        return cls(unquote(host), port)

    @property
    def authority(self) -> str:
        is_ipv6 = ":" in self.host and not self.host.startswith("/")
        name = f"[{self.host}]" if is_ipv6 else quote(self.host, safe="")
        return f"{name}:{self.port}" if name and self.port else name


@dataclass(frozen=True)
class DatabaseAddress:
    _servers: list[_Server]
    _path: str
    _options: dict[str, str] = field(repr=False)  # They include the user and the password.
    arguments: dict[str, Any]  # What asyncpg cannot take from a URL.
    connect_timeout_s: float | None
    pooler: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            return cls._parse(url)
        except ValueError:  # Its text may quote the password.
            raise SetupError(_MALFORMED) from None

    @property
    def hosts(self) -> tuple[str, ...]:
        """The servers' names, for messages."""
        return tuple(unquote(each.authority) or "the local socket" for each in self._servers)

    @property
    def urls(self) -> tuple[str, ...]:
        """One for each host, so that each has its own timeout."""
        return tuple(
            # The driver reads ?port= only if there is no host. It skips an option with no value.
            f"postgresql://{each.authority}{self._path}?port={each.port}&{urlencode(self._options)}"
            for each in self._servers
        )

    def at(self, host: str, port: int) -> Self:
        """The same database, role and options on another server."""
        return replace(self, _servers=[_Server(host, str(port))])

    def is_same_but_for_password(self, other: Self) -> bool:
        options = self._options | {"password": other._options["password"]}
        return replace(self, _options=options, arguments=other.arguments) == other

    @classmethod
    def _parse(cls, url: str) -> Self:
        url.encode()  # A variable of the environment may hold bytes that are not UTF-8.
        parts = split_database_url(url)
        options = _options_in(parts.query)
        user, _, password = map(unquote, parts.login.partition(":"))
        options["user"] = user = _agreed("user", user, options)
        options["password"] = _agreed("password", password, options)
        # A path of only / names the role's own database.
        name = unquote(parts.path[1:]) or (user if parts.path else "")
        name = _agreed("database", _agreed("dbname", name, options), options)
        path = "/" + quote(name, safe="") if name else parts.path

        servers = _agreed_servers([_Server.parse(each) for each in parts.hosts], options)
        # libpq's variables do not apply to a Unix socket, such as the embedded database's.
        is_local = all(each.host.startswith("/") for each in servers)
        environment = {} if is_local else dict(os.environ)
        arguments = _apply_tls_options(options, environment)
        servers = _apply_hostaddr(servers, options, environment)

        connect_timeout_s = max(0.0, float(options.pop("connect_timeout", 0))) or None
        pooler = options.pop("pgbouncer", "") == "true"
        if (schema := options.pop("schema", "public")) != "public":
            options["search_path"] = schema
        options.setdefault("application_name", "idempotency-proxy")
        return cls(servers, path, options, arguments, connect_timeout_s, pooler)


def _options_in(query: str) -> dict[str, str]:
    options = {}
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if value and unquote(name) not in _OF_OTHER_DRIVERS:
            options[unquote(name)] = (unquote_plus if name in _FORM_ENCODED else unquote)(value)
    return options


def _agreed(name: str, part: str, options: dict[str, str]) -> str:
    value = options.pop(name, part)
    if part and value != part:
        raise _contradiction(name)
    return value


def _contradiction(name: str) -> SetupError:
    """libpq would obey the query and asyncpg the rest. A wrong guess would lose every key."""
    return SetupError(
        f"database.url: ?{name}= contradicts the part before the ?. Say it once, in that part. "
        "If this URL has been in use, the records are where that part points."
    )


def _agreed_servers(servers: list[_Server], options: dict[str, str]) -> list[_Server]:
    """?host= and ?port= may add what the part before the ? leaves out, or repeat what it says."""
    has_host = any(each.host for each in servers)
    if "host" in options:
        asked = [_Server.parse(each) for each in options.pop("host").split(",")]
        is_same = [each.host.lower() for each in asked] == [each.host.lower() for each in servers]
        if not has_host:
            servers = [_Server(host, port or servers[0].port) for host, port in asked]
        elif not is_same or any(each.port and each not in servers for each in asked):
            raise _contradiction("host")
    if "port" in options:
        ports = options.pop("port").split(",")
        if len(ports) == 1:
            ports *= len(servers)
        default = os.environ.get("PGPORT", "5432") if has_host else ""
        for index, (server, port) in enumerate(zip(servers, ports, strict=True)):
            if (server.port or default) not in ("", port):
                raise _contradiction("port")
            servers[index] = server._replace(port=port)
    if not all(0 <= int(each.port or 0) <= 65535 for each in servers):
        raise ValueError
    return servers


def _apply_hostaddr(
    servers: list[_Server], options: dict[str, str], environment: dict[str, str]
) -> list[_Server]:
    hosts = [each.host for each in servers]
    if "hostaddr" not in options:
        if environment.get("PGHOSTADDR", "") not in ("", ",".join(hosts)):
            raise SetupError("PGHOSTADDR is not supported. Unset it, or use ?hostaddr= instead.")
        return servers
    addresses = options.pop("hostaddr").split(",")
    servers = servers * len(addresses) if hosts == [""] else servers
    try:
        found = [
            _Server(str(ip_address(address)) if address else host, port)
            for address, (host, port) in zip(addresses, servers, strict=True)
        ]
    except ValueError:
        raise SetupError("database.url: hostaddr needs one IP address for each host.") from None
    if options["sslmode"] == "verify-full" and found != servers:
        raise SetupError(
            "database.url: with hostaddr, the server's name cannot be verified. "
            "Remove hostaddr, or use sslmode=verify-ca."
        )
    return found


def _apply_tls_options(options: dict[str, str], environment: dict[str, str]) -> dict[str, Any]:
    """Rewrites `options` for asyncpg, and returns what it takes only as an argument."""
    given = dict(options)
    for name, variable in _VARIABLES.items():
        if value := environment.get(variable, "").strip():
            given.setdefault(name, value)
    for name, tolerated in _TOLERATED.items():
        if name in given and given[name] not in tolerated:
            source = f"database.url: {name}" if name in options else _VARIABLES[name]
            raise SetupError(
                f"{source} asks for what the proxy's driver cannot do. Remove it, and use "
                "sslmode=verify-full for a private connection to a verified server."
            )
        options.pop(name, None)
    options["sslmode"] = mode = _ssl_mode(options, given)

    if given.get("sslrootcert") == "system" and (mode != "disable" or "sslrootcert" in options):
        # The driver does not know `system`. Given a context, it ignores the URL's TLS options.
        options["sslmode"] = "verify-full"
        options["sslrootcert"] = given.pop("sslrootcert")
        return {"ssl": _load_certificates(given)}
    if any(name in options for name in _FILES):
        _load_certificates(options)  # Later, a bad file would look like an outage.
    return {}


def _ssl_mode(options: dict[str, str], given: dict[str, str]) -> str:
    """Returns the strongest mode that any option asks for, or an empty string."""
    alias = _SSL_AS_MODE.get(options.pop("ssl", "").lower())
    if alias is None:
        raise SetupError(f"database.url: ssl must be true, false or one of {', '.join(_MODES)}.")
    mode = options.get("sslmode") or alias or given.get("sslmode", "")
    demands = {"ssl": alias} if alias.startswith(("require", "verify")) else {}
    if given.get("requiressl") == "1":
        demands["requiressl"] = "require"
    if given.get("channel_binding") == "require":
        log.warning("channel_binding is not supported; use sslmode=verify-full to trust the server")
        demands["channel_binding"] = "require"
    if demands and mode == "disable":
        raise SetupError(f"database.url: {next(iter(demands))} needs TLS, but sslmode is disable.")
    if mode and mode not in _MODES:
        return mode  # The driver refuses it by name.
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
