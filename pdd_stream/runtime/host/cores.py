"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files that hold a quota and its period, under cgroups 2 and 1.
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def available_cores() -> int:
    """The cores that it may run on, or fewer if its container has time for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _quota(MEMBERSHIP, CGROUPS)))


@cache
def _quota(membership: Path, cgroups: Path) -> float:
    """The least quota, in cores, of the process's control group and of those around it."""
    least = math.inf
    for folder in _groups(membership, cgroups):
        for names in QUOTA_FILES:
            # Having no quota is spelt "max" or -1.
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    least = min(least, quota / period)
    return least


def _groups(membership: Path, cgroups: Path) -> list[Path]:
    folders = []
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                root = cgroups / "cpu" if controllers else cgroups
                folders += [root / one for one in (group, *group.parents)]
    return folders
