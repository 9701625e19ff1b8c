"""Whether the backend takes a connection. No request is sent: any might have an effect."""

from proxy.config import Settings
from proxy.doctor.findings import Finding, error, ok
from proxy.errors import NotSent, SetupError
from proxy.gateway.forwarder import client_for


async def examine(settings: Settings) -> Finding:
    url = settings.upstream.url
    try:
        (await client_for(settings.upstream).connect()).close()
    except SetupError as fault:
        return error("backend", f"The TLS files for {url} cannot be used.", str(fault))
    except NotSent as why:
        trust = " For a private authority, set upstream.ca_file." if "https:" in url else ""
        return error(
            "backend",
            f"The backend at {url} takes no connection: {why}.",
            f"Start it or correct upstream.url, and run this where the proxy runs.{trust}",
        )
    return ok("backend", f"The backend at {url} takes connections.")
