"""A payments backend that ignores idempotency keys: every request is a new charge.

    POST /payments              {"amount": 1999, "currency": "EUR", "reference": "order-1"}
    GET  /payments?reference=R  {"data": [the charges with that reference]}
    GET  /ledger                {"data": [every charge]}

Two request headers make a payment go wrong:

    X-Demo-Delay: SECONDS       charges at once, and responds that much later
    X-Demo-Drop: before|after   closes the connection unanswered, before or after charging
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError


class Order(BaseModel):
    model_config = ConfigDict(strict=True)

    amount: int = Field(gt=0, lt=10**12)  # in cents
    currency: str = Field(pattern=r"^[A-Za-z]{3}$")
    reference: str = Field(min_length=1, max_length=255)


class Charge(Order):
    id: str
    status: str = "succeeded"

    def __str__(self) -> str:
        # A caller chose the reference, so escape it before it is printed on a terminal.
        reference = self.reference.encode("unicode_escape").decode()
        return f"{self.id}  {self.amount / 100:>8.2f} {self.currency}  {reference}"


class InjectedFailures(BaseModel):
    delay_seconds: float = Field(0, alias="X-Demo-Delay", ge=0, le=600)
    drop: Literal["before", "after"] | None = Field(None, alias="X-Demo-Drop")


class Payments:
    def __init__(self, on_charge: Callable[[Charge], None] = lambda _: None) -> None:
        self.on_charge = on_charge
        self._ledger: list[Charge] = []

    def charges_for(self, reference: str) -> list[Charge]:
        return [charge for charge in self._ledger if charge.reference == reference]

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_post("/payments", self._pay)
        application.router.add_get("/payments", self._look_up)
        application.router.add_get("/ledger", self._list)
        return application

    async def _pay(self, request: web.Request) -> web.Response:
        try:
            order = Order.model_validate_json(await request.read())
            failures = InjectedFailures.model_validate(request.headers)
        except ValidationError as error:
            first = error.errors()[0]
            return _bad_request(f"{next(iter(first['loc']), 'body')}: {first['msg']}")
        charge = Charge(id=f"pay_{secrets.token_hex(6)}", **order.model_dump())
        if failures.drop != "before":
            self._ledger.append(charge)
            self.on_charge(charge)
        await asyncio.sleep(failures.delay_seconds)
        if failures.drop and request.transport:
            request.transport.abort()
        return web.json_response(charge.model_dump(), status=201)

    async def _look_up(self, request: web.Request) -> web.Response:
        if "reference" not in request.query:
            return _bad_request("reference: add ?reference=... to the URL, or see /ledger")
        return _listing(self.charges_for(request.query["reference"]))

    async def _list(self, _: web.Request) -> web.Response:
        return _listing(self._ledger)


def _listing(charges: list[Charge]) -> web.Response:
    return web.json_response({"data": [charge.model_dump() for charge in charges]})


def _bad_request(message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=400)
