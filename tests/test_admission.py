"""Allowances: nearly all for one party, but never the last of it."""

import pytest

from proxy.admission import Backlog, Quota, quota_keys


def fill(allowance, whose):
    """Takes places for `whose(n)` until one is refused. Returns how many it got."""
    taken = 0
    while allowance.has_room(1) and allowance.is_fair(parties := quota_keys(*whose(taken)), 1):
        allowance.take(parties, 1)
        taken += 1
    return taken


def test_a_tiny_allowance_has_no_reserve():
    assert [fill(Quota(size), lambda _: ("pay", "a")) for size in (1, 2, 8)] == [1, 2, 8]


def test_one_tenant_on_one_route_leaves_room_on_that_route_and_for_itself_elsewhere():
    for size in (*range(9, 300), 2048):
        places = Quota(size)
        assert 0.85 * size <= fill(places, lambda _: ("pay", "a")) < size
        for other in (("pay", "b"), ("refund", "a")):
            assert places.is_fair(quota_keys(*other), 1), size


@pytest.mark.parametrize(
    "whose", [lambda n: ("pay", n), lambda n: (f"route {n}", "a")], ids=["route", "tenant"]
)
def test_a_whole_route_or_tenant_leaves_room_for_others(whose):
    for size in (18, 50, 2048):
        places = Quota(size)
        assert 0.9 * size <= fill(places, whose) < size
        assert places.is_fair(quota_keys("other", "other"), 1)


def test_what_is_given_back_leaves_no_trace():
    places = Quota(100)
    for _ in range(taken := fill(places, lambda _: ("pay", "a"))):
        places.take(quota_keys("pay", "a"), -1)
    assert (places.used, places._held) == (0, {})
    assert fill(places, lambda _: ("pay", "a")) == taken


def test_a_backlog_is_what_its_queue_gets_through_in_time():
    backlog = Backlog(2, least=10)
    for rate, capacity in ((500, 1000), (1, 10), (50, 100)):
        for _ in range(40):
            backlog.note_pace(rate, 1)
        assert backlog.capacity == pytest.approx(capacity, rel=0.01)
