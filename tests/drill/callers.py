"""Callers who keep their key and retry at any proxy, with the bad habits of real ones."""

import asyncio
import random
import time
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.drill.timing import CALLER_TIMEOUT_S, PATIENCE_S
from tests.rig import Connection

HABITS = {"retries": 75, "walks away": 15, "clicks twice": 7, "hangs up": 3}
# These have two tokens of one account. Told `caller_changed`, they send the other one.
TOKEN_HABITS = {"refreshes its token": 10, "races two tokens": 5}
_PLAIN_KEYS = 0.2  # the share of keys that are not UUIDs, unless all are
_UUID_VERSIONS = (4, 4, 4, 1)  # the proxy checks more of the caller if a UUID is not a random one
_SHOPS = 4
_REFRESHED = "-refreshed"
_HANGS_UP_AFTER_S = 0.05
_TRIES_IN_DOUBT = 3  # without probes, a doubt ends only if its owner comes back
_MAX_IDLE_CONNECTIONS = 100


class Answer(NamedTuple):
    at: float
    via: int
    outcome: str  # paid, replayed, a problem's code, another status, or "no answer"
    receipt: bytes | None = None
    token: str = ""


@dataclass(slots=True)
class Payment:
    key: str
    habit: str
    tokens: tuple[str, ...] = ("",)
    answers: list[Answer] = field(default_factory=list)

    @property
    def needs_account_check(self):
        """Only the account shows that its two tokens make one payment. Release 2 cannot tell."""
        return len(self.tokens) > 1 and self.key.startswith("order-")


class Callers:
    def __init__(self, proxies, seed, *, probes, no_uuids):
        self.payments = []
        self._proxies, self._probes, self._no_uuids = proxies, probes, no_uuids
        self._idle = [[] for _ in proxies]
        self._habits = random.Random(f"habits {seed}")
        self._random = random.Random(f"callers {seed}")

    def new_payment(self):
        chance, number = self._habits, len(self.payments) + 1
        is_plain = chance.random() < _PLAIN_KEYS or self._no_uuids
        unique = uuid.UUID(int=chance.getrandbits(128), version=chance.choice(_UUID_VERSIONS))
        key = f"order-{number}" if is_plain else str(unique)
        keeps_its_token = is_plain and all(proxy.is_release_2 for proxy in self._proxies)
        habits = HABITS if keeps_its_token else HABITS | TOKEN_HABITS
        [habit] = chance.choices(list(habits), list(habits.values()))
        token = f"Bearer shop-{number % _SHOPS}"
        tokens = (token, token + _REFRESHED) if habit in TOKEN_HABITS else (token,)
        self.payments.append(Payment(key, habit, tokens))
        return self.payments[-1]

    async def pay(self, payment):
        paid = ("paid", "replayed")
        if payment.habit == "walks away":  # any doubt is left to the background probes
            await self._ask(payment)
        elif payment.habit in ("clicks twice", "races two tokens"):
            await asyncio.gather(self._insist(payment, paid), self._insist(payment, paid, 1))
        else:
            if payment.habit in ("hangs up", "refreshes its token"):
                await self._ask(payment, timeout_s=_HANGS_UP_AFTER_S)
            await self._insist(payment, paid, 1)

    async def stampede(self, via, count):
        """The latest payments, all retried at once at one proxy."""
        latest = [each for each in self.payments[-count:] if via in self._proxies_for(each)]
        await asyncio.gather(
            *(self._ask(each, via=via) for each in latest * (count // len(latest)))
        )
        return len(latest)

    async def ask_again(self, payment):
        """A forgotten key shows only when it is used again."""
        await self._insist(payment, ("replayed",))

    def close(self):
        for idle in self._idle:
            while idle:
                idle.pop().writer.close()

    def _proxies_for(self, payment):
        return [
            number
            for number, proxy in enumerate(self._proxies)
            if not (proxy.is_release_2 and payment.needs_account_check)
        ]

    async def _insist(self, payment, wanted, turn=0):
        give_up, pause_s, doubts = time.monotonic() + PATIENCE_S, 0.1, 0
        while (outcome := await self._ask(payment, turn)) not in wanted:
            turn += outcome == "caller_changed"
            doubts += outcome == "outcome_unknown" and not self._probes
            if doubts == _TRIES_IN_DOUBT or time.monotonic() > give_up:
                return
            await asyncio.sleep(pause_s * self._random.uniform(0.5, 1.5))
            pause_s = min(pause_s * 2, 2)

    async def _ask(self, payment, turn=0, *, timeout_s=CALLER_TIMEOUT_S, via=None):
        via = self._random.choice(self._proxies_for(payment)) if via is None else via
        token = payment.tokens[turn % len(payment.tokens)]
        try:
            reply = await self._post(via, payment.key, token, timeout_s)
        except (OSError, EOFError):
            outcome, receipt = "no answer", None
        else:
            if reply.status == 201:
                outcome, receipt = "replayed" if reply.replayed else "paid", reply.body
            else:
                outcome, receipt = reply.code or str(reply.status), None
        payment.answers.append(Answer(time.time(), via, outcome, receipt, token))
        return outcome

    async def _post(self, via, key, token, timeout_s):
        connection = await self._connection(via)
        headers = {"Idempotency-Key": key, "Authorization": token, "X-Session": token, "X-Via": via}
        headers["X-Shop"] = token.removeprefix("Bearer ").removesuffix(_REFRESHED)
        headers["X-Sent-At"] = str(time.monotonic())
        body = {"amount": 1000, "currency": "EUR", "reference": key}
        try:
            connection.send("POST", "/payments", headers, body)
            reply = await connection.reply(timeout=timeout_s)
        except BaseException:
            connection.writer.transport.abort()
            raise
        if len(self._idle[via]) < _MAX_IDLE_CONNECTIONS:
            self._idle[via].append(connection)
        else:
            connection.writer.close()
        return reply

    async def _connection(self, via):
        while self._idle[via]:
            connection = self._idle[via].pop()
            if not (connection.reader.at_eof() or connection.writer.is_closing()):
                return connection
            connection.writer.close()
        return await Connection(self._proxies[via].port).__aenter__()
