"""Turns a database URL into the arguments that asyncpg needs.

Hosting providers write their URLs for libpq or for other drivers, and asyncpg reads some options
differently or not at all. So the URL, and libpq's environment variables, are read here as libpq
would read them. A demand for security that asyncpg cannot meet is refused and never ignored.
"""

import os
import ssl
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Any, Self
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
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_WEAK = _MODES[:3]
_SSL_AS_MODE = {mode: mode for mode in _MODES} | {"false": "", "0": "", "off": "", "": ""}
_SSL_AS_MODE |= dict.fromkeys(("true", "1", "on", "no-verify"), "require")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


@dataclass(frozen=True)
class DatabaseAddress:
    hosts: tuple[str, ...]
    connect_timeout_s: float | None
    pooler: bool
    arguments: dict[str, Any] = field(compare=False)
    _authorities: tuple[str, ...]
    _user: str
    _password: str = field(repr=False)
    _path: str
    _options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            return cls._parse(url)
        except ValueError:  # its text may quote the password
            raise SetupError(_MALFORMED) from None

    @property
    def urls(self) -> tuple[str, ...]:
        """One for each host, so that each has its own timeout."""
        login = f"{quote(self._user, safe='')}:{quote(self._password, safe='')}@"
        query = urlencode(self._options)
        return tuple(
            f"postgresql://{login}{each}{self._path}?{query}" for each in self._authorities
        )

    def at(self, host: str, port: int) -> Self:
        """The same database, role and options on another server."""
        authority = _authority(host, str(port))
        options = {name: value for name, value in self._options.items() if name != "port"}
        return replace(self, hosts=(authority,), _authorities=(authority,), _options=options)

    def is_same_but_for_password(self, other: "DatabaseAddress") -> bool:
        trusts_alike = self.arguments.keys() == other.arguments.keys()
        return trusts_alike and replace(self, _password=other._password) == other

    @classmethod
    def _parse(cls, url: str) -> Self:
        url.encode()  # a variable of the environment may hold bytes that are not UTF-8
        parts = split_database_url(url)
        user, _, password = map(unquote, parts.login.partition(":"))
        options = _options_in(parts.query)
        user = _agreed("user", user, options)
        password = _agreed("password", password, options)
        # A path of only / names the role's own database.
        name = unquote(parts.path[1:]) or (user if parts.path else "")
        name = _agreed("database", _agreed("dbname", name, options), options)
        path = "/" + quote(name, safe="") if name else parts.path
        servers = _servers(parts.hosts, options)
        is_local = all(host.startswith("/") for host, _ in servers)
        arguments = _apply_tls_options(options, is_local=is_local)
        servers = _at_hostaddr(servers, options, is_local, verifies_name="ssl" in arguments)
        authorities = tuple(_authority(host, port) for host, port in servers)

        connect_timeout_s = max(0.0, float(options.pop("connect_timeout", 0))) or None
        pooler = options.pop("pgbouncer", "") == "true"
        for option in _OF_OTHER_DRIVERS:
            options.pop(option, None)
        options.setdefault("application_name", "idempotency-proxy")
        if (schema := options.pop("schema", "public")) != "public":
            options["search_path"] = schema
        if not authorities[0] and servers[0][1]:
            options["port"] = servers[0][1]
        hosts = tuple(unquote(each) or "the local socket" for each in authorities)
        return cls(
            hosts, connect_timeout_s, pooler, arguments, authorities, user, password, path, options
        )


def _options_in(query: str) -> dict[str, str]:
    options = {}
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if value:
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


def _servers(host_list: list[str], options: dict[str, str]) -> list[tuple[str, str]]:
    """Each host and port. Either is empty where the driver's default holds."""
    own = [_host_and_port(each) for each in host_list]
    hosts, ports = [host for host, _ in own], [port for _, port in own]
    has_host = any(hosts)
    if "host" in options:
        asked = [_host_and_port(each) for each in options.pop("host").split(",")]
        if has_host and any(port and (host, port) not in own for host, port in asked):
            raise _contradiction("host")
        if has_host and [host.lower() for host, _ in asked] != [host.lower() for host in hosts]:
            raise _contradiction("host")
        if not has_host:
            hosts, ports = [host for host, _ in asked], [port or ports[0] for _, port in asked]
    if "port" in options:
        given = options.pop("port").split(",")
        given *= len(hosts) if len(given) == 1 else 1
        default = os.environ.get("PGPORT", "5432") if has_host else ""
        if any((old or default) not in ("", new) for old, new in zip(ports, given, strict=True)):
            raise _contradiction("port")
        ports = given
    if not all(0 <= int(port or 0) <= 65535 for port in ports):
        raise ValueError
    return list(zip(hosts, ports, strict=True))


def _host_and_port(text: str) -> tuple[str, str]:
    if text.startswith("["):
        host, _, port = text[1:].partition("]")
        return unquote(host), port.removeprefix(":")
    if text.startswith("/") or text.count(":") > 1:  # a folder or a bare IPv6 address
        return text, ""
    host, _, port = text.partition(":")
    return unquote(host), port


def _at_hostaddr(
    servers: list[tuple[str, str]], options: dict[str, str], is_local: bool, *, verifies_name: bool
) -> list[tuple[str, str]]:
    hosts = [host for host, _ in servers]
    if "hostaddr" not in options:
        if not is_local and os.environ.get("PGHOSTADDR", "") not in ("", ",".join(hosts)):
            raise SetupError("PGHOSTADDR is not supported. Unset it, or use ?hostaddr= instead.")
        return servers
    addresses = options.pop("hostaddr").split(",")
    servers = servers * len(addresses) if hosts == [""] else servers
    try:
        found = [
            (str(ip_address(address)) if address else host, port)
            for address, (host, port) in zip(addresses, servers, strict=True)
        ]
    except ValueError:
        raise SetupError("database.url: hostaddr needs one IP address for each host.") from None
    if (verifies_name or options.get("sslmode") == "verify-full") and found != servers:
        raise SetupError(
            "database.url: with hostaddr, the server's name cannot be verified. "
            "Remove hostaddr, or use sslmode=verify-ca."
        )
    return found


def _authority(host: str, port: str) -> str:
    name = f"[{host}]" if ":" in host and not host.startswith("/") else quote(host, safe="")
    return f"{name}:{port}" if name and port else name


def _apply_tls_options(options: dict[str, str], *, is_local: bool) -> dict[str, Any]:
    """Rewrites `options` for asyncpg, and returns what it takes only as an argument.

    libpq's variables do not apply to a Unix socket, such as the embedded database's.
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
    if mode := _ssl_mode(options, given):
        options["sslmode"] = mode

    if given.get("sslrootcert") == "system" and (mode != "disable" or "sslrootcert" in options):
        options.pop("sslrootcert", None)
        del given["sslrootcert"]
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
