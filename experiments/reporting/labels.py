"""Format step counts, flags and names as labels and file names."""

import hashlib
import re

from experiments.scripts import Flags

SHORT_FLAG_NAMES = {"freeze_ratio": "ρ", "distill_steps": "distill"}


def format_count(count: float) -> str:
    """Format 250000 as "250k". The result is never rounded, because different budgets need different labels."""
    for unit, suffix in (10**6, "M"), (10**3, "k"):
        if abs(count) >= unit and count % (unit // 100) == 0:
            return f"{count / unit:.12g}{suffix}"
    return f"{count:.12g}"


def join_labels(*labels: str, separator: str = "; ") -> str:
    """Join the distinct, non-empty labels."""
    return separator.join(dict.fromkeys(label for label in labels if label))


def format_flags(flags: Flags) -> str:
    return ", ".join(
        f"{SHORT_FLAG_NAMES.get(name, name)} = {format_count(value) if type(value) in (int, float) else value}"
        for name, value in sorted(flags.items())
    )


def shorten_task_name(name: str) -> str:
    return name.removesuffix("-singletask-task1-v0")


def make_file_name(readable_text: str, unique_key: str) -> str:
    """Return a portable file name made of `readable_text` and a hash of `unique_key`."""
    slug = "-".join(re.findall(r"[a-z0-9._]+", readable_text.lower()))[:80].strip("-.")
    return f"{slug}-{hashlib.sha256(unique_key.encode()).hexdigest()[:6]}".lstrip("-")
