"""Reports the warnings and errors that runs store in config.json, since the scripts' own output goes to log files."""

import sys
from collections.abc import Iterable

from experiments.launcher.jobs import Job, read_configs

MAX_LISTED_JOBS = 20


class WarningPrinter:
    """Prints each distinct warning once per task."""

    def __init__(self) -> None:
        self.printed_lines: set[str] = set()

    def print_new_warnings(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for config in read_configs(job.get_seed_directory(seed) / "config.json" for seed in job.seeds):
                warnings = config.get("warnings")
                for warning in warnings if isinstance(warnings, list) else []:
                    line = f"Warning for {job.task}: {warning}"
                    if line not in self.printed_lines:
                        self.printed_lines.add(line)
                        print(line, file=sys.stderr, flush=True)


def format_job_list(jobs: list[Job]) -> str:
    """Format the first MAX_LISTED_JOBS of `jobs` as indented lines, followed by every diverged seed of all of them."""
    lines = [str(job) for job in jobs[:MAX_LISTED_JOBS]]
    if len(jobs) > MAX_LISTED_JOBS:
        lines.append(f"and {len(jobs) - MAX_LISTED_JOBS} more")
    for job in jobs:
        lines += [f"Seed {run.seed} diverged, in {run.directory}: {run.error}" for run in job.read_runs() if run.error]
    return "".join(f"\n  {line}" for line in lines)
