"""Which answers count, and whether the targets are met. No I/O."""

import statistics
from typing import NamedTuple

PROXY, BARE = "idempotency-proxy", "bare forwarder"
ON_POSTGRES, ON_REDIS = "idemkit on Postgres", "idemkit on Redis"
FULL, EMPTY = "full table", "empty table"
RELEASE_2, WITH_JWT = "release 2", "with jwt"
CHANGING = "changing its scheme"
MERGING = "with replay_merge"
NGINX = "nginx"
WORKLOADS = {
    "first": "first requests",
    "replay": "replays",
    "plain": "first requests, keys that are no UUIDs",
    "shared-key": "first requests, every caller with the key 1",
    "unguarded": "unguarded requests",
    "payout": "first requests of 100 KB",
    "payout-replay": "replays of 100 KB",
    "lone": "one connection",
}
REPLAYS, PAYOUTS = ("replay", "payout-replay"), ("payout", "payout-replay")

# Each is a workload, who is measured, against whom, and the least ratio of their rates.
AGAINST_PEERS = [
    ("first", PROXY, BARE, 1.0),
    ("first", PROXY, ON_POSTGRES, 4.0),
    ("first", PROXY, ON_REDIS, 2.0),
    ("plain", PROXY, ON_POSTGRES, 3.0),
    ("replay", PROXY, ON_POSTGRES, 3.5),
    ("replay", PROXY, ON_REDIS, 2.5),
    ("payout", PROXY, ON_POSTGRES, 3.0),
    ("payout-replay", PROXY, BARE, 0.5),
    ("lone", PROXY, ON_POSTGRES, 1.2),
    ("unguarded", PROXY, BARE, 0.9),
]
AGAINST_RELEASE_2 = [
    *((workload, PROXY, RELEASE_2, 0.95) for workload in ("first", "replay", *PAYOUTS, "lone")),
    *((workload, PROXY, RELEASE_2, 0.8) for workload in ("plain", "shared-key")),
]
AGAINST_ITSELF = [
    ("first", CHANGING, PROXY, 0.7),
    ("plain", CHANGING, PROXY, 0.7),
    *((workload, WITH_JWT, PROXY, 0.85) for workload in ("first", "replay")),
]
AGAINST_EMPTY = [("first", FULL, EMPTY, 0.8), ("replay", FULL, EMPTY, 0.8)]
MAX_MEMORY_MIB, MAX_OVERLOADED_MEMORY_MIB = 120, 256
MAX_ROUND_TRIPS = 2
MAX_MERGE_COST, MAX_START_COST = 3, 1 / 3
MAX_RELOAD_COST = 1.5  # The aim is 1, and a reload is so short that noise needs this much room.
FLOOD_SHARES = {2: 0.7, 3: 0.5}  # by the load, the least share of capacity to answer in time
MAX_UNTOLD = 0.01
MAX_LATE_GROWTH = 0.1  # the size follows the rate, which wanders by several percent


class Tally(NamedTuple):
    """What the callers saw. Requests still open when the run ends are only in `sent`."""

    sent: int
    forwarded: int  # the right answer, not marked as a replay
    replayed: int  # the right answer, marked
    failed: int  # any other answer, a lost connection or a timeout


class Verdict(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


def score(workload, tally, backend_calls):
    """The numbers of right and of wrong answers. The backend's count overrules any header."""
    if workload in REPLAYS:
        claimed, mismarked = tally.replayed, tally.forwarded
        disproved = max(backend_calls - tally.forwarded, 0)
    else:
        claimed, mismarked = tally.forwarded, tally.replayed
        never_sent, sent_twice = claimed - backend_calls, backend_calls - tally.sent
        disproved = max(never_sent, sent_twice, 0)
    return max(claimed - disproved, 0), tally.failed + mismarked + disproved


def select(runs, contender, workload):
    return [run for run in runs if (run["contender"], run["workload"]) == (contender, workload)]


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def ratios(runs, targets):
    """A target is judged by the ratio of the medians. The range is that of single rounds."""
    verdicts = []
    for workload, subject, other, least in targets:
        ours, theirs = select(runs, subject, workload), select(runs, other, _their(workload, other))
        what, target = f"{WORKLOADS[workload]}: {subject} / {other}", f"at least {least}x"
        if not all(run["rate"] for run in theirs):
            verdicts.append(Verdict(what, target, "nothing to compare with", False))
            continue
        ratio = median(ours, "rate") / median(theirs, "rate")
        rounds = [one["rate"] / another["rate"] for one, another in zip(ours, theirs, strict=True)]
        measured = f"{ratio:.2f}x ({min(rounds):.2f} to {max(rounds):.2f})"
        verdicts.append(Verdict(what, target, measured, ratio >= least))
    return verdicts


def among(runs, targets):
    """The targets whose contenders and workload were both run."""
    return [
        (workload, subject, other, least)
        for workload, subject, other, least in targets
        if select(runs, subject, workload) and select(runs, other, _their(workload, other))
    ]


def _their(workload, other):
    """A forwarder does with a retry what it does with any request."""
    return workload.removesuffix("-replay") if other == BARE else workload


def cost(what, ours, theirs, most):
    """For two lists of times, where less is better. It is judged by the ratio of the medians."""
    target = f"at most {most:.2g}x"
    if not (base := statistics.median(theirs)):
        return Verdict(what, target, "nothing to compare with", False)
    ratio = statistics.median(ours) / base
    return Verdict(what, target, f"{ratio:.2f}x", ratio <= most)


def under_flood(run):
    """A load that fell well short of its schedule proves nothing, so it misses the targets."""
    times, least = run["times"], FLOOD_SHARES[run["times"]]
    is_reached = run["reached"] >= 0.9 * times
    load = f"{times}x" + ("" if is_reached else f", of which {run['reached']:.1f}x was offered")
    share, untold = run["answered"] / run["capacity"], run["untold"] / max(run["charged"], 1)
    return [
        Verdict(
            f"answered in time / capacity, at {load}",
            f"at least {least}x",
            f"{share:.2f}x",
            is_reached and share >= least,
        ),
        Verdict(
            f"charged but not told, at {load}",
            f"under {MAX_UNTOLD:.0%}",
            f"{untold:.1%}",
            is_reached and untold < MAX_UNTOLD,
        ),
    ]


def memory(runs, contender, most_mib=MAX_MEMORY_MIB):
    peak = max(run["memory_mib"] for run in runs if run["contender"] == contender)
    target = f"under {most_mib} MiB"
    return Verdict(f"memory: {contender}", target, f"{peak:.0f} MiB", peak < most_mib)


def round_trips(name, count):
    target = f"at most {MAX_ROUND_TRIPS}"
    return Verdict(
        f"round trips for a payment: {name}", target, str(count), 0 < count <= MAX_ROUND_TRIPS
    )


def under_overload(steps, after):
    """Of one contender's steps, in order of their load, and the step that follows the heaviest."""

    def verdict(what, part, whole, least):
        share = part / whole if whole else 0
        return Verdict(what, f"at least {least}x", f"{share:.2f}x", share >= least)

    def of_peak(step, least):
        load = f"{step['times']}x"
        if step["reached"] < 0.95 * step["times"]:
            load = f"{step['reached']:.1f}x, the most of {load} that could be offered"
        return verdict(f"answered / the peak, at {load}", step["answered"], peak, least)

    calm, peak = steps[0], max(step["answered"] for step in steps)
    # Less than the capacity that wrk found, since this load takes more of the machine itself.
    [at_capacity] = (step for step in steps if step["times"] == 1)
    return [
        verdict(
            f"answered / offered, at {calm['times']}x", calm["answered"], calm["offered"], 0.95
        ),
        *(of_peak(step, 0.7) for step in steps if step["times"] == 3),
        of_peak(steps[-1], 0.5),
        verdict(
            f"answered at {after['times']}x from 5 s after the overload / what it could before",
            after["answered"],
            min(after["offered"], at_capacity["answered"]),
            0.95,
        ),
    ]


def soundness(runs):
    """Wrong answers also void a run: a peer that fails would flatter the proxy."""
    wrong, right = sum(run["wrong"] for run in runs), sum(run["right"] for run in runs)
    met = not wrong and all(run["right"] for run in runs)
    return Verdict("wrong answers", "none", f"{wrong:,} beside {right:,} right", met)


def plateau(samples, bytes_per_record):
    """Growth in the last third of a run, as a share of what that third's records would take.

    Vacuum may shorten the file for a while, so it is the largest sizes that are compared.
    """
    split = len(samples) - max(len(samples) // 3, 1)
    before, after = samples[:split], samples[split:]
    grown = max(each["bytes"] for each in after) - max(each["bytes"] for each in before)
    arrived = sum(each["right"] for each in after) * bytes_per_record
    share = max(grown, 0) / max(arrived, 1)
    target = f"under {MAX_LATE_GROWTH:.0%} of what arrived"
    return Verdict("growth in the last third", target, f"{share:.1%}", share < MAX_LATE_GROWTH)
