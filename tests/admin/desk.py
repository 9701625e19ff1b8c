"""The admin listener in the test's own process, on a real database, with records put in by hand.

Every answer of the API is checked against the OpenAPI document.
"""

import json
import re
from urllib.parse import urlencode

from aiohttp import web
from jsonschema import Draft202012Validator

from proxy.admin import api
from proxy.admin.application import application
from proxy.admin.context import Context
from proxy.admin.views import public_id
from proxy.config import load
from proxy.core.digests import record_id, scope_digest
from proxy.core.records import RecordPolicy, new_attempt
from proxy.messages import Response
from proxy.store import Store
from proxy.store.vault import Vault
from tests import rig

WHY = {"reason": "checked with the acquirer"}
STORED_BODY = b'{"card": "4242-stored-secret"}'

_INSERT = """
INSERT INTO idempotency_records (
    id, attempt, state, key, route, method, path, terms, fingerprint, remembered, status, answer,
    doubt_reason, claimed_at, deadline_at, lease_until, completed_at, expires_at, search_tokens
)
SELECT $1, $2, $3, $4, $5, 'POST', $6, $7, sha256(''), $8, $9, $10, $11,
    claimed, claimed + interval '5 min', coalesce(now() + make_interval(secs => $13), claimed),
    CASE WHEN done THEN claimed END, CASE WHEN done THEN claimed + make_interval(secs => $14) END,
    $15
FROM (SELECT now() - make_interval(secs => $12), $3 = 'completed') AS given (claimed, done)
"""


class Desk:
    def __init__(self, database_url, folder):
        self.database_url, self.port = database_url, rig.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_path = folder / "proxy.yaml"
        self.context = None

    async def __aenter__(self):
        settings = self._load()
        self.context = Context(settings, Store.connect(self.database_url, settings), is_open=True)
        await self.context.store.schema.migrate()
        self._runner = web.AppRunner(application(self.context), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        self.context.store.close()

    def reload(self, **fields):
        self.context.apply(self._load(**fields))

    def _load(self, **fields):
        base = {
            "database": {"url": self.database_url},
            "admin": {"tokens": {"alice": rig.TOKEN}},
            "routes": [{"name": "payments", "path": "/payments"}],
        }
        self.config_path.write_text(json.dumps(base | fields))
        return load(self.config_path, {}, needs_upstream=False)

    async def sql(self, statement, *arguments):
        return await self.context.store._database.fetch(statement, *arguments)

    async def put(
        self,
        key,
        state="in_doubt",
        *,
        caller="shop",
        route="payments",
        path="/payments",
        age_s=600,
        ttl_s=86400,
        remembered=None,
        why="the connection was lost",
        is_of_earlier_release=False,
    ):
        """Returns the record's public id. Its deadline is five minutes after its claim."""
        vault = Vault(self.context.settings.encryption.keys)
        row_id = record_id(scope_digest([("caller", caller)]), key)
        attempt = new_attempt(b"" if is_of_earlier_release else row_id)
        answer = Response(201, [], STORED_BODY) if state == "completed" else None
        await self.sql(
            _INSERT,
            *(row_id, attempt, "in_flight" if state == "lapsed" else state, key, route, path),
            RecordPolicy("canonical", (), ttl_s, 300, "hold").stored,
            vault.seal_remembered(row_id, remembered),
            answer and answer.status,
            answer and vault.seal_response(row_id, attempt, answer),
            why if state == "in_doubt" else None,
            *(age_s, 3600 if state == "in_flight" else None, ttl_s),
            vault.search_tokens(remembered) if remembered and not is_of_earlier_release else None,
        )
        return public_id(row_id, attempt)

    async def snapshot(self):
        """All that the database holds."""
        tables = ("idempotency_records", "idempotency_audit")
        return [await self.sql(f"SELECT t::text FROM {name} t ORDER BY 1") for name in tables]

    async def call(self, method, target, body=None, *, token=rig.TOKEN, headers=()):
        headers = [("Authorization", token and f"Bearer {token}"), *headers]
        return await rig.request(self.port, method, target, headers, body)

    async def api(self, method, target, body=None, **options):
        reply = await self.call(method, target, body, **options)
        check_against_document(method, target, body, reply)
        return reply

    async def get(self, target, **query):
        reply = await self.api("GET", f"/api/{target}?{urlencode(query)}")
        assert reply.status == 200, reply.body
        return reply.json

    async def keys(self, **query):
        return [record["key"] for record in (await self.get("records", **query))["records"]]

    async def decide(self, action, record, **fields):
        return await self.api("POST", f"/api/records/{record}/{action}", WHY | fields)

    async def cli(self, *arguments, **options):
        return await rig.run("records", *arguments, "--config", self.config_path, **options)


def check_against_document(method, target, body, reply):
    document = api.document()
    template = re.sub(r"^/api/records/[^/]+", "/api/records/{id}", target.partition("?")[0])
    operation = document["paths"][template][method.lower()]

    def validate(instance, content, media_type):
        schema = content["content"][media_type]["schema"]
        Draft202012Validator(schema | {"components": document["components"]}).validate(instance)

    response = operation["responses"][str(reply.status)]
    validate(reply.json, response, reply.header("Content-Type").partition(";")[0])
    if reply.status != 200:
        assert f"`{reply.code}`" in response["description"]
    elif body is not None:
        validate(body, operation["requestBody"], "application/json")
