"""Where a 4xx may report work. The other cases are in tests/gateway/test_backends.py."""

import pytest

from tests.gateway.test_backends import FREE, STORE, meaning


@pytest.mark.parametrize(("word", "expected"), [("succeeded", STORE), ("declined", FREE)])
def test_a_partly_paid_batch_may_stand_in_an_envelope(word, expected):
    results = [{"status": "failed"}, {"status": word}]
    assert meaning(400, {"payout": {"count": 2, "results": results}}) is expected
    assert meaning(400, {"data": {"status": "failed", "results": results}}) is expected


def test_the_parts_of_a_declined_payment_are_no_batch():
    payment = {"status": "declined", "checks": [{"status": "success"}]}
    assert meaning(402, {"payment": payment}) is FREE
    assert meaning(402, {"error": {"checks": payment["checks"]}}) is FREE
