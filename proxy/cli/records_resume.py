"""`records resume`: ends the pause that follows a loss which the proxies could not repair."""

from collections.abc import Iterator

from proxy.admin.inputs import WithReason
from proxy.admin.operators import Operator
from proxy.admin.views import View
from proxy.cli.records_text import lines


class Resumed(View):
    losses: list[str]


async def resume_payments(operator: Operator, reason: str) -> Resumed:
    checked = WithReason.parse({"reason": reason}).reason
    losses = await operator.store.history.resume(operator.name, checked)
    return Resumed(losses=[str(each) for each in losses])


@lines.register
def _resumed(view: Resumed) -> Iterator[str]:
    yield from view.losses
    yield "New keys are accepted again." if view.losses else "Nothing was waiting to be resumed."
