"""Write format-2.tar.xz into the working directory. Runs only on release 0.2.0 (f3e6aae): see README.md here."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from toy_habits import Unseeded

from tiny_runs import crash as run_until_crash
from tiny_runs import robot as patch_environment
from tiny_runs import run as run_script
from tiny_runs import stop as run_until_signal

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


def write_runs(script, output_directory, **flags):
    for name, (phase, step) in INTERRUPT_POINTS[script].items():
        run_until_signal(script, output_directory / name, phase, step, **flags)
    run_script(script, output_directory / "finished", **flags)
    run_script(script, output_directory / "shorter", online_steps=17, **flags)


with tempfile.TemporaryDirectory() as temporary_directory:
    root = Path(temporary_directory)
    for script in INTERRUPT_POINTS:
        write_runs(script, root / script)
        write_runs(script, root / f"{script}-normalized", normalize_observations=True)
    run_until_crash("iql_refit", root / "iql_refit" / "killed", "online", 16)
    run_until_signal("iql_refit", root / "iql_refit" / "two-seeds", "online", 13, seed=(0, 1), refit=False)
    shutil.copytree(root / "iql_refit" / "two-seeds", root / "iql_refit" / "two-seeds-finished")
    run_script("iql_refit", root / "iql_refit" / "two-seeds-finished", seed=(0, 1), refit=False)
    with patch_environment(Unseeded):
        run_until_signal("iql_refit", root / "iql_refit" / "unseeded", "distill", 1)

    with tarfile.open("format-2.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(root.rglob("*.*")):
            if path.name != ".lock":
                archive.add(path, path.relative_to(root), filter=strip_metadata)
