"""How much memory a call may use."""

import contextlib
import math
import re
import sys
from functools import cache
from numbers import Real
from pathlib import Path

from factorgraphs.errors import ModelError, TooLarge

ALWAYS_FITS = 16 << 20
"""Bytes that need no look at the machine."""

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def parse_bytes(size: float | str | None) -> float | None:
    """A `max_memory` option, such as `2e9`, `"2 GB"` or `"512MiB"`, in bytes."""
    if size is None:
        return None
    amount = math.nan
    if isinstance(size, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", size.lower()):
            power = "kmgt".index(match[2]) + 1 if match[2] else 0
            amount = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(size, Real):
        amount = float(size)
    if not amount > 0:
        raise ModelError(f"max_memory must be a positive number of bytes or text like '2GB', not {size!r}.")
    return amount


def format_bytes(size: float) -> str:
    if size > 1e300:
        return "over 1e+300 B"
    for unit in _UNITS:
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size * 1000 ** len(_UNITS):.1e} B"


def allowance(max_memory: float | None, needed: float = math.inf) -> float:
    """The user's limit, or else half of what the process may use."""
    if max_memory is not None:
        return max_memory
    return ALWAYS_FITS if needed <= ALWAYS_FITS else min(_machine_memory(), _address_space()) / 2


def require(needed: float, what: str) -> None:
    """Refuse, before allocating, something that would not fit in the default allowance."""
    allowed = allowance(None, needed)
    if needed > allowed:
        raise TooLarge(
            f"{what} would take {format_bytes(needed)}, and the limit is {format_bytes(allowed)}.",
            needed,
            allowed,
        )


@cache
def _machine_memory() -> float:
    """Physical memory, or the tightest limit of a control group that holds this process."""
    import psutil

    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _address_space() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=math.inf)
