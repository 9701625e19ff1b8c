"""Opening the two listeners' sockets, with errors that name the field to correct."""

import os
import socket
import ssl

from proxy.config import Address
from proxy.errors import SetupError
from proxy.fields.network import Tls
from proxy.http.server import BACKLOG


def bind(address: Address, field: str, flag: str) -> socket.socket:
    if address.host == "::" and not socket.has_dualstack_ipv6():  # so one manifest fits any node
        address = Address("0.0.0.0", address.port)
    is_ipv6 = ":" in address.host
    try:
        return socket.create_server(
            address,
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=address.host == "::",
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address on this machine"
        raise SetupError(
            f"Cannot listen on {address}: {cause}. If another program has that port, stop it; "
            f"otherwise choose another address with {field} or {flag}."
        ) from None


def url_of(listening: socket.socket, tls: Tls | None) -> str:
    return f"{'https' if tls else 'http'}://{Address(*listening.getsockname()[:2])}"


def tls_context(tls: Tls | None, field: str) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise SetupError(
            f"Cannot load {field}.cert_file and key_file. Each must be a PEM file, and the key "
            "must match the certificate and have no password."
        ) from None
    return context
