"""The backend. It never deduplicates, and it charges whether or not anyone still listens."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict, deque

from tests.drill.listeners import Listener
from tests.drill.timing import LATE_CHARGE_S, LEASE_S
from tests.rig import Exchange, half_answer, reset

JSON = {"Content-Type": "application/json"}
_SLOW_SHARE = 0.01  # these outlast a lease, and so depend on its renewal


class Bank(Listener):
    def __init__(self, seed):
        super().__init__()
        self.ledger = defaultdict(list)  # by key, the receipt of each charge
        self.in_flight = Counter()  # by the proxy that the caller chose
        self.mishaps = deque()  # the methods that the next payments meet in place of `pay`
        self._random = random.Random(f"bank {seed}")
        self.charges = 0
        self._latest_receipt = None
        self.slowest_charge_s = 0.0  # since its caller sent it

    async def pay(self, exchange):
        receipt = self._charge(exchange)
        await self._work()
        exchange.answer(201, receipt, JSON)

    async def refuse(self, exchange):
        exchange.answer(503, b"not charged", {"Retry-After": "1"})

    async def reset_before_charging(self, exchange):
        await reset(exchange)

    async def reset_after_charging(self, exchange):
        self._charge(exchange)
        await reset(exchange)

    async def answer_half(self, exchange):
        self._charge(exchange)
        await half_answer(exchange)

    async def fail_after_charging(self, exchange, status):
        self._charge(exchange)
        exchange.answer(status, b"charged")

    async def charge_after_the_deadline(self, exchange):
        await asyncio.sleep(LATE_CHARGE_S)
        await self.pay(exchange)

    def _charge(self, exchange):
        self.charges += 1
        took_s = time.monotonic() - float(exchange.header("X-Sent-At"))
        self.slowest_charge_s = max(self.slowest_charge_s, took_s)
        key = exchange.json["reference"]
        payer = exchange.header("Authorization")
        receipt = json.dumps({"charge": self.charges, "reference": key, "by": payer}).encode()
        self.ledger[key].append(receipt)
        self._latest_receipt = receipt
        return receipt

    async def _work(self):
        slow = self._random.random() < _SLOW_SHARE
        await asyncio.sleep(1.2 * LEASE_S if slow else self._random.uniform(0.01, 0.1))

    async def _serve(self, reader, writer):
        while not writer.is_closing():
            exchange = Exchange(await reader.readuntil(b"\r\n\r\n"), reader, writer)
            if exchange.method == "GET":
                self._tell_status(exchange)
                continue
            await exchange.read_body(reader)
            via = int(exchange.header("X-Via"))
            self.in_flight[via] += 1
            try:
                await asyncio.sleep(self._random.uniform(0.01, 0.1))
                await (self.mishaps.popleft() if self.mishaps else Bank.pay)(self, exchange)
            finally:
                self.in_flight[via] -= 1

    def _tell_status(self, exchange):
        """A key that was never charged, such as a probe's decoy, is not found under /status/."""
        if exchange.path.startswith("/unfiltered/") and self._latest_receipt:
            exchange.answer(200, self._latest_receipt, JSON)
        elif receipts := self.ledger.get(exchange.path.removeprefix("/status/")):
            exchange.answer(200, receipts[0], JSON)
        else:
            exchange.answer(404)
