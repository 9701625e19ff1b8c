"""A database URL as providers hand it out, read as libpq reads it, in the form asyncpg takes."""

import os
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import quote, unquote, unquote_plus, urlencode, urlsplit

from proxy.errors import SetupError
from proxy.store.transport_security import secure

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
# To libpq a + is a plus. These say where the tables are, so here it stays the space that it was.
_FORM_ENCODED = ("options", "search_path", "schema")
_MALFORMED = (
    "database.url is malformed. Write postgresql://user:password@host:5432/name, with a number "
    "for the port, and escape any / ? # or % in the password as %2F %3F %23 or %25."
)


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
        rest = url.partition("://")[2]
        end = min((at for mark in "/?#" if (at := rest.find(mark)) >= 0), default=len(rest))
        login, _, host_list = rest[:end].rpartition("@")
        user, _, password = map(unquote, login.partition(":"))
        tail = urlsplit("//host" + rest[end:])
        if "@" in tail.path + tail.fragment + tail.query.partition("=")[0]:
            raise ValueError
        options = _options_in(tail.query)
        user = _agreed("user", user, options)
        password = _agreed("password", password, options)
        # A path of only / names the role's own database.
        name = unquote(tail.path[1:]) or (user if tail.path else "")
        name = _agreed("database", _agreed("dbname", name, options), options)
        path = "/" + quote(name, safe="") if name else tail.path
        servers = _servers(host_list, options)
        is_local = all(host.startswith("/") for host, _ in servers)
        arguments = secure(options, is_local=is_local)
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
    """libpq obeys the query, but the records are where the rest of the URL says."""
    return SetupError(
        f"database.url: ?{name}= contradicts the part before the ?. Say it once, in that part. "
        "If this URL has been in use, the records are where that part points."
    )


def _servers(host_list: str, options: dict[str, str]) -> list[tuple[str, str]]:
    """Each host and port. Either is empty where the driver's default holds."""
    own = [_host_and_port(each) for each in host_list.split(",")]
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
