"""Progress and tables for the terminal. The tables are Markdown, to be pasted into a page."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.harness import judge
from proxy.app.embedded import find_binaries


def note(text):
    print(text, file=sys.stderr, flush=True)


def round_name(number, rounds):
    return f"round {number} of {rounds}" if number else "warm-up"


def progress(stage, run):
    wrong = f"  {run['wrong']:,} WRONG" if run["wrong"] else ""
    note(f"  {stage:17}{run['workload']:15}{run['contender']:22}{run['rate']:9,.0f} /s{wrong}")


def table(rows, text_columns=1):
    """Each row maps headings to cells. The columns after the first few are aligned as numbers."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * (w - 1) + ("-" if at < text_columns else ":") for at, w in enumerate(widths)]
    print()
    for line in (lines[0], rule, *lines[1:]):
        cells = [
            cell.ljust(width) if at < text_columns else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def spread(runs):
    rates = [run["rate"] for run in runs]
    return f"{min(rates):,.0f} to {max(rates):,.0f}"


def medians(runs):
    rows = []
    for contender, workload in dict.fromkeys((run["contender"], run["workload"]) for run in runs):
        own = judge.select(runs, contender, workload)
        rows.append(
            {
                "workload": judge.WORKLOADS.get(workload, workload),
                "contender": contender,
                "a second": f"{judge.median(own, 'rate'):,.0f}",
                "range": spread(own),
                **{f"{p} ms": f"{judge.median(own, f'{p}_ms'):.2f}" for p in ("p50", "p90", "p99")},
                "CPU µs": f"{judge.median(own, 'cpu_us'):.0f}",
                "store µs": f"{judge.median(own, 'store_cpu_us'):.0f}",
                "WAL B": f"{judge.median(own, 'wal_bytes'):,.0f}",
                "MiB": f"{max(run['memory_mib'] for run in own):.0f}",
            }
        )
    table(rows, text_columns=2)


def verdicts(judged):
    """The table only states figures, so that it can be pasted as it is."""
    table([{"what": each.what, "measured": each.measured} for each in judged], text_columns=2)
    missed = [each for each in judged if not each.met]
    print(f"\n{len(judged) - len(missed)} of {len(judged)} targets are met.")
    for what, target, measured, _ in missed:
        print(f"MISSED  {what}: {measured}, where the target is {target}")


def machine():
    """What the figures depend on."""
    cpu_info = Path("/proc/cpuinfo")
    model = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    version = subprocess.check_output([find_binaries() / "postgres", "--version"], text=True)
    mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "postgres": version.split()[2],
        "file_system": mounts.get("/tmp", mounts["/"]),
        "busy_percent": psutil.cpu_percent(interval=1),
    }
