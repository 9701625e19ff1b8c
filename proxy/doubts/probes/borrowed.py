"""`borrow`: what a waiting retry lends to a probe. It is never stored or logged."""

from collections.abc import Callable
from typing import NamedTuple

from proxy.core import digests
from proxy.engine.request import GuardedRequest
from proxy.rules.probe import Probe
from proxy.rules.selectors import Selector
from proxy.store.doubts import Paid


class Borrowed(NamedTuple):
    headers: tuple[tuple[bytes, bytes], ...]
    caveat: str | None  # why "not found" would prove nothing
    is_callers: Callable[[Paid], bool]


def borrow_from(call: GuardedRequest, probe: Probe) -> Borrowed:
    sent, scope = call.request.headers, call.identity.scope
    headers = tuple(
        (name.encode(), value.encode(errors="surrogateescape"))
        for name in probe.borrow
        for value in sent.getall(name, ())
    )
    # A header of the scope that this retry lacks, the payment lacked too.
    of_scope = call.rule.key_scheme.scope_parts.values()
    lacking = [
        name
        for name in probe.borrow
        if not sent.get(name) and Selector("header", name.lower()) not in of_scope
    ]

    def is_callers(paid: Paid) -> bool:
        if paid.owner is not None:
            return paid.owner == digests.owner(scope, paid.key)
        return paid.id == digests.record_id(scope, paid.key)

    return Borrowed(headers, f"the retry had no {lacking[0]}" if lacking else None, is_callers)
