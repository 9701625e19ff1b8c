"""Whether the issuers' keys can be read, and the probes' databases reached."""

import asyncio
from collections import defaultdict
from contextlib import closing

from proxy.config import Settings
from proxy.doctor.findings import Finding, counted, error, listed, ok
from proxy.errors import NoResponse
from proxy.http.outbound import OutboundClient
from proxy.rules.sections import Jwt
from proxy.rules.tokens import read_listed, usable_keys
from proxy.store.ledger import Ledger

_TIMEOUT_S = 5


async def examine(settings: Settings) -> list[Finding]:
    """A finding names routes, since a URL may hold a secret."""
    checks: dict[Jwt, list[str]] = defaultdict(list)
    databases: dict[str, list[str]] = defaultdict(list)
    for rule in (rule for rule in settings.rules if rule.mode != "off"):
        if rule.jwt and rule.jwt.secret is None:
            checks[rule.jwt].append(rule.name)
        if rule.probe and rule.probe.database_url:
            databases[rule.probe.database_url].append(rule.name)
    if settings.admin.jwt and (check := settings.admin.jwt).secret is None:
        checks[check].append("admin.jwt")
    return await asyncio.gather(
        *(_key_set(check, listed(names)) for check, names in checks.items()),
        *(_database(url, listed(names)) for url, names in databases.items()),
    )


async def _key_set(check: Jwt, routes: str) -> Finding:
    try:
        with closing(OutboundClient()) as questions:
            keys = usable_keys(await read_listed(check, questions.fetch), check)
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
    except NoResponse as fault:
        return error(
            "probe-database",
            f"On {routes}: the probe cannot ask, so doubts would stay: {str(fault).rstrip('.')}.",
            "Correct probe.database_url, and run this where the proxy runs.",
        )
    return ok("probe-database", f"On {routes}: the probe's database answers.")
