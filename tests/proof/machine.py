"""The store and its SQL, on real Postgres, against the transition table.

Whoever acts names an attempt, which may be long gone. After each step, the statement's result and
every record must be what the table says. Time passes by moving the rows' timestamps back.
"""

import asyncio

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from proxy.core.records import AttemptResult, Claim, RecordPolicy, new_attempt
from proxy.core.transitions import DOUBTFUL, Event, ending
from proxy.messages import Response
from proxy.store.decisions import Decision
from tests.proof.expected import DEADLINE, HOUR, TTL, Expected

KEYS = ("a", "b", "c")
LAST_WORDS = (Event.LOSE_TRACK, Event.SUCCEED, Event.NO_EFFECT)
DECISIONS = ("release", "release --force", "complete", "erase", "reopen")
TIMES = "claimed_at deadline_at lease_until completed_at expires_at probe_at probed_at"
SHIFT = "UPDATE idempotency_records SET " + ", ".join(
    f"{column} = {column} - make_interval(secs => $1)" for column in TIMES.split()
)

on_doubts = st.sampled_from(["retry", "hold", "expire"])
# For each key, how many attempts out of date the actor is. None leaves that key alone.
lags = st.tuples(*[st.sampled_from([0, 0, 1, 1, 2, None])] * len(KEYS))
last_words = st.sampled_from(LAST_WORDS)


def new_claim(key, on_doubt):
    policy = RecordPolicy("canonical", (), TTL, DEADLINE, on_doubt)
    return Claim(key.encode(), new_attempt(), key, "payments", "POST", "/payments", policy, b"same")


def response_of(status, text):
    return Response(status, [], text.encode())


class Records(RuleBasedStateMachine):
    def __init__(self, runner, stores, tried):
        super().__init__()
        self.run, self.stores, self.store = runner.run, stores, stores[0]
        self.database = self.store.database
        self.expected = {key: Expected(tried) for key in KEYS}
        self.winners = {key: [] for key in KEYS}  # each attempt, with the record as it was read
        self.audited = []
        self.reopened_at = {}  # by attempt
        self.run(self._open())

    async def _open(self):
        await self.database.fetch("DELETE FROM idempotency_records")
        await self.database.fetch("DELETE FROM idempotency_audit")

    def together(self, steps):
        """Steps that start at once travel in one batch."""

        async def gathered():
            return await asyncio.gather(*steps)

        return self.run(gathered())

    def attempts(self, lags):
        for key, lag in zip(KEYS, lags, strict=True):
            if lag is not None:
                winners = self.winners[key]
                yield self.expected[key], *winners[max(len(winners) - 1 - lag, 0)]

    def won(self, claim):
        self.winners[claim.key].append((claim, self.run(self.store.records.read(claim.id))))

    @initialize()
    def begin_with_a_stale_and_a_live_attempt_at_each_key(self):
        self.claim(KEYS, "retry")
        self.end([0] * len(KEYS), [Event.NO_EFFECT] * len(KEYS))
        for key, each in zip(KEYS, ("retry", "hold", "expire"), strict=True):
            self.claim([key], each)

    # Requests

    @rule(keys=st.lists(st.sampled_from(KEYS), min_size=1, max_size=6), on_doubt=on_doubts)
    def claim(self, keys, on_doubt):
        """Two proxies race, and one key may stand twice in a batch."""
        bids = [new_claim(key, on_doubt) for key in keys]
        found = self.together(
            [self.stores[at % 2].records.claim(bid) for at, bid in enumerate(bids)]
        )
        for bid, record in sorted(zip(bids, found, strict=True), key=lambda p: p[1] is not None):
            expected = self.expected[bid.key]
            assert expected.apply(Event.CLAIM, successor=bid) == (record is None)
            if record is None:
                self.won(bid)
            else:
                self.check(record, expected)
                assert self.run(self.store.records.response_of(record)) == expected.response

    @rule(lags=lags)
    def retry(self, lags):
        for expected, earlier, seen in self.attempts(lags):
            if seen.may_be_retried:
                bid = new_claim(earlier.key, "hold")  # the rule has changed; the record has not
                taken = self.run(self.store.records.take_over(seen, bid))
                allowed = expected.may_be_retried and expected.apply(
                    Event.RETRY, seen.attempt, successor=bid
                )
                assert bool(taken) == allowed
                if taken:
                    self.won(taken)

    @rule(key=st.sampled_from(KEYS), on_doubt=on_doubts)
    def add_a_shadow_answer(self, key, on_doubt):
        claim, expected = new_claim(key, on_doubt), self.expected[key]
        self.run(
            self.store.shadow.add_completed(
                AttemptResult(claim, Event.SUCCEED, "", 202, response_of(202, "shadow"))
            )
        )
        if expected.apply(Event.CLAIM, successor=claim):
            expected.apply(Event.SUCCEED, status=202, response=response_of(202, "shadow"))
            self.won(claim)

    # Owners

    @rule(lags=lags)
    def renew(self, lags):
        if chosen := list(self.attempts(lags)):
            renewed = self.run(self.store.attempts.renew([claim for _, claim, _ in chosen]))
            assert renewed == {c.attempt for e, c, _ in chosen if e.apply(Event.RENEW, c.attempt)}

    @rule(lags=lags, events=st.tuples(*[last_words] * len(KEYS)))
    def end(self, lags, events):
        steps, allowed = [], []
        for (expected, claim, _), event in zip(self.attempts(lags), events, strict=False):
            response = {"status": 201, "response": response_of(201, claim.attempt)}
            response = response if event is Event.SUCCEED else {}
            steps.append(self.store.attempts.end(AttemptResult(claim, event, **response)))
            event = ending(event, is_takeover=claim.is_takeover)
            allowed.append(expected.apply(event, claim.attempt, **response))
        assert self.together(steps) == allowed

    @rule(lags=lags)
    def free_uncertain(self, lags):
        proxy = self.stores[1]
        for expected, claim, _ in self.attempts(lags):
            proxy.attempts.free_later(claim)
            expected.apply(ending(Event.NO_EFFECT, is_takeover=claim.is_takeover), claim.attempt)
        self.run(proxy.attempts.free_uncertain())
        proxy.attempts._uncertain.clear()  # or it would give them back again in a later step

    # Probes and operators

    @rule(lags=lags, action=st.sampled_from(DECISIONS))
    def decide(self, lags, action):
        action, _, force = action.partition(" ")
        for expected, claim, _ in self.attempts(lags):
            reopened_at = self.reopened_at.get(claim.attempt)
            decision = Decision(claim.id, claim.attempt, "alice", "a reason", reopened_at)
            if action == "release":
                step = self.store.decisions.release(decision, force=bool(force))
                too_soon = expected.owner_may_still_send and not force
                allowed = not too_soon and expected.apply(Event.SETTLE_UNPAID, claim.attempt)
            elif action == "complete":
                step = self.store.decisions.complete(decision, response_of(200, "settled"), TTL)
                allowed = expected.apply(
                    Event.SETTLE_PAID,
                    claim.attempt,
                    status=200,
                    response=response_of(200, "settled"),
                )
            elif action == "reopen":
                step = self.store.decisions.reopen(decision)
                allowed = expected.apply(Event.REOPEN, claim.attempt)
            else:
                step, is_news = self.store.decisions.erase(decision), expected.response is not None
                allowed = expected.apply(Event.ERASE, claim.attempt) and is_news
            result = self.run(step)
            assert bool(result) == allowed
            if allowed and action == "reopen":
                self.reopened_at[claim.attempt] = result
            if allowed:
                self.audited.append((action, claim.attempt))

    @rule()
    def hand_out_probes(self):
        ids = [key.encode() for key in KEYS]
        taken = self.run(self.store.doubts.take_doubts(ids, at_once=True, pause_s=0, reserve_s=0))
        assert {doubt.key: round(doubt.past_deadline_s / HOUR) * HOUR for doubt in taken} == {
            key: expected.now - expected.attempted_at - DEADLINE
            for key, expected in self.expected.items()
            if expected.state in DOUBTFUL and not expected.was_reopened
        }

    # The clock

    @rule(hours=st.sampled_from([1, 1, 2, 5, 6, 7]))
    def wait(self, hours):
        self.run(self.database.fetch(SHIFT, hours * HOUR))
        for expected in self.expected.values():
            expected.wait(hours * HOUR)

    @rule()
    def sweep(self):
        swept = [expected.apply(Event.SWEEP) for expected in self.expected.values()]
        assert self.run(self.store.retention.sweep(10)) == sum(swept)

    @invariant()
    def the_database_agrees(self):
        self.run(self._compare())

    async def _compare(self):
        found = await asyncio.gather(*(self.store.records.read(key.encode()) for key in KEYS))
        for record, expected in zip(found, self.expected.values(), strict=True):
            assert (record is not None) == expected.is_taken
            if record is not None:
                self.check(record, expected)
                assert await self.store.records.response_of(record) == expected.response
        in_doubt, _ = await self.store.doubts.count()
        assert in_doubt == sum(expected.state in DOUBTFUL for expected in self.expected.values())
        trail = "SELECT action, attempt::text FROM idempotency_audit ORDER BY at"
        assert [tuple(entry) for entry in await self.database.fetch(trail)] == self.audited

    @staticmethod
    def check(record, expected):
        for name in ("state", "attempt", "attempts", "policy", "status"):
            assert getattr(record, name) == getattr(expected, name), name
        assert record.may_be_retried == expected.may_be_retried or record.status
