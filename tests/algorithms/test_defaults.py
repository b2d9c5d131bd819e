"""The default of every hyperparameter, and those that depend on the task."""

import numpy as np
import pytest

import calql_cpr
import calql_pars
import calql_refit
import iql_cpr
import iql_opt
import iql_refit
import reference_harness as harness

SHARED = {"offline_steps": 10**6, "online_steps": 300_000, "batch_size": 256, "hidden_size": 256, "discount": 0.99}
SHARED |= {"target_rate": 0.005, "critic_lr": 3e-4, "reset_std": False, "normalize_observations": False}
SHARED |= {"updates_per_step": 1, "collect_steps": 0, "critic_layer_norm": False}
SHARED |= {"actor_layers": 2, "actor_layer_norm": False}
IQL = SHARED | {"actor_lr": 3e-4, "online_actor_lr": 3e-4, "max_weight": 100}
IQL |= {"actor_schedule": "constant", "critic_layers": 2}
CALQL = SHARED | {"actor_lr": 1e-4, "online_actor_lr": 1e-4, "alpha_lr": 1e-4, "sampled_actions": 10}
CALQL |= {"penalty_weight": 5, "target_gap": 0.8, "repeat_last_reward": False}
REFIT = {"distill_steps": 100_000, "distill_target": "actor", "distill_loss": "mse", "freeze_ratio": 0.5}
REFIT |= {"copy_std": False, "keep_frozen": False, "freeze_offline": False}
OPT = {"collect_steps": 25_000, "pretrain_steps": 50_000, "inner_lr": 3e-4, "ratio_lr": 3e-4, "priority_power": 0.2}
PARS = {"online_far_distance": 100, "critic_layer_norm": True}
CPR = {"warmup_steps": 10_000, "actor_every": 2, "reset_every": 10_000, "revival_passes": 32, "archive_size": 5}
CPR |= {"temperature": 1}


def resolve_flags(module, task, names, **flags):
    """Return the values of the flags `names`, on data whose four episodes have the returns 10, 30, -10 and 20."""
    data = harness.make_random_data(rewards=np.repeat([1.0, 3.0, -1.0, 2.0], 10))
    args, _ = harness.resolve_task(module, data, task, **flags)
    return [getattr(args, name) for name in names]


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (iql_refit, IQL | REFIT | {"refit": True, "offline_share": None}),
        (calql_refit, CALQL | REFIT | {"refit": True, "offline_share": 0.5}),
        (iql_opt, IQL | REFIT | OPT | {"refit": False}),
        (calql_pars, CALQL | REFIT | PARS | {"refit": False, "offline_share": 0.5}),
        (iql_cpr, IQL | CPR),
        (calql_cpr, CALQL | CPR | {"value_weight": 2.5}),
    ],
)
def test_defaults_that_hold_on_every_task(module, expected):
    assert dict(zip(expected, resolve_flags(module, "custom", expected))) == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("halfcheetah-random-v2", [0.7, 3, 25, 0]),
        ("hopper-medium-replay-v2", [0.7, 3, 25, 0]),
        ("walker2d-medium-v2", [0.7, 3, 25, 0]),
        ("antmaze-medium-play-v2", [0.9, 10, 1, -1]),
        ("antmaze-large-diverse-v2", [0.9, 10, 1, -1]),
        ("cube-single-play", [0.9, 1, 1, 0]),
        ("cube-single-play-singletask-task3-v0", [0.9, 1, 1, 0]),
        ("puzzle-3x3-play", [0.9, 10, 1, 0]),
        ("scene-play", [0.9, 10, 1, 0]),
        ("antmaze-large-navigate-singletask-v0", [0.9, 10, 1, 0]),
        ("my-antmaze-hopper-v0", [0.7, 3, 1, 0]),
    ],
)
def test_iql_defaults(task, expected):
    for module in iql_refit, iql_opt, iql_cpr:
        assert resolve_flags(module, task, ["expectile", "beta", "reward_scale", "reward_shift"]) == expected
    for module in iql_refit, iql_opt:
        assert resolve_flags(module, task, ["freeze_ratio"]) == [0.5]


def test_locomotion_rewards_stay_unscaled_if_all_returns_are_equal():
    args, _ = harness.resolve_task(iql_refit, harness.make_random_data(rewards=np.ones(40)), "hopper-medium-v2")
    assert args.reward_scale == 1


@pytest.mark.parametrize(
    ("task", "expected", "freeze_ratio"),
    [
        ("halfcheetah-random-v2", [2, False, 1, 0], 0.1),
        ("hopper-medium-replay-v2", [2, False, 1, 0], 0.1),
        ("walker2d-medium-v2", [2, False, 1, 0], 0.5),
        ("antmaze-medium-play-v2", [4, True, 10, -5], 0.5),
        ("cube-single-play", [4, False, 10, 0], 0.5),
        ("scene-play", [4, False, 10, 0], 0.5),
        ("my-antmaze-hopper-v0", [2, False, 1, 0], 0.5),
    ],
)
def test_calql_defaults(task, expected, freeze_ratio):
    for module in calql_refit, calql_cpr:
        assert resolve_flags(module, task, ["critic_layers", "lagrange", "reward_scale", "reward_shift"]) == expected
    for module in calql_refit, calql_pars:
        assert resolve_flags(module, task, ["critic_layers", "lagrange", "freeze_ratio"]) == [
            *expected[:2],
            freeze_ratio,
        ]
    for module in calql_refit, calql_pars, calql_cpr:
        assert resolve_flags(module, task, ["repeat_last_reward"]) == [task in ("cube-single-play", "scene-play")]


@pytest.mark.parametrize(
    ("task", "flags", "expected"),
    [
        ("hopper-random-v2", {}, [1, 1, 150_000]),
        ("Pendulum-v1", {"dataset": "random"}, [1, 1, 150_000]),
        ("walker2d-medium-v2", {}, [0.3, 0.9, 150_000]),
        ("halfcheetah-medium-replay-v2", {}, [0.1, 0.9, 150_000]),
        ("antmaze-large-play-v2", {}, [0.1, 0.9, 100_000]),
        ("antmaze-large-diverse-v2", {}, [0.1, 0.9, 200_000]),
        ("cube-single-play", {}, [0.1, 0.9, 100_000]),
        ("puzzle-3x3-play", {}, [0.1, 0.9, 100_000]),
        ("my-random-v0", {}, [0.3, 0.9, 150_000]),
    ],
)
def test_opt_defaults(task, flags, expected):
    assert resolve_flags(iql_opt, task, ["kappa_start", "kappa_end", "kappa_steps"], **flags) == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("halfcheetah-medium-v2", [5, 0, 1e-4, 1e-4, 100]),
        ("hopper-random-v2", [10, 0, 1e-2, 1e-2, 100]),
        ("hopper-medium-v2", [10, 0, 1e-2, 0.1, 100]),
        ("hopper-medium-replay-v2", [10, 0, 1e-2, 0.1, 100]),
        ("hopper-medium-expert-v2", [10, 0, 1e-4, 1e-4, 100]),
        ("walker2d-random-v2", [10, 0, 1e-2, 1e-4, 100]),
        ("walker2d-medium-v2", [10, 0, 1e-2, 0.1, 100]),
        ("walker2d-medium-replay-v2", [10, 0, 1e-2, 1e-2, 100]),
        ("walker2d-medium-expert-v2", [10, 0, 1e-4, 1e-4, 100]),
        ("antmaze-medium-play-v2", [10, -5, 1e-3, 1e-3, 1000]),
        ("antmaze-large-diverse-v2", [10, -5, 1e-2, 1e-3, 1000]),
        ("scene-play", [10, 0, 1e-3, 1e-3, 1000]),
        ("custom", [1, 0, 1e-3, 1e-3, 1000]),
    ],
)
def test_pars_defaults(task, expected):
    names = ["reward_scale", "reward_shift", "pars_weight", "online_pars_weight", "far_distance"]
    assert resolve_flags(calql_pars, task, names) == expected


@pytest.mark.parametrize(
    ("module", "flags"),
    [
        (iql_refit, {"reward_shift": 0.0, "beta": 0.0, "freeze_ratio": 0.0, "online_actor_lr": 0.0}),
        (calql_refit, {"lagrange": False, "critic_layers": 1, "reward_scale": 2.0, "reward_shift": 0.0}),
        (iql_opt, {"kappa_start": 0.0, "kappa_end": 0.0, "kappa_steps": 0}),
        (calql_pars, {"pars_weight": 0.0, "online_pars_weight": 0.5, "q_min": 0.0}),
    ],
)
def test_explicit_flags_override_task_defaults_even_at_zero(module, flags):
    assert resolve_flags(module, "antmaze-medium-play-v2", flags, **flags) == list(flags.values())


def test_online_values_default_to_explicit_offline_values():
    flags = {"actor_lr": 0.5, "pars_weight": 0.0}
    assert resolve_flags(calql_pars, "hopper-medium-v2", ["online_actor_lr", "online_pars_weight"], **flags) == [0.5, 0]
