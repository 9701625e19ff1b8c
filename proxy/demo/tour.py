"""The demo's tour: six ways in which a payment is repeated or lost, each sent for real.

A step prints its conclusion only if the backend's ledger bears it out.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from rich.console import Console
from rich.text import Text

from proxy.demo.backend import Charge, Payments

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
    backend: Payments
    order: str = ""  # The current step's reference, which is also its idempotency key.

    async def run(self) -> None:
        steps = {
            "Without the proxy, a retry charges twice": self._without_the_proxy,
            "With it, the retry gets the response that was lost": self._lost_response,
            "Eight copies at once": self._eight_at_once,
            "A key reused for another amount": self._reused_key,
            "A doubt settles itself": self._doubt_settles,
            "A doubt that needs a person": self._doubt_stays,
        }
        for number, (title, step) in enumerate(steps.items(), 1):
            self.console.print(f"\n{number}. {title}", style="bold")
            self.order = f"order-{number}"
            try:
                async with asyncio.timeout(_STEP_SECONDS):
                    await step()
            except (TimeoutError, aiohttp.ClientError) as error:
                raise TourFailed(f"step {number} got no response: {error!r}") from None

    async def _without_the_proxy(self) -> None:
        await self._pay_and_hang_up(self.backend_url)
        self._show("retry", await self._pay(url=self.backend_url))
        self._conclude(len(self._show_ledger()) == 2, "The customer paid twice.", style="yellow")

    async def _lost_response(self) -> None:
        await self._pay_and_hang_up(self.proxy_url)
        retry = await self._pay()
        self._show("retry", retry)
        self._conclude_one_charge([retry], "One charge, and the client has its response.")

    async def _eight_at_once(self) -> None:
        replies = await asyncio.gather(*(self._pay(delay_s=0.3) for _ in range(8)))
        for text, count in sorted(Counter(map(str, replies)).items()):
            self._show(f"{count} of 8", text)
        self._conclude_one_charge(replies, "One charge, and all eight have its response.")

    async def _reused_key(self) -> None:
        first = await self._pay()
        self._show("pay 19.99", first)
        second = await self._pay(amount=9900)
        self._show("pay 99.00", second)
        self._require(second.code == "key_reused", "the second request is refused")
        self._conclude_one_charge([first], "The second never reached the backend.")

    async def _doubt_settles(self) -> None:
        first = await self._pay(drop="after")
        self._show("pay", f"{first} (the backend charged, then hung up)")
        self._require(first.code == "upstream_failed", "the backend's response is lost")
        while (retry := await self._pay()).code == "outcome_unknown":
            await asyncio.sleep(_POLL_SECONDS)
        self._show("retry", retry)
        statement = "The proxy found the charge at the backend's status endpoint."
        self._conclude_one_charge([retry], statement)

    async def _doubt_stays(self) -> None:
        first = await self._pay(drop="before")
        self._show("pay", f"{first} (the backend hung up without charging)")
        retry = await self._pay()
        self._show("retry", retry)
        is_held = not self._show_ledger() and retry.code == "outcome_unknown"
        self._conclude(
            is_held, "The charge could still land, so the key is held for you to decide."
        )

    async def _pay(
        self, *, url: str = "", amount: int = 1999, delay_s: float = 0, drop: str = ""
    ) -> Received:
        headers = {"Idempotency-Key": self.order, "Authorization": CALLER}
        headers |= {"X-Demo-Drop": drop} if drop else {"X-Demo-Delay": str(delay_s)}
        body = {"amount": amount, "currency": "EUR", "reference": self.order}
        target = f"{url or self.proxy_url}/payments"
        async with self.http.post(target, json=body, headers=headers) as response:
            replayed = "Idempotent-Replayed" in response.headers
            return Received(response.status, await response.json(), replayed)

    async def _pay_and_hang_up(self, url: str) -> None:
        attempt = asyncio.create_task(self._pay(url=url, delay_s=1))
        while not attempt.done() and not self.backend.charges_for(self.order):
            await asyncio.sleep(_POLL_SECONDS)
        lost = attempt.cancel()
        self._show("pay", "no response (the connection broke)" if lost else attempt.result())

    def _show_ledger(self) -> list[Charge]:
        charges = self.backend.charges_for(self.order)
        for line in [str(charge) for charge in charges] or ["no charge"]:
            self._show("ledger", line, style="cyan")
        return charges

    def _conclude_one_charge(self, replies: list[Received], statement: str) -> None:
        ledger = [charge.model_dump() for charge in self._show_ledger()]
        holds = all(reply.status == 201 and [reply.body] == ledger for reply in replies)
        self._conclude(holds, statement)

    def _conclude(self, holds: bool, statement: str, style: str = "green") -> None:
        self._require(holds, statement)
        self.console.print(f"   {statement}", style=style)

    def _require(self, holds: bool, statement: str) -> None:
        if not holds:
            raise TourFailed(f'expected "{statement}"')

    def _show(self, label: str, what: object, style: str = "") -> None:
        self.console.print(Text.assemble((f"   {label:<11}", "dim"), (str(what), style)))
