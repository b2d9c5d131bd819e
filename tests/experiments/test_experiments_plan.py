"""The launcher's plans for the real scripts. Nothing is run."""

import itertools
import json
import re
import shlex
from collections import defaultdict
from fractions import Fraction
from pathlib import Path

import pytest
import tyro

from experiments import scripts
from experiments.errors import UsageError
from experiments.launcher.cells import Options
from experiments.launcher.manifest import write_manifest
from experiments.launcher.planning import plan_studies
from experiments.launcher.study_file import read_study
from experiments.studies import BUDGETS, STUDIES
from toy_study import get_dry_run_commands, get_option_value, run_launcher

# For each launch and task, the directories in the dry run of release 0.2.0.
RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released_directories.json").read_text(encoding="utf-8"))


def plan_built_in(*names, task="halfcheetah-random-v2", **options):
    return plan_studies([STUDIES[name] for name in names], Options(Path("/runs"), (task,), **{"seeds": (0,)} | options))


def plan_arms(directory, *arms, script="iql_refit"):
    """Return the arm jobs of a study file that has an arm for each string of flags."""
    tables = [f'[[arms]]\nname = "{n}"\nscript = "{script}"\nflags = {{ {flags} }}' for n, flags in enumerate(arms)]
    (directory / "study.toml").write_text("\n".join(['tasks = ["hopper-medium-v2"]', *tables]))
    return [job for job in plan_studies([read_study(directory / "study.toml")], Options(directory)) if job.is_arm]


def get_directory_names(capsys, line, runs_dir):
    names = defaultdict(set)
    for command in get_dry_run_commands(capsys, *shlex.split(line), "--runs-dir", runs_dir):
        directory = Path(get_option_value("--run-dir", command))
        names[directory.parent.name].add(directory.name)
    return {task: " ".join(sorted(names[task])) for task in names}


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line[:20])
def test_directory_names_are_those_of_release_0_2_0(tmp_path, capsys, line):
    assert get_directory_names(capsys, line, tmp_path) == RELEASED[line]


def test_dry_run_prints_the_commands_and_what_branching_saves(tmp_path, capsys):
    run_launcher("table2", "--runs-dir", tmp_path / "runs", "--tasks", "hopper-medium-v2", "--seeds", 3, 4, "--dry-run")
    summary, *commands = capsys.readouterr().out.splitlines()
    # For each seed: one offline run of 1M in place of four, two distillations of 100k, four online runs of 300k.
    assert "5 commands and 4,800,000 updates in all. Branching saves 6,000,000 of 10,800,000." in summary
    parent, *arms = map(shlex.split, commands)
    assert parent[2:-4] == ["--env=hopper-medium-v2", "--online-steps=0", "--no-refit"]
    assert all(parent[-4].replace("--run-dir", "--from-offline") in arm for arm in arms)
    assert not (tmp_path / "runs").exists()


def test_studies_share_the_runs_they_have_in_common():
    table2, table3 = ({job.directory for job in plan_built_in(name)} for name in ("table2", "table3"))
    assert len(table2 & table3) == 3  # The offline run, and the freeze ratios 0 and 0.5.
    assert [len(plan_built_in("table2", "table3")), len(table2 | table3)] == [8, 8]


def test_no_seed_is_trained_twice_when_studies_have_different_seeds():
    jobs = plan_built_in("table7", "figure2", seeds=(), seeds_per_job=3)
    trained = [(job.directory, seed) for job in jobs for seed in job.seeds]
    assert len(trained) == len(set(trained)) == 2 * 5 + 12 * 20


def test_longer_offline_runs_continue_shorter_ones():
    offline = [job for job in plan_built_in("figure2") if not job.is_arm]
    assert [job.count_updates() for job in offline] == [250_000, 250_000, 500_000, 1_000_000]
    assert offline[2].directory == plan_built_in("table7")[0].directory


def test_cosine_run_is_not_continued_to_a_longer_offline_budget():
    offline = [job for job in plan_built_in("figure2", settings={"actor_schedule": ["cosine"]}) if not job.is_arm]
    assert [job.count_updates() for job in offline] == [250_000, 500_000, 1_000_000, 2_000_000]
    assert not any(job.parent for job in offline)


@pytest.mark.parametrize(
    "flags",
    ["critic-layer-norm = true", "critic-layers = 3", 'actor-schedule = "cosine"', "expectile = 0.8"]
    + ["freeze-offline = true", "env-kwargs = { ctrl_cost_weight = 0 }"],
)
def test_arm_that_pre_trains_differently_gets_its_own_offline_run(tmp_path, flags):
    plain, changed, sibling = plan_arms(tmp_path, "", flags, f"{flags}, reset-std = true")
    assert plain.parent.directory != changed.parent.directory and changed.parent is sibling.parent
    name = flags.partition(" ")[0].replace("-", "_")
    assert changed.parent.flags[name] == changed.flags[name] and changed.parent.parent is None


def test_arms_that_differ_only_online_share_the_offline_run_of_the_built_in_studies(tmp_path):
    arms = "refit = false", "updates-per-step = 4, offline-share = 0", "expectile = 0.7, eval-every = 7"
    jobs = plan_arms(tmp_path, *arms) + plan_arms(tmp_path, "inner-lr = 0.1", script="iql_opt")
    assert {job.parent.directory.name for job in jobs} == {
        plan_built_in("table7", task="hopper-medium-v2")[0].directory.name
    }


def test_copy_of_a_script_pre_trains_by_itself_unless_the_study_says_otherwise(tmp_path):
    source = scripts.resolve_path("iql_refit").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(source.replace("    reset_std:", "    novelty: float = 0.0\n    reset_std:", 1))
    assert plan_arms(tmp_path, "", script="mine.py")[0].parent.script.name == "mine"
    jobs = plan_arms(tmp_path, "", "novelty = 1", script='mine.py"\noffline = "iql_refit')
    assert [job.parent.script.name for job in jobs] == ["iql_refit", "mine"]
    with pytest.raises(UsageError, match="cannot branch from calql_refit.py"):
        plan_arms(tmp_path, "", script='mine.py"\noffline = "calql_refit')


def test_sweep_of_a_built_in_study_is_recorded_as_a_study_of_its_own(tmp_path):
    write_manifest("table7", STUDIES["table7"], Options(tmp_path, settings={"actor_lr": ["1e-4", "1e-3"]}))
    (manifest,) = [json.loads(path.read_text(encoding="utf-8")) for path in tmp_path.glob("studies/*")]
    assert (manifest["name"], manifest["built_in"], len(manifest["arms"])) == ("table7-sweep", False, 4)
    assert len({cell["folder"] for cell in manifest["cells"]}) == 4 * 4


def test_scale_reaches_the_schedules_of_opt_and_cpr():
    flags = {
        job.script.name: job.flags for job in plan_built_in("table1", "table5", scale=Fraction(1, 10)) if job.is_arm
    }
    assert [flags["iql_opt"][f"{name}_steps"] for name in ("collect", "pretrain", "kappa")] == [2500, 5000, 15_000]
    assert [flags["calql_cpr"][name] for name in ("warmup_steps", "reset_every")] == [1000, 1000]


def test_every_command_of_every_study_parses_to_the_planned_flags():
    options = Options(Path("/runs")), Options(Path("/runs"), scale=Fraction(1, 1000))
    jobs = [job for each in options for job in plan_studies(list(STUDIES.values()), each)]
    # Commands that differ only in their task, directories and seeds are parsed identically.
    varying = re.compile(r"--(env|run-dir|from-offline)=|\d")
    distinct_jobs = {tuple(itertools.filterfalse(varying.match, job.command)): job for job in jobs}
    for job in distinct_jobs.values():
        parsed = vars(tyro.cli(job.script.module.Args, args=job.command[2:]))
        location_flags = {
            "seed": job.seeds,
            "run_dir": str(job.directory),
            "from_offline": job.parent and str(job.parent.directory),
        }
        flags = job.script.get_defaults(parsed) | {name: value for name, value in parsed.items() if value is not None}
        assert flags.items() >= (job.flags | location_flags).items()


def test_set_reaches_the_scripts_that_have_the_flag(tmp_path, capsys):
    pairs = "lagrange=true", "normalize-observations=true", "reward-shift=-2", 'env-kwargs={"a":[1,2],"b":"c,d"}'
    line = "table5", "--runs-dir", tmp_path, "--tasks", "hopper-medium-v2", "--set", *pairs
    for _, script, *arguments in get_dry_run_commands(capsys, *line):
        parsed = tyro.cli(scripts.load_script(script).module.Args, args=arguments)
        assert (getattr(parsed, "lagrange", True), parsed.normalize_observations, parsed.reward_shift) == (1, 1, -2)
        assert json.loads(parsed.env_kwargs) == {"a": [1, 2], "b": "c,d"}


@pytest.mark.parametrize("name", scripts.PROJECT)
def test_default_budgets_match_the_paper(name):
    assert all(scripts.load_script(name).fields.get(flag, steps) == steps for flag, steps in BUDGETS.items())


UNEVEN_STUDY = """
seeds = 1

[[tasks]]
env = "puzzle-3x3-play"
dataset = "data/puzzle.npz"
generate = true
seeds = [0, 1, 2]

[[tasks]]
name = "light hopper"
env = "Hopper-v5"
dataset = "random"
flags = { env-kwargs = { ctrl_cost_weight = 0.0 } }

[[arms]]
name = "IQL + REFIT"
script = "iql_refit"

[[arms]]
name = "IQL + REFIT, cosine"
script = "iql_refit"
seeds = [0]
flags = { actor-schedule = "cosine" }

[[arms]]
name = "Cal-QL"
script = "calql_refit"
tasks = ["light hopper"]
flags = { refit = false, offline-steps = 100_000, online-steps = 30_000 }
"""


def test_study_with_per_task_seeds_and_per_arm_budgets_plans_each_run(tmp_path):
    (tmp_path / "uneven.toml").write_text(UNEVEN_STUDY, encoding="utf-8")
    jobs = plan_studies([read_study(tmp_path / "uneven.toml")], Options(tmp_path))
    assert [(job.task[:6], job.arm, job.seeds, job.parent.flags["offline_steps"]) for job in jobs if job.is_arm] == [
        ("puzzle", "IQL + REFIT", (0,), 1_000_000),
        ("puzzle", "IQL + REFIT, cosine", (0,), 1_000_000),
        ("puzzle", "IQL + REFIT", (1, 2), 1_000_000),
        ("Hopper", "IQL + REFIT", (0,), 1_000_000),
        ("Hopper", "IQL + REFIT, cosine", (0,), 1_000_000),
        ("Hopper", "Cal-QL", (0,), 100_000),
    ]
    assert len(jobs) == 12  # No two of them can share an offline run.


def test_baselines_runs_the_rlpd_command_of_the_script_docstring():
    *_, wsrl, wsrl_refit, rlpd = plan_built_in("baselines", task="halfcheetah-medium-v2")
    assert wsrl.parent is wsrl_refit.parent and wsrl.parent.script.name == "calql_wsrl" and rlpd.parent is None
    (arguments,) = re.findall(r"calql_wsrl.py (.*--offline-steps 0.*)", rlpd.script.module.__doc__.replace("\\\n", ""))
    documented_args = tyro.cli(rlpd.script.module.Args, args=arguments.split())
    launched_args = tyro.cli(rlpd.script.module.Args, args=rlpd.command[2:])
    assert vars(launched_args) | {"run_dir": None} == vars(documented_args)
