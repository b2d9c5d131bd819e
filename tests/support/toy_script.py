"""A script for the launcher's tests. It trains nothing, and appends each call to the file `calls` beside it.

Marker files beside it inject faults: `ENV-is-broken`, and `seed-N-diverges-PHASE`.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

SCRIPT_PATH = Path(__file__)


@dataclasses.dataclass(frozen=True)
class Args:
    env: str | None = None
    env_kwargs: str | None = None
    dataset: str | None = None
    seed: tuple[int, ...] = (0,)
    offline_steps: int = 10
    online_steps: int = 3
    final_episodes: int = 1
    refit: bool = True
    variant: int = 0
    ratio: float = 0.5
    rate: float | None = None
    online_rate: float | None = None
    sizes: tuple[int, ...] = (8,)
    note: str = ""
    run_dir: str | None = None
    from_offline: str | None = None
    resume_changed_code: bool = False


def default_flags(args):
    return vars(Args()) | {"rate": 0.1, "online_rate": 0.2 if args.rate is None else args.rate}


def used_flags(args):
    return vars(args).keys() - (set() if args.refit else {"ratio"})


def offline_flags(args):
    return {"env", "env_kwargs", "rate", "sizes"}


def record_call(args):
    names = "CUDA_VISIBLE_DEVICES", "PYTHON_CPU_COUNT", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"
    call = vars(args) | {name: os.environ.get(name) for name in names}
    call["script"] = SCRIPT_PATH.stem
    call["cores"] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    call["working_directory"] = os.getcwd()
    call["saved_budgets"] = [read_config(args.run_dir, seed).get("online_steps") for seed in args.seed]
    with SCRIPT_PATH.with_name("calls").open("a") as calls:
        calls.write(json.dumps(call) + "\n")


def read_config(directory, seed):
    path = Path(directory, f"seed-{seed}", "config.json")
    return json.loads(path.read_text()) if path.exists() else {}


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def save_and_exit(number, frame):
    SCRIPT_PATH.with_name("saved").touch()
    sys.exit(128 + number)


def build_config(args, seed):
    module, separator, _ = (args.env or "").partition(":")
    config = vars(args) | {"format": 3, "script": SCRIPT_PATH.stem, "env": args.env or args.dataset, "seed": seed}
    config |= {"script_sha256": hash_file(SCRIPT_PATH), "changed_flags": {}, "unused_flags": [], "parent": None}
    config["is_builtin"] = not separator
    config["files_sha256"] = {module: hash_file(f"{module}.py")} if separator else {}
    config["warnings"] = ["the data is from another robot"] if str(args.env).startswith("mismatched") else []
    phase = "online" if args.online_steps else "offline"
    diverges = SCRIPT_PATH.with_name(f"seed-{seed}-diverges-{phase}").exists()
    config["error"] = f"the loss is NaN at {phase} step 1" if diverges else None
    if args.from_offline:
        parent = read_config(args.from_offline, seed)
        if not parent or parent["error"]:
            sys.exit("error: the parent has not finished this seed")
        config["parent"] = {key: parent[key] for key in ("script", "script_sha256")}
    return config


def main(args):
    signal.signal(signal.SIGTERM, save_and_exit)
    record_call(args)
    if SCRIPT_PATH.with_name(f"{args.env}-is-broken").exists():
        sys.exit("error: the simulator is broken")
    configs = [build_config(args, seed) for seed in args.seed]
    for config in configs:
        saved_config = read_config(args.run_dir, config["seed"])
        if saved_config and saved_config["files_sha256"] != config["files_sha256"] and not args.resume_changed_code:
            sys.exit("error: the task's code has changed")
        directory = Path(args.run_dir, f"seed-{config['seed']}")
        directory.mkdir(parents=True, exist_ok=True)
        if not saved_config or args.online_steps != saved_config["online_steps"] or saved_config["error"]:
            (directory / "config.json").write_text(json.dumps(config))
    # "endless" runs until it is signalled, and "concurrent" until a second command has started.
    while str(args.env).endswith("endless") or (args.env == "concurrent" and count_calls() < 2):
        time.sleep(0.01)
    for config in configs:
        record = {"phase": "online", "step": args.online_steps, "eval/score": 1}
        text = "" if config["error"] else json.dumps(record) + "\n"
        Path(args.run_dir, f"seed-{config['seed']}", "metrics.jsonl").write_text(text)
    if any(config["error"] for config in configs):
        sys.exit("error: a seed has diverged")


def count_calls():
    return SCRIPT_PATH.with_name("calls").read_text().count("\n")


def parse_args():
    """Parse the arguments as tyro would. Importing tyro would take most of this script's run time."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in vars(Args()).items():
        option = f"--{name.replace('_', '-')}"
        if isinstance(default, bool):
            parser.add_argument(option, default=default, action=argparse.BooleanOptionalAction)
        elif isinstance(default, tuple):
            parser.add_argument(option, default=default, type=int, nargs="*")
        elif default is None:
            parser.add_argument(option, type=float if name.endswith("rate") else str)
        else:
            parser.add_argument(option, default=default, type=type(default))
    return Args(**vars(parser.parse_args()))


if __name__ == "__main__":
    main(parse_args())
