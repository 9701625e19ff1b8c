"""Selectors name a value in a request: `header:Idempotency-Key`, `body:order.id`."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Self
from urllib.parse import urlencode

from msgspec import Struct
from multidict import MultiMapping

from proxy.bodies.forms import parse_form
from proxy.messages import HEADER_NAME

VOUCHED = ("auth", "auth_body", "jwt")  # what `authorize` or a token's issuer says of the caller
SOURCES = ("header", "query", "cookie", "path", "body", "host", *VOUCHED)


@dataclass(frozen=True, slots=True, order=True)
class Selector:
    source: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, saying what was expected."""
        source, colon, name = text.partition(":")
        source, name = source.strip().lower(), name.strip()
        if not colon or source not in SOURCES or not name:
            example = f"header:{text}" if HEADER_NAME.fullmatch(text) else "header:Idempotency-Key"
            starts = ", ".join(f"{each}:" for each in SOURCES)
            raise ValueError(f"expected a selector such as {example} (one of {starts})")
        if source in ("header", "auth"):
            if not HEADER_NAME.fullmatch(name):
                raise ValueError(f"expected a header name after {source}:")
            name = name.lower()
        if source in ("body", "auth_body", "jwt") and "" in name.split("."):
            raise ValueError(f"expected member names between the dots, as in {source}:order.id")
        if source == "host" and name != "name":
            raise ValueError("expected host:name")
        return cls(source, name)

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


WHOLE_PATH = Selector("path", "**")  # any route has it, spelled as it is matched
WHOLE_QUERY = Selector("query", "**")
# As a key, this is any header whose name ends so. It is read only if the request has no other key.
ANY_KEY_HEADER = Selector("header", "*idempotency-key")
# For each source that is vouched for, the value that says by whom: the token's issuer, or the path
# of `authorize`. No file can name the second.
ISSUER, AUTHORIZE_PATH = Selector("jwt", "iss"), Selector("auth", "")
VOUCHER = {"jwt": ISSUER, "auth": AUTHORIZE_PATH, "auth_body": AUTHORIZE_PATH}

Vouched = Mapping[Selector, Sequence[str]]

_NONE: Mapping[Any, Sequence[str]] = MappingProxyType({})


class Sources(Struct, frozen=True):
    """What selectors read. Bytes that are not UTF-8 stand in the text as lone surrogates."""

    headers: MultiMapping[str]
    query: str
    path: Mapping[str, str]
    body: Mapping[str, Sequence[str]] = _NONE
    vouched: Vouched = _NONE

    def values(self, selector: Selector) -> Sequence[str]:
        """Every value that is not empty, in the order sent."""
        found: Sequence[str]
        if selector.source == "header":
            found = self.headers.getall(selector.name, ())  # the parser has trimmed them
        else:
            found = self._beyond_headers(selector)
        return [value for value in found if value] if "" in found else found

    def _beyond_headers(self, selector: Selector) -> Sequence[str]:
        source, name = selector.source, selector.name
        if source in VOUCHED:
            return self.vouched.get(selector, ())
        if source == "body":
            return self.body.get(name, ())
        if source == "path":
            return (self.path.get(name, ""),)
        if source == "host":
            return (host_name(self.headers.get("Host", "")),)
        if selector == WHOLE_QUERY:  # The order of names, and how they are escaped, do not count.
            pairs = [(each, value or "") for each, value in parse_form(self.query) if each or value]
            return (urlencode(sorted(pairs, key=lambda pair: pair[0]), errors="surrogateescape"),)
        if source == "query":
            return [value or "" for each, value in parse_form(self.query) if each == name]
        assert source == "cookie", source
        return [value for each, value in cookies_in(self.headers) if each == name]


@lru_cache(maxsize=256)
def host_name(host: str) -> str:
    """Empty for an IP address or localhost. They and the port name a replica, and not a site."""
    name = re.sub(r":\d*$", "", host).lower().removesuffix(".")
    with suppress(ValueError):
        ipaddress.ip_address(name.strip("[]"))
        return ""
    return "" if name == "localhost" else name


def cookies_in(headers: MultiMapping[str]) -> list[tuple[str, str]]:
    """Not http.cookies, which drops every cookie after one that it finds malformed."""
    pairs = (each.partition("=") for each in ";".join(headers.getall("cookie", ())).split(";"))
    return [(name.strip(" \t"), value.strip(" \t")) for name, _, value in pairs]
