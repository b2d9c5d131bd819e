"""The built-in studies: which arms run on which tasks, and which figures the report draws for them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from experiments.scripts import PROJECT, Flags

# The paper's step budgets.
BUDGETS = {"offline_steps": 1_000_000, "distill_steps": 100_000, "online_steps": 300_000}


@dataclass(frozen=True)
class Arm:
    """One method with one choice of flags: a column of a table."""

    name: str
    script: str
    """The name of a module beside the `experiments` package, or a file's path."""
    flags: Flags = field(default_factory=dict)
    """Keyed by the field names of `Args`. Step counts are those of --scale 1."""
    offline: str | None = None
    """The script whose offline run this arm branches from. None: the arm pre-trains within its own run."""
    tasks: tuple[str, ...] = ()
    """The names of the only tasks that it runs on. Empty: all."""
    seeds: tuple[int, ...] = ()
    """Overrides the task's and the study's seeds."""


@dataclass(frozen=True)
class Task:
    """A task with the data and the flags that all arms use on it."""

    name: str
    env: str | None
    """None: the environment is the one that the Minari dataset specifies."""
    dataset: str | None = None
    flags: Flags = field(default_factory=dict)
    seeds: tuple[int, ...] = ()
    """Overrides the study's seeds."""
    generate: bool = False
    """Whether `python -m d4rl_lite generate` makes the dataset, if the file is missing."""
    reference_returns: tuple[float, float] | None = None
    """The returns of a random and of an expert policy, with which the report normalises raw returns."""


@dataclass(frozen=True)
class Figure:
    name: str
    kind: str
    """The kind of plot, a key of the report's table of figure kinds."""
    arms: list[Arm] | None = None
    """None: all arms of the study."""
    sweep: bool = False
    """Whether the variants of a method are in order, and drawn as shades of one colour."""


@dataclass(frozen=True)
class Study:
    title: str
    tasks: list[str]
    arms: list[Arm]
    figures: list[Figure] = field(default_factory=list)
    seeds: int | tuple[int, ...] = 5
    """A seed count, for seeds 0 to count - 1, or the seeds themselves."""
    subtotals: dict[str, list[str]] = field(default_factory=dict)
    task_definitions: dict[str, Task] = field(default_factory=dict)
    """By task name. A name of `tasks` that is absent here is an environment id."""
    dataset: str | None = None
    """The default dataset of the tasks."""
    flags: Flags = field(default_factory=dict)
    """Applied to every arm whose script defines them."""
    file: Path | None = None
    """The study file's path. None for a built-in study."""

    def get_task(self, name: str) -> Task:
        return self.task_definitions.get(name, Task(name, name))


def make_iql_arm(name: str, **flags: Any) -> Arm:
    return Arm(name, "iql_refit", flags, offline="iql_refit")


def make_freeze_ratio_arm(ratio: float) -> Arm:
    return REFIT if ratio == 0.5 else make_iql_arm(f"IQL + REFIT, ρ = {ratio:g}", freeze_ratio=ratio)


def make_keep_frozen_arm(ratio: float) -> Arm:
    return make_iql_arm(
        f"IQL + REFIT, ρ = {ratio:g}, kept frozen", **make_freeze_ratio_arm(ratio).flags, keep_frozen=True
    )


def make_distill_budget_arm(factor: float) -> Arm:
    steps = round(factor * BUDGETS["distill_steps"])
    return REFIT if factor == 1 else make_iql_arm(f"IQL + REFIT, distill ×{factor:g}", distill_steps=steps)


def make_offline_budget_arm(factor: float, arm: Arm) -> Arm:
    steps = round(factor * BUDGETS["offline_steps"])
    return make_iql_arm(
        f"{arm.name}, offline ×{factor:g}", **arm.flags, offline_steps=steps, online_steps=SWEEP_ONLINE_STEPS
    )


ANTMAZE = [f"antmaze-{maze}-{data}-v2" for maze in ("medium", "large") for data in ("play", "diverse")]
MUJOCO = [
    f"{robot}-{data}-v2"
    for data in ("random", "medium", "medium-replay")
    for robot in ("halfcheetah", "hopper", "walker2d")
]
OGBENCH = ["cube-single-play", "puzzle-3x3-play", "scene-play"]
ALL_TASKS = ANTMAZE + MUJOCO + OGBENCH
FOUR_TASKS = ["halfcheetah-medium-v2", "halfcheetah-random-v2", *ANTMAZE[:2]]
SIX_TASKS = [*FOUR_TASKS[:2], "walker2d-medium-replay-v2", "hopper-medium-replay-v2", *FOUR_TASKS[2:]]

IQL = make_iql_arm("IQL", refit=False)
REFIT = make_iql_arm("IQL + REFIT")
RESET = make_iql_arm("IQL + Reset", distill_steps=0)
OPT = Arm("IQL + OPT", "iql_opt", offline="iql_refit")
CALQL = Arm("Cal-QL", "calql_refit", {"refit": False}, offline="calql_refit")
CALQL_REFIT = Arm("Cal-QL + REFIT", "calql_refit", offline="calql_refit")
PARS = Arm("Cal-QL + PARS", "calql_pars", offline="calql_pars")
WSRL = Arm("WSRL", "calql_wsrl", offline="calql_wsrl")
WSRL_REFIT = Arm("WSRL + REFIT", "calql_wsrl", {"refit": True}, offline="calql_wsrl")
# The authors' settings for the locomotion tasks. Those for AntMaze differ.
RLPD_FLAGS = {
    "offline_steps": 0,
    "offline_share": 0.5,
    "actor_layer_norm": False,
    "critic_updates": 20,
    "actor_batches": 1,
    "actor_q": "mean",
    "backup_entropy": True,
    "target_entropy_scale": 0.5,
    "actor_lr": 3e-4,
    "alpha_lr": 3e-4,
}
RLPD = Arm("RLPD", "calql_wsrl", RLPD_FLAGS)

# The sweep over offline budgets of Figures 2 and 8.
SWEEP_FACTORS = (0.25, 0.5, 1, 2)
SWEEP_ONLINE_STEPS = 1_000_000
SWEEP_IQL = [make_offline_budget_arm(factor, IQL) for factor in SWEEP_FACTORS]
SWEEP_REFIT = [make_offline_budget_arm(factor, REFIT) for factor in SWEEP_FACTORS]

STUDIES = {
    "table1": Study(
        "REFIT against its backbones, OPT and PARS",
        ALL_TASKS,
        [IQL, OPT, REFIT, CALQL, PARS, CALQL_REFIT],
        [
            Figure("figure4", "score", [IQL, OPT, REFIT]),
            Figure("figure5", "fau", [IQL, REFIT]),
            Figure("figure9", "wall-clock", [IQL, REFIT]),
            Figure("figure13", "weight-norm", [IQL, REFIT]),
            Figure("figure14", "srank", [IQL, REFIT]),
        ],
        subtotals={"AntMaze total": ANTMAZE, "MuJoCo total": MUJOCO, "OGBench total": OGBENCH},
    ),
    "table2": Study(
        "Reset, distillation and freezing",
        SIX_TASKS,
        [IQL, RESET, make_freeze_ratio_arm(0), REFIT],
        [Figure("figure10", "score", [IQL, RESET, REFIT])],
    ),
    "table3": Study(
        "The freeze ratio", FOUR_TASKS, [make_freeze_ratio_arm(ratio) for ratio in (0, 0.25, 0.5, 0.75, 1)]
    ),
    "table5": Study(
        "REFIT against CPR",
        SIX_TASKS,
        [
            IQL,
            Arm("IQL + CPR", "iql_cpr", offline="iql_refit"),
            REFIT,
            CALQL,
            Arm("Cal-QL + CPR", "calql_cpr", offline="calql_refit"),
            CALQL_REFIT,
        ],
    ),
    "table6": Study(
        "The distillation loss",
        FOUR_TASKS,
        [
            make_iql_arm("IQL + REFIT, forward KL", distill_loss="forward-kl"),
            make_iql_arm("IQL + REFIT, reverse KL", distill_loss="reverse-kl"),
            REFIT,
        ],
    ),
    "table7": Study(
        "Copying the standard deviation",
        FOUR_TASKS,
        [
            REFIT,
            make_iql_arm("IQL + REFIT, std copied", copy_std=True),
        ],
    ),
    "figure2": Study(
        "The offline budget",
        ["antmaze-medium-play-v2"],
        SWEEP_IQL + SWEEP_REFIT,
        [
            Figure("figure2a-score", "score", SWEEP_IQL, sweep=True),
            Figure("figure2a-fau", "fau", SWEEP_IQL, sweep=True),
            Figure("figure2b", "fau-gain", SWEEP_IQL, sweep=True),
            Figure("figure8a", "bars", [arm for pair in zip(SWEEP_IQL, SWEEP_REFIT) for arm in pair], sweep=True),
            Figure("figure8b", "online-score", sweep=True),
            Figure("figure8c", "online-fau", sweep=True),
        ],
        seeds=20,
    ),
    "figure6": Study(
        "The distillation target",
        FOUR_TASKS,
        [
            REFIT,
            make_iql_arm("IQL + REFIT, critic distilled", distill_target="critic"),
            make_iql_arm("IQL + REFIT, both distilled", distill_target="full"),
        ],
        [Figure("figure6", "score")],
    ),
    "figure7": Study(
        "The distillation budget",
        FOUR_TASKS,
        [RESET, *(make_distill_budget_arm(factor) for factor in (0.1, 0.5, 1, 2, 5))],
        [Figure("figure7", "bars", sweep=True)],
    ),
    "figure11": Study(
        "Freezing offline instead of a fresh student",
        FOUR_TASKS,
        [REFIT, Arm("IQL, frozen offline", "iql_refit", {"freeze_offline": True})],
        [Figure("figure11", "bars")],
    ),
    "figure12": Study(
        "Keeping the mask online",
        FOUR_TASKS,
        [
            arm
            for ratio in (0.1, 0.3, 0.5, 0.7, 0.9)
            for arm in (make_freeze_ratio_arm(ratio), make_keep_frozen_arm(ratio))
        ],
        [Figure("figure12", "drop", sweep=True)],
    ),
    "combined": Study(
        "OPT and PARS with REFIT (not in the paper)",
        SIX_TASKS,
        [
            OPT,
            Arm("IQL + OPT + REFIT", "iql_opt", {"refit": True}, offline="iql_refit"),
            REFIT,
            PARS,
            Arm("Cal-QL + PARS + REFIT", "calql_pars", {"refit": True}, offline="calql_pars"),
            CALQL_REFIT,
        ],
        [Figure("combined", "score")],
    ),
    "fair-baseline": Study(
        "The baseline's online learning rate and exploration (not in the paper)",
        SIX_TASKS,
        [
            make_iql_arm("IQL, online actor rate 0", refit=False, online_actor_lr=0),
            make_iql_arm("IQL, online actor rate 3e-5", refit=False, online_actor_lr=3e-5),
            IQL,
            make_iql_arm("IQL, std reset", refit=False, reset_std=True),
            REFIT,
        ],
        [Figure("fair-baseline", "score")],
    ),
    "baselines": Study(
        "IQL, Cal-QL, WSRL and RLPD, with REFIT (not in the paper)",
        [task for task in SIX_TASKS if task in MUJOCO],
        [IQL, REFIT, CALQL, CALQL_REFIT, WSRL, WSRL_REFIT, RLPD],
        [Figure("baselines", "score")],
    ),
}

ARMS = {arm.name: arm for study in STUDIES.values() for arm in study.arms}
# For each project script, the script whose offline run it branches from unless a study file says otherwise.
DEFAULT_PARENT_SCRIPTS = {arm.script: arm.offline for arm in ARMS.values() if arm.script in PROJECT and arm.offline}
