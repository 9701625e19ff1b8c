"""Checks that the backend, the token issuers' key sets and the probes' databases are reachable."""

import asyncio
from collections import defaultdict
from contextlib import closing

from proxy.config import Settings
from proxy.doctor.findings import Finding, counted, error, listed, ok
from proxy.errors import NoResponse, NotSent, SetupError
from proxy.gateway.forwarder import client_for
from proxy.http.client import OutboundClient
from proxy.rules.sections import Jwt
from proxy.rules.tokens import fetch_keys, usable_keys
from proxy.store.ledger import Ledger

_TIMEOUT_S = 5  # The same time that a real probe has.


async def examine(settings: Settings) -> list[Finding]:
    """Findings about key sets and databases name routes, because a URL may hold a secret."""
    key_sets: dict[Jwt, list[str]] = defaultdict(list)
    databases: dict[str, list[str]] = defaultdict(list)
    for rule in (rule for rule in settings.rules if rule.mode != "off"):
        if rule.jwt and rule.jwt.secret is None:
            key_sets[rule.jwt].append(rule.name)
        if rule.probe and rule.probe.database_url:
            databases[rule.probe.database_url].append(rule.name)
    if settings.admin.jwt and settings.admin.jwt.secret is None:
        key_sets[settings.admin.jwt].append("admin.jwt")
    return await asyncio.gather(
        _backend(settings),
        *(_key_set(check, listed(names)) for check, names in key_sets.items()),
        *(_database(url, listed(names)) for url, names in databases.items()),
    )


async def _backend(settings: Settings) -> Finding:
    """Connect, but send no request, since any request might have an effect."""
    url = settings.upstream.url
    try:
        (await client_for(settings.upstream).connect()).close()
    except SetupError as failure:
        return error("backend", f"The TLS files for {url} cannot be used.", str(failure))
    except NotSent as why:
        trust = " For a private authority, set upstream.ca_file." if "https:" in url else ""
        return error(
            "backend",
            f"The backend at {url} takes no connection: {why}.",
            f"Start it or correct upstream.url, and run this where the proxy runs.{trust}",
        )
    return ok("backend", f"The backend at {url} takes connections.")


async def _key_set(check: Jwt, routes: str) -> Finding:
    try:
        with closing(OutboundClient()) as client:
            keys = usable_keys(await fetch_keys(check, client.fetch), check)
        if keys:
            return ok("jwks", f"On {routes}: the JWKS has {counted(len(keys), 'signing key')}.")
        cause = "it has no key that can verify a signature"
    except NoResponse as why:
        cause = str(why)
    return error(
        "jwks",
        f"On {routes}: the JWKS cannot be used: {cause}. Callers would get authorizer_unavailable.",
        "Correct jwks_url or jwks_file, and run this where the proxy runs. The URL is the "
        "`jwks_uri` in the issuer's /.well-known/openid-configuration; no redirect is followed.",
    )


async def _database(url: str, routes: str) -> Finding:
    try:
        with closing(Ledger(url)) as ledger:
            await ledger.rows("SELECT 1", (), _TIMEOUT_S)
    except NoResponse as failure:
        return error(
            "probe-database",
            f"On {routes}: the probe cannot ask, so doubts would stay: {str(failure).rstrip('.')}.",
            "Correct probe.database_url, and run this where the proxy runs.",
        )
    return ok("probe-database", f"On {routes}: the probe's database answers.")
