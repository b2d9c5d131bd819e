"""Evaluate a saved policy, and record a video of it: `python -m experiments.evaluate RUN_DIR`."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import tyro

from experiments.agent import SavedAgent
from experiments.errors import UsageError, require
from experiments.saved import find_seed_directories, load_agent


@dataclasses.dataclass(frozen=True)
class Args:
    """Evaluate a run's saved policy, and print its score. Only --restore-policy writes to the run directory."""

    run_dir: tyro.conf.Positional[Path]
    """a run directory, or one seed's directory"""
    seed: int | None = None
    """the trained seed to evaluate; else every seed"""
    episodes: int | None = None
    """the number of episodes; else the run's --final-episodes, which reproduces its logged score"""
    episode_seed: int | None = None
    """the seed of the episodes' initial states; else the trained seed, as in the run"""
    offline: bool = False
    """use the policy at the end of the offline phase, not the latest"""
    phase: str | None = None
    """with --step, use the snapshot that --snapshot-every saved in this phase"""
    step: int | None = None
    """the snapshot's step in --phase"""
    video: Path | None = None
    """also record an episode of the first seed, as an .mp4 or a .gif"""
    video_seconds: float | None = None
    """the video's maximum duration; at most 600, or 30 for a GIF"""
    video_width: int | None = None
    """scale the video to this width in pixels"""
    restore_policy: bool = False
    """instead of evaluating, write each seed's missing policy.npz from its checkpoint"""
    script: str | None = None
    """the file of an edited copy of a script, if that wrote the run"""
    env: str | None = None
    """the environment id, if it imports a module, as `module:Id` does"""
    dataset: str | None = None
    """the data file, for a run of format 1 with --normalize-observations"""


def check_options(args: Args) -> None:
    has_video_options = args.video_seconds is not None or args.video_width is not None
    require(args.video or not has_video_options, "--video-seconds and --video-width need --video.")
    evaluation_options = args.phase, args.step, args.video, args.episodes, args.episode_seed
    has_evaluation_options = args.offline or any(value is not None for value in evaluation_options)
    require(
        not (args.restore_policy and has_evaluation_options),
        "--restore-policy uses the latest checkpoint and does not evaluate. "
        "It takes only --seed, --script, --env and --dataset.",
    )


def load_seed(args: Args, directory: Path) -> SavedAgent:
    options = {name: getattr(args, name) for name in ("offline", "phase", "step", "script", "env", "dataset")}
    return load_agent(directory, **options)


def restore_policies(args: Args, directories: list[Path]) -> None:
    for directory in directories:
        path = directory / "policy.npz"
        if path.exists():  # A running job may have written a later one than the checkpoint that would be read.
            print(f"{path} already exists.")
        else:
            load_seed(args, directory).save_policy(path)
            print(f"Wrote {path}.")


def format_metrics(metrics: dict[str, float]) -> str:
    names = [name for name in ("eval/return", "eval/length", "eval/success") if name in metrics]
    details = ", ".join(f"{name.removeprefix('eval/')} {metrics[name]:.6g}" for name in names)
    score = f"{metrics['eval/score']:.6g} ± {metrics['eval/score_std']:.3g}"
    return f"score {score} over {metrics['eval/episodes']} episodes ({details})."


def evaluate_seeds(args: Args, directories: list[Path]) -> None:
    scores: list[float] = []
    for directory in directories:
        agent = load_seed(args, directory)
        episode_count = agent.resolve_episode_count(args.episodes)
        if args.video and not scores:  # First, so that a missing renderer is reported before a long evaluation.
            duration = agent.film(args.video, args.video_seconds, args.video_width, args.episode_seed)
            print(f"Wrote {args.video}: {duration:.1f} s of seed {agent.seed}.", flush=True)
        metrics = agent.evaluate(episode_count, args.episode_seed)
        scores.append(metrics["eval/score"])

        line, record = f"Seed {agent.seed}: {format_metrics(metrics)}", agent.logged_record
        if "eval/score" in record:
            line += f" The run logged {record['eval/score']:.6g} over {record['eval/episodes']:.0f}."
        elif not record and args.step is None:
            line += " The run is unfinished: this is its latest checkpoint."
        print(line, flush=True)
    if len(scores) > 1:
        print(f"Mean of {len(scores)} seeds: {np.mean(scores):.6g} ± {np.std(scores, ddof=1):.3g}")


def main(args: Args) -> None:
    check_options(args)
    directories = find_seed_directories(args.run_dir.expanduser(), args.seed)
    if args.restore_policy:
        restore_policies(args, directories)
    else:
        evaluate_seeds(args, directories)


def cli() -> None:
    try:
        main(tyro.cli(Args, prog="python -m experiments.evaluate"))
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    cli()
