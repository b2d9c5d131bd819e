"""Write format-1.tar.xz into the working directory. Runs only on release 0.1.0 (40828b7): see README.md here."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from tiny_runs import crash, run, stop

REFIT_POINTS = {"offline": ("offline", 7), "distill": ("distill", 1), "online": ("online", 13)}
CPR_POINTS = {"offline": ("offline", 7), "online": ("online", 13), "revival": ("revival", 7)}
INTERRUPT_POINTS = {
    "iql_refit": REFIT_POINTS,
    "calql_refit": REFIT_POINTS,
    "iql_opt": {
        "offline": ("offline", 7),
        "collect": ("online", 4),
        "pretrain": ("pretrain", 1),
        "online": ("online", 13),
    },
    "calql_pars": {"offline": ("offline", 7), "online": ("online", 13)},
    "iql_cpr": CPR_POINTS,
    "calql_cpr": CPR_POINTS,
}


def strip_metadata(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


with tempfile.TemporaryDirectory() as temporary_directory:
    root = Path(temporary_directory)
    for script, points in INTERRUPT_POINTS.items():
        for name, (phase, step) in points.items():
            stop(script, root / script / name, phase, step)
        run(script, root / script / "finished")
        run(script, root / script / "shorter", online_steps=17)
    crash("iql_refit", root / "iql_refit" / "killed", "online", 16)
    stop("iql_refit", root / "iql_refit" / "two-seeds", "online", 13, seed=(0, 1), refit=False)
    shutil.copytree(root / "iql_refit" / "two-seeds", root / "iql_refit" / "two-seeds-finished")
    run("iql_refit", root / "iql_refit" / "two-seeds-finished", seed=(0, 1), refit=False)

    with tarfile.open("format-1.tar.xz", "w:xz") as archive:
        for path in sorted(root.rglob("*.*")):
            if path.name != ".lock":
                archive.add(path, path.relative_to(root), filter=strip_metadata)
