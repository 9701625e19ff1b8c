"""The demo's tour: six ways in which a payment is repeated or lost, each sent for real.

A step prints its conclusion only if the backend's ledger bears it out.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from rich.console import Console
from rich.text import Text

from proxy.demo.backend import Charge

CALLER = "Bearer demo-shop"
# Both times are arbitrary. The limit for a step only keeps a broken demo from hanging.
_POLL_SECONDS = 0.05
_STEP_SECONDS = 30


class TourFailed(Exception):
    """A step did not end as the tour says it does."""


class Received(NamedTuple):
    status: int
    body: dict[str, Any]
    replayed: bool

    @property
    def code(self) -> str | None:
        return self.body.get("code")

    def __str__(self) -> str:
        about = self.code or self.body.get("id")
        return f"{self.status} {about}{', replayed' if self.replayed else ''}"


@dataclass
class Tour:
    http: aiohttp.ClientSession
    console: Console
    proxy_url: str
    backend_url: str

    async def run(self) -> None:
        steps = {
            "Without the proxy, a retry charges twice": self._without_the_proxy,
            "With it, the retry gets the answer that was lost": self._lost_response,
            "Eight copies at once": self._eight_at_once,
            "A key reused for another amount": self._reused_key,
            "A doubt settles itself": self._doubt_settles,
            "A doubt that needs a person": self._doubt_stays,
        }
        for number, (title, step) in enumerate(steps.items(), 1):
            self.console.print(f"\n{number}. {title}", style="bold")
            try:
                async with asyncio.timeout(_STEP_SECONDS):
                    await step(f"order-{number}")
            except (TimeoutError, aiohttp.ClientError) as error:
                raise TourFailed(f"step {number} got no answer: {error!r}") from None

    async def _without_the_proxy(self, order: str) -> None:
        await self._pay_and_hang_up(order, self.backend_url)
        self._show("retry", await self._pay(order, url=self.backend_url))
        charges = await self._show_ledger(order)
        self._conclude(len(charges) == 2, "The customer paid twice.", style="yellow")

    async def _lost_response(self, order: str) -> None:
        await self._pay_and_hang_up(order, self.proxy_url)
        retry = await self._pay(order)
        self._show("retry", retry)
        await self._conclude_one_charge(
            order, [retry], "One charge, and the client has its answer."
        )

    async def _eight_at_once(self, order: str) -> None:
        replies = await asyncio.gather(*(self._pay(order, delay_seconds=0.3) for _ in range(8)))
        shown = [str(reply) for reply in replies]
        for text in sorted(set(shown)):
            self._show(f"{shown.count(text)} of 8", text)
        await self._conclude_one_charge(
            order, replies, "One charge, and all eight have its answer."
        )

    async def _reused_key(self, order: str) -> None:
        first = await self._pay(order)
        self._show("pay 19.99", first)
        second = await self._pay(order, amount=9900)
        self._show("pay 99.00", second)
        self._require(second.code == "key_reused", "the second request is refused")
        await self._conclude_one_charge(order, [first], "The second never reached the backend.")

    async def _doubt_settles(self, order: str) -> None:
        first = await self._pay(order, drop="after")
        self._show("pay", f"{first} (the backend charged, then hung up)")
        self._require(first.code == "upstream_failed", "the backend's answer is lost")
        while (retry := await self._pay(order)).code == "outcome_unknown":
            await asyncio.sleep(_POLL_SECONDS)
        self._show("retry", retry)
        await self._conclude_one_charge(
            order, [retry], "The proxy found the charge at the backend's status endpoint."
        )

    async def _doubt_stays(self, order: str) -> None:
        first = await self._pay(order, drop="before")
        self._show("pay", f"{first} (the backend hung up without charging)")
        retry = await self._pay(order)
        self._show("retry", retry)
        charges = await self._show_ledger(order)
        self._conclude(
            retry.code == "outcome_unknown" and not charges,
            "The charge could still land, so the key is held for you to decide.",
        )

    async def _pay(
        self,
        order: str,
        *,
        url: str | None = None,
        amount: int = 1999,
        delay_seconds: float = 0,
        drop: str | None = None,
    ) -> Received:
        headers = {
            "Idempotency-Key": order,
            "Authorization": CALLER,
            "X-Demo-Delay": str(delay_seconds),
        }
        if drop:
            headers["X-Demo-Drop"] = drop
        body = {"amount": amount, "currency": "EUR", "reference": order}
        target = f"{url or self.proxy_url}/payments"
        async with self.http.post(target, json=body, headers=headers) as response:
            replayed = "Idempotent-Replayed" in response.headers
            return Received(response.status, await response.json(), replayed)

    async def _pay_and_hang_up(self, order: str, url: str) -> None:
        attempt = asyncio.create_task(self._pay(order, url=url, delay_seconds=1))
        while not attempt.done() and not await self._charges(order):
            await asyncio.sleep(_POLL_SECONDS)
        lost = attempt.cancel()
        self._show("pay", "no answer (the connection broke)" if lost else attempt.result())

    async def _charges(self, order: str) -> list[Charge]:
        async with self.http.get(f"{self.backend_url}/ledger") as response:
            ledger = [Charge(**entry) for entry in (await response.json())["data"]]
        return [charge for charge in ledger if charge.reference == order]

    async def _show_ledger(self, order: str) -> list[Charge]:
        charges = await self._charges(order)
        for line in [str(charge) for charge in charges] or ["no charge"]:
            self._show("ledger", line, style="cyan")
        return charges

    async def _conclude_one_charge(
        self, order: str, replies: list[Received], statement: str
    ) -> None:
        ledger = [charge.model_dump() for charge in await self._show_ledger(order)]
        self._conclude(
            all(reply.status == 201 and [reply.body] == ledger for reply in replies), statement
        )

    def _conclude(self, holds: bool, statement: str, style: str = "green") -> None:
        self._require(holds, statement)
        self.console.print(f"   {statement}", style=style)

    def _require(self, holds: bool, statement: str) -> None:
        if not holds:
            raise TourFailed(f'expected "{statement}"')

    def _show(self, label: str, what: object, style: str = "") -> None:
        self.console.print(Text.assemble((f"   {label:<11}", "dim"), (str(what), style)))
