"""Turns the figures of each round into medians and ratios, and those into Markdown."""

import importlib.metadata
import math
import os
import platform
import statistics
import subprocess
import tempfile
from pathlib import Path

import psutil

from roost_supervisor.redis_server import find_program

NAMES = {"roost": "Roost", "ray": "Ray"}


def machine(systems):
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    redis = subprocess.check_output([find_program(), "--version"], text=True)
    versions = {NAMES[name]: importlib.metadata.version(name) for name in systems}
    versions |= {"Python": platform.python_version(), "Redis": redis.split("v=")[1].split()[0]}
    return {
        "cpu": next(models, platform.machine()),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
        # Roost's log is synced to it.
        "file_system": _file_system(Path(tempfile.gettempdir()).resolve()),
        "load_before": round(os.getloadavg()[0], 2),
        "versions": versions,
    }


def summary(row, rounds):
    """Return one row's medians and ratios, and whether its target holds.

    `rounds` has, for each round, each system's figures by title. Those of a failed trial are
    missing.
    """
    figures = {name: [each[name].get(row.title) for each in rounds] for name in rounds[0]}
    medians = {name: _median(each) for name, each in figures.items()}
    ratio = _ratio(medians.get("roost"), medians.get("ray"))
    ratios = map(_ratio, figures.get("roost", ()), figures.get("ray", ()))
    holds = None
    if ratio is not None and (row.at_most or row.at_least):
        holds = (row.at_least or 0) <= ratio <= (row.at_most or math.inf)
    return row._asdict() | {
        "rounds": figures,
        "medians": medians,
        "ratio": ratio,
        "round_ratios": [each for each in ratios if each is not None],
        "holds": holds,
    }


def markdown(report):
    header = ["Measure", *NAMES.values(), "Roost over Ray", "In single rounds", "Target", "Holds"]
    table = [
        header,
        ["---", "--:", "--:", "--:", "--:", "---", "---"],
        *map(_cells, report["rows"]),
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    host, rounds = report["machine"], report["rounds"]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    lines += [
        "",
        f"Medians of {rounds} round{'s' * (rounds > 1)}. {versions}.",
        f"{host['cpus']} CPUs ({host['cpu']}), {host['memory_bytes'] / 2**30:.0f} GiB, "
        f"Linux {host['kernel']}, {host['file_system']}; load {host['load_before']} beforehand.",
    ]
    if report["quick"]:
        lines.append("This was a quick run, at a fraction of each size: its figures mean nothing.")
    return "\n".join(lines + [f"Failed, and left out: {each}." for each in report["failures"]])


def _cells(row):
    ratios, target = row["round_ratios"], ""
    if row["at_most"] or row["at_least"]:
        target = f"at most {row['at_most']}" if row["at_most"] else f"at least {row['at_least']}"
    return [
        row["title"],
        *(_amount(row["medians"].get(name), row["unit"]) for name in NAMES),
        _amount(row["ratio"]),
        f"{_amount(min(ratios))} to {_amount(max(ratios))}" if len(ratios) > 1 else "",
        target,
        {True: "yes", False: "**no**", None: ""}[row["holds"]],
    ]


def _amount(figure, unit=""):
    """Format a figure to three significant digits."""
    if figure is None:
        return ""
    rounded = float(f"{figure:.3g}")
    return f"{rounded:,g} {unit}".strip()


def _median(figures):
    taken = [figure for figure in figures if figure is not None]
    return statistics.median(taken) if taken else None


def _ratio(roost, ray):
    return roost / ray if roost is not None and ray else None


def _file_system(folder):
    mounts = (m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint))
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
