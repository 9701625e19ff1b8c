"""The payments that are sent, and the backend's answer, which names the request's key."""

import itertools
import json
import random
from functools import cache

GUARDED_PATH, UNGUARDED_PATH = "/payments", "/quotes"
CALLER = "Bearer sk_test_bench"
PLACE_OF_KEY = "<key>"  # each payment puts its own UUID here, so no two have the same bytes
BODY = (
    '{"amount":1999,"currency":"EUR","reference":"<key>",'
    '"customer":"cus_9s6XKzkNRiz8i3","payment_method":"pm_1NXWPnJ2eZvKYlo2"}'
)
STATUS = 201
ANSWER = (
    '{"id":"pay_%s","status":"succeeded","amount":1999,"currency":"EUR",'
    '"reference":"order-2041","customer":"cus_9s6XKzkNRiz8i3","captured":true}'
)

# A key is shaped like a UUID, and made of a series and a number. Python, Lua and SQL all make them.
KEY = "%08x-0000-4000-8000-%012x"
PLAIN_KEY, SHARED_KEY = "order-%d-%d", "1"
NEW_CALLER = f"{CALLER}_%d_%d"  # another one for each payment
STORED_SERIES = 0  # the keys that are replayed
STORED_PAYOUT_SERIES = 1
new_series = itertools.count(2).__next__

_PAYOUTS, _ITEMS = 16, 550


@cache
def payouts():
    """Bodies of 100 KB. Together they hold more different numbers than the proxy remembers."""
    dice = random.Random(0)

    def item(number):
        return {
            "id": f"item_{number:06}",
            "amount": dice.randrange(100, 500_000),
            "fee": dice.randrange(10, 9999) / 100,
            "currency": "EUR",
            "recipient": {
                "name": f"Recipient no. {number}",
                "iban": f"DE{dice.randrange(10**20):020}",
            },
            "note": f"Invoice 2026-{number:05}",
            "instant": False,
        }

    bodies = [
        {"reference": PLACE_OF_KEY, "items": [item(number) for number in range(_ITEMS)]}
        for _ in range(_PAYOUTS)
    ]
    return [json.dumps(body, separators=(",", ":")) for body in bodies]
