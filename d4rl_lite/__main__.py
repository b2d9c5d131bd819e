"""Download a benchmark's files ahead of time, generate data, or validate a dataset."""

import argparse
import json
import sys
from typing import Any

from d4rl_lite import TASKS, DatasetError, get_time_limit, pointmaze
from d4rl_lite.cache.downloads import OGBENCH_CACHE_DIRECTORY, fetch_dataset
from d4rl_lite.generation import MAX_EPISODE_COUNT
from d4rl_lite.ogbench.generate import PUBLISHED_EPISODE_COUNT, generate_dataset
from d4rl_lite.ogbench.tasks import PAPER_NAMES, find_ogbench_task
from d4rl_lite.registry import check_task_supported, suggest_task
from d4rl_lite.summary import summarize_dataset


def run_fetch(args: argparse.Namespace) -> None:
    for name in args.names:  # A misspelt name fails before the first download, not after it.
        if get_time_limit(name) is None:
            check_task_supported(name)
            hint = suggest_task(name, [*TASKS, *PAPER_NAMES])
            raise DatasetError(f"{name!r} is not one of D4RL's or OGBench's tasks. {hint}")
    for name in args.names:
        print(fetch_dataset(name))


def run_generate(args: argparse.Namespace) -> None:
    if args.name in pointmaze.MAZE_NAMES:
        episode_count = pointmaze.DEFAULT_EPISODE_COUNT if args.episodes is None else args.episodes
        success_count = pointmaze.generate_dataset(args.name, args.file, episode_count, args.seed)
        print(f"Wrote {args.file}. {success_count:,} of {episode_count:,} episodes reached the goal.")
        return
    episode_count = PUBLISHED_EPISODE_COUNT if args.episodes is None else args.episodes
    metadata = generate_dataset(args.name, args.file, episode_count, args.seed, args.workers)
    print(f"Wrote {args.file}. The oracles solved {metadata['solved']:,} of {metadata['subtasks']:,} subtasks.")


def run_check(args: argparse.Namespace) -> None:
    for label, value in summarize_dataset(args.source, args.env, args.env_kwargs).items():
        print(f"{label + ':':<17} {value}")


def parse_task_name(text: str) -> str:
    """Also accept the name of an OGBench file, such as scene-play-v0."""
    task = find_ogbench_task(text.removesuffix("-v0"))
    return task.short_name if task else text


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('not a JSON object, such as {"g": 1.6}')
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m d4rl_lite", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser(
        "fetch",
        help="download tasks' files, and print their paths",
        description=f"D4RL's cache: $D4RL_DATASET_DIR, else ~/.d4rl/datasets; OGBench's: {OGBENCH_CACHE_DIRECTORY}.",
        epilog="\n  ".join(["tasks:", *TASKS, *PAPER_NAMES, "and OGBench's others, such as antmaze-large-navigate"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("names", nargs="+", type=parse_task_name, metavar="NAME", help="a task from the list below")
    command.set_defaults(run=run_fetch)

    command = commands.add_parser(
        "generate",
        help="generate data with scripted controllers, with no download",
        description="The transitions are not those of a published file. Give the file to --dataset.",
    )
    command.add_argument(
        "name", type=parse_task_name, metavar="NAME", help=", ".join(PAPER_NAMES + pointmaze.MAZE_NAMES)
    )
    command.add_argument("file", metavar="FILE", help="an .npz file that does not exist yet")
    command.add_argument(
        "--episodes",
        type=int,
        help=f"at most {MAX_EPISODE_COUNT:,} (default: {PUBLISHED_EPISODE_COUNT:,}, as in OGBench's published files; "
        f"{pointmaze.DEFAULT_EPISODE_COUNT} for a maze)",
    )
    command.add_argument("--seed", type=int, default=0, help="(default: 0)")
    command.add_argument(
        "--workers", type=int, help="OGBench's processes; any number gives the same file (default: one per core)"
    )
    command.set_defaults(run=run_generate)

    command = commands.add_parser("check", help="validate a dataset and print its summary")
    command.add_argument("source", metavar="FILE", help="an .hdf5, .h5 or .npz file, minari:ID, or a task")
    command.add_argument(
        "--env",
        metavar="NAME",
        help="also validate the data against this environment; needed for a file in OGBench's layout to get rewards",
    )
    command.add_argument(
        "--env-kwargs", type=parse_json_object, metavar="JSON", help="the environment's keyword arguments"
    )
    command.set_defaults(run=run_check)
    return parser


def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    try:
        args.run(args)
    except DatasetError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
