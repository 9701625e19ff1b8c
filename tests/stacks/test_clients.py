"""The Python and curl examples of docs/clients.md. test_fastify.py runs those for Node."""

import asyncio
import json

import pytest

from tests import rig
from tests.stacks import recipes
from tests.stacks.clients import new_key, new_order


async def with_urllib3(url, order, _folder):
    example = {}
    exec(recipes.block("urllib3 and requests", "python"), example)
    example["api"].trust_env = False
    return (await asyncio.to_thread(example["pay"], url, new_key(), {"order": order})).json()


async def with_curl(url, order, folder):
    env = {"URL": url, "KEY": new_key(), "PAYMENT": json.dumps({"order": order}), "no_proxy": "*"}
    await rig.run("-c", recipes.block("curl", "sh"), command="sh", env=env, cwd=folder, check=True)
    return json.loads((folder / "response.json").read_text())


@pytest.mark.parametrize("pay", [with_urllib3, with_curl])
async def test_a_lost_response_is_retried(api, untuned, ledger, relay, tmp_path, pay):
    for server, expected in ((api, 2), (untuned, 1)):
        order, link = new_order(), await relay(server, lossy=True)
        response = await pay(f"{link.url}/transfers", order, tmp_path)
        assert response["id"] == ledger.charges(order)[-1]["id"]
        assert len(ledger.charges(order)) == expected
