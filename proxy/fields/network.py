"""Field types for addresses, URLs and headers. These values are sent just as they are written."""

import re
from ipaddress import ip_address
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from proxy.fields.scalars import Map, ReadableFile, Section, parsed, setting
from proxy.messages import FRAMING, HEADER_NAME

_HOST = r"(?P<host>[A-Za-z0-9_.-]+|\[[0-9A-Za-z:.%]+\])"
_DATABASE_HOST = re.compile(r"(?:\[[^\]]+\]|[^:@\[\]\s]*)(?::(?P<port>[0-9]{0,5}))?")
_BAD_DATABASE_HOST = (
    "expected host or host:port after the credentials; "
    "in a password, write @ / ? # as %40 %2F %3F %23"
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_host(host: str) -> bool:
    if host.startswith("[") or re.fullmatch(r"[0-9.]+", host):
        try:
            return (ip_address(host.strip("[]")).version == 6) == host.startswith("[")
        except ValueError:
            return False
    return all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))


def _address(text: str) -> Address:
    found = re.fullmatch(rf"{_HOST}:(?P<port>[0-9]{{1,5}})", text.strip())
    if not found or not _is_host(found["host"]) or int(found["port"]) > 65535:
        raise ValueError(
            'expected host:port, such as 127.0.0.1:8080, "[::1]:8080", '
            "or 0.0.0.0:8080 for every interface"
        )
    return Address(found["host"].strip("[]"), int(found["port"]))


def _web_url(text: str) -> str:
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() not in ("http", "https"):
        raise ValueError("expected a URL that starts with http:// or https://")
    authority = re.split(r"[/?#]", rest)[0]
    if "@" in authority:
        raise ValueError("expected no credentials in the URL; they would not be sent")
    found = re.fullmatch(rf"{_HOST}(?::(?P<port>[0-9]{{1,5}}))?", authority)
    if not found or not _is_host(found["host"]) or not 0 < int(found["port"] or 80) <= 65535:
        raise ValueError("expected a host, and perhaps a port from 1 to 65535, after ://")
    if not re.fullmatch(r"[!-~]+", rest) or re.search(r"[#{}\\]", rest):
        raise ValueError("expected printable ASCII with no space, #, \\ or {name} in the URL")
    return f"{scheme.lower()}://{rest}"


def _base_url(text: str) -> str:
    """A URL to which each request's path and query are appended."""
    url = _web_url(text)
    if "?" in url:
        raise ValueError("expected no query in the URL; each request has its own")
    return url.rstrip("/")


def _upstream_url(text: str) -> str:
    if socket := re.fullmatch(r"unix:/+([^/].*)", text.strip()):
        return f"unix:/{socket[1]}"
    if not text.strip().lower().startswith(("http://", "https://")):
        raise ValueError("expected http://host:port, https://host:port or unix:/path/to/socket")
    return _base_url(text)


class DatabaseUrlParts(NamedTuple):
    """The parts of a postgresql:// URL, still percent-encoded."""

    login: str
    hosts: list[str]  # Each may have a port.
    path: str
    query: str


def split_database_url(url: str) -> DatabaseUrlParts:
    """Checks only the URL's syntax. store/address.py gives the parts their meaning.

    `urlsplit` cannot read a list of hosts, and its errors may quote the password.
    """
    rest, _, fragment = url.partition("://")[2].partition("#")
    rest, _, query = rest.partition("?")
    authority, slash, name = rest.partition("/")
    login, _, host_list = authority.rpartition("@")
    hosts = host_list.split(",")
    # A / ? or # in a password ends the authority early. The driver would then take part of the
    # password for a host or a port, and quote it in its error.
    is_cut_short = "@" in name + fragment + query.partition("=")[0]
    matches = map(_DATABASE_HOST.fullmatch, hosts)
    if is_cut_short or not all(each and int(each["port"] or 0) <= 65535 for each in matches):
        raise ValueError(_BAD_DATABASE_HOST)
    return DatabaseUrlParts(login, hosts, slash + name, query)


def _database_url(text: str) -> str:
    url = text.strip()
    if not url:
        raise ValueError(
            "expected a postgresql:// URL, but it is empty; "
            "leave it out altogether for the embedded database"
        )
    if not url.startswith(("postgres://", "postgresql://")) or not url.isprintable():
        raise ValueError("expected a URL such as postgresql://user:password@host:5432/name")
    parts = split_database_url(url)
    if "#" in url or "@" in parts.login:
        raise ValueError(_BAD_DATABASE_HOST)
    return url


def _target(text: str) -> str:
    if not text.startswith("/") or text.startswith(("//", "/\\")):
        raise ValueError("expected a path on the backend that starts with a single /")
    if not re.fullmatch(r"[!-~]+", text) or "#" in text:
        raise ValueError("expected printable ASCII with no space or #; percent-encode the rest")
    return str(text)


def _header_name(text: str) -> str:
    if not HEADER_NAME.fullmatch(text):
        raise ValueError("expected a header's name, then a colon and a space, then its value")
    return str(text)


def _sent_header_name(text: str) -> str:
    if _header_name(text).lower() in FRAMING:
        raise ValueError("expected an end-to-end header; the proxy manages this one itself")
    return str(text)


def _header_value(text: str) -> str:
    if not text.replace("\t", " ").isprintable():
        raise ValueError("expected text with no line break or other control character")
    return text.strip()


def each_name_once(headers: dict[str, Any]) -> dict[str, Any]:
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError("expected each header once, whatever its letter case")
    return headers


Listen = Annotated[Address, parsed(_address, "host:port")]
UpstreamUrl = Annotated[str, parsed(_upstream_url, "URL")]
WebUrl = Annotated[str, parsed(_web_url, "URL")]
BaseUrl = Annotated[str, parsed(_base_url, "URL")]
DatabaseUrl = Annotated[str | None, parsed(_database_url, "URL")]
Target = Annotated[str, parsed(_target, "path and query")]
HeaderName = Annotated[str, parsed(_header_name, "header")]
SentHeaderName = Annotated[str, parsed(_sent_header_name, "header")]
_HeaderValue = Annotated[str, parsed(_header_value, "text", type=["string", "number", "boolean"])]
HeaderFields = Annotated[Map[SentHeaderName, _HeaderValue], AfterValidator(each_name_once)]


class Tls(Section):
    cert_file: ReadableFile = setting(..., "The certificate chain, as PEM.")
    key_file: ReadableFile = setting(..., "Its private key, as PEM with no passphrase.")
