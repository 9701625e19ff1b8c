"""Why a decision did not apply, in words for the person who made it."""

from proxy.admin.refusals import Refusal
from proxy.admin.views import Entry
from proxy.doubts.decisions import Action, Effect, Obstacle
from proxy.store import Unavailable
from proxy.store.search import RecordDetails

MAYBE_RECORDED = " The decision may have been recorded: see the audit trail. Repeating it is safe."

_DONE = {"release": "released", "complete": "completed", "reopen": "reopened"}
_NEEDS = {
    "release": "Only a record in doubt can be released",
    "complete": "Only a record in doubt can be completed",
    "erase": "Only a completed record's answer can be erased",
    "reopen": "Only a completed record can be reopened",
}
_REFUSALS = {
    Obstacle.GONE: ("not_found", "id: no such record. It may have been released, or expired."),
    Obstacle.NEW_ATTEMPT: (
        "not_found",
        "id: that attempt is over, and its key has a new one. Look it up again.",
    ),
    Obstacle.BACKENDS_OWN: ("wrong_state", "The backend's own answer cannot be reopened."),
    Obstacle.REOPENED: ("wrong_state", "It has been reopened, so it is left to a person."),
    Obstacle.CHANGED: ("wrong_state", "The record changed just now. Look at it again."),
}


def refusal_of(action: Action, effect: Effect) -> Refusal | None:
    record, obstacle, earlier = effect
    if obstacle is None:
        return None
    if isinstance(obstacle, Unavailable):
        # With a record, the write had begun. One that timed out may still commit.
        maybe = MAYBE_RECORDED if record else ""
        return Refusal("database_unavailable", f"The database is unavailable ({obstacle}).{maybe}")
    if record and obstacle is Obstacle.NEEDS_FORCE:
        return Refusal("force_required", _why_force(record))
    if record and obstacle is Obstacle.WRONG_STATE:
        state = record.state.public.replace("_", " ")
        code, detail = "wrong_state", f"{_NEEDS[action]}, and this one is {state}."
    else:
        code, detail = _REFUSALS[obstacle]
    if earlier is None:
        return Refusal(code, detail)
    when = f"{earlier.at:%Y-%m-%d %H:%M:%S} UTC"
    detail += f" It was {_DONE[earlier.action]} by {earlier.actor} at {when}: {earlier.reason}"
    return Refusal(code, detail, decided=Entry.of(earlier).model_dump(mode="json"))


def _why_force(record: RecordDetails) -> str:
    if record.late_status is not None:
        return (
            f"force: the backend answered {record.late_status} after all, so a retry would pay "
            "again. Complete it, or use force if that payment has been undone."
        )
    return (
        "force: the proxy that holds this request is silent, but may still send it until "
        f"{record.deadline_at:%Y-%m-%d %H:%M:%S} UTC. Wait until then, or use force if you "
        "know that proxy to be dead."
    )
