"""Real clients, with their own retries turned on. They run beside the loop, which relays."""

import asyncio
import json
import uuid

import requests
import stripe
from urllib3 import Retry

from tests import rig
from tests.stacks import recipes
from tests.stacks.stage import NODE

# It follows an example of docs/clients.md, which defines `pay`. got and axios name things apart.
_NODE_MAIN = """
const [url, key, order] = process.argv.slice(1);
const last = await pay(url, key, { order }).catch((e) => e.response ?? Promise.reject(e));
console.log(JSON.stringify([last.statusCode ?? last.status, last.data ?? JSON.parse(last.body)]));
"""


def new_key():
    return str(uuid.uuid4())


def new_order(mishap="plain"):
    """See apps/ledger.py for the mishaps."""
    return f"{mishap}-{uuid.uuid4().hex}"


class Client:
    """requests, with urllib3's Retry and a jar of cookies."""

    def __init__(self, retries=2):
        retry = Retry(
            retries, allowed_methods=None, status_forcelist=[500, 502, 503], raise_on_status=False
        )
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))

    async def get(self, server, path, **options):
        return await self._send("GET", server.url + path, **options)

    async def post(self, server, path, key=None, *, headers=None, **options):
        headers = {"Idempotency-Key": key, **(headers or {})}
        return await self._send("POST", server.url + path, headers=headers, **options)

    async def _send(self, *target, **options):
        options |= {"allow_redirects": False, "timeout": rig.PATIENCE}
        return await asyncio.to_thread(self.session.request, *target, **options)


class Shopper(Client):
    """Has a session with the Django shop."""

    async def sign_in(self, shop, name):
        await self.get(shop, "/login", params={"as": name})
        self.session.headers["X-CSRFToken"] = self.session.cookies["csrftoken"]
        return self

    async def pay(self, server, key, order):
        return await self.post(server, "/pay", key, data={"order": order})

    @property
    def cookies(self):
        return "; ".join(f"{name}={value}" for name, value in self.session.cookies.items())


class Bearer(Client):
    """Has a token from the FastAPI service. Each one that it gets is different."""

    async def sign_in(self, api, name, lasts_s=3600):
        self.token = (await self.get(api, f"/token?sub={name}&lasts_s={lasts_s}")).json()
        self.session.headers["Authorization"] = f"Bearer {self.token}"
        return self

    async def pay(self, server, key, order, **options):
        return await self.post(server, "/payments", key, json={"order": order}, **options)


async def curl(url, *options):
    """The last try's status and Location."""
    retries = ["--retry", "2", "--retry-delay", "1", "--retry-all-errors"]
    report = ["--silent", "--write-out", "\n%{http_code} %{redirect_url}"]
    done = await rig.run("-q", "--noproxy", "*", *retries, *report, *options, url, command="curl")
    status, _, location = done.stdout.splitlines()[-1].partition(" ")
    return int(status), location


async def node_pay(library, url, key, order, *, swap=None):
    """The last status and body, from got or axios-retry with the settings in docs/clients.md."""
    script = recipes.block(library, "js", swap=swap) + _NODE_MAIN
    arguments = ("--input-type=module", "--eval", script, url, key, order)
    done = await rig.run(*arguments, command="node", cwd=NODE, env={"no_proxy": "*"})
    assert done.returncode == 0, done.stderr
    return tuple(json.loads(done.stdout))


async def stripe_charge(server, order):
    """The SDK makes its own key."""
    client = stripe.StripeClient(
        "sk_test_1", base_addresses={"api": server.url}, max_network_retries=2
    )
    charge = {"amount": 1999, "currency": "eur", "description": order}
    return await asyncio.to_thread(client.v1.charges.create, charge)


def refusal(answer):
    return answer.status_code, answer.json()["code"]


def is_replay(answer):
    return answer.headers.get("Idempotent-Replayed") == "true"
