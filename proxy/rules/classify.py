"""What the backend's response means for its record: store it, free the key, or doubt."""

from proxy.core.transitions import Event
from proxy.messages import Response, joined
from proxy.rules.outcomes import meaning_of
from proxy.rules.rule import Rule

_EVENTS = {"store": Event.SUCCEED, "free": Event.NO_EFFECT, "doubt": Event.LOSE_TRACK}


def classify(rule: Rule, response: Response, max_bytes: int, *, is_whole: bool = True) -> Event:
    """What the backend's response means. Its body is read only up to `max_bytes`, once decoded."""
    if rule.outcomes:
        outcome = meaning_of(rule.outcomes, response, max_bytes, is_whole=is_whole)
        if outcome is not None:
            return _EVENTS[outcome.then]
    status = response.status
    if status in rule.doubt_statuses:
        return Event.LOSE_TRACK
    if status in rule.store_statuses:
        return Event.SUCCEED
    if rule.doubt_statuses.has_server_errors and status >= 500 and not _is_refusal(response):
        return Event.LOSE_TRACK
    return Event.NO_EFFECT


def _is_refusal(response: Response) -> bool:
    """The server errors that are sent on purpose, before any work."""
    asks_for_retry = response.status == 503 and joined(response.headers, b"retry-after")
    return response.status == 501 or bool(asks_for_retry)
