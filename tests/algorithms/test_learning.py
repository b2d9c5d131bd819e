"""Each script learns a small task: offline from poor data, and then further online."""

import numpy as np
import pytest

import calql_cpr
import calql_pars
import calql_refit
import calql_wsrl
import iql_cpr
import iql_opt
import iql_refit
import reference_harness as harness
from tiny_runs import read_metrics

SHARED = {"hidden_size": 32, "batch_size": 32, "actor_lr": 3e-3, "critic_lr": 3e-3, "target_rate": 0.05}
SHARED |= {"discount": 0.7, "offline_steps": 600, "online_steps": 900, "final_episodes": 20}
IQL = SHARED | {"beta": 10.0}
CALQL = SHARED | {"reward_scale": 10.0, "sampled_actions": 2, "penalty_weight": 1.0, "alpha_lr": 3e-3}
REFIT = {"distill_steps": 300}
CPR = {"warmup_steps": 100, "reset_every": 300}
WSRL = {"num_critics": 3, "critic_updates": 2, "collect_steps": 100}
# An episode has five costs. The data's second action coordinate is never positive, so each cost is at least 0.5.
MAX_RETURN_IN_SUPPORT = -2.5


def collect_behavior_data(episode_count=200):
    env, rng, transitions = harness.make_env(), np.random.default_rng(0), []
    for episode in range(episode_count):
        observation, is_done = env.reset(seed=episode)[0], False
        while not is_done:
            action = rng.uniform([-1, -1], [1, 0])
            next_observation, reward, terminated, is_done, _ = env.step(action)
            transitions.append((observation, action, reward, next_observation, terminated, is_done))
            observation = next_observation
    names = "observations", "actions", "rewards", "next_observations", "terminals", "episode_ends"
    return dict(zip(names, map(np.array, zip(*transitions))))


@pytest.mark.parametrize(
    ("module", "flags"),
    [
        pytest.param(iql_refit, IQL | REFIT, id="iql_refit"),
        pytest.param(calql_refit, CALQL | REFIT, id="calql_refit"),
        pytest.param(iql_opt, IQL | {"collect_steps": 100, "pretrain_steps": 200, "kappa_steps": 500}, id="iql_opt"),
        pytest.param(calql_pars, CALQL, id="calql_pars"),
        pytest.param(iql_cpr, IQL | CPR, id="iql_cpr"),
        pytest.param(calql_cpr, CALQL | CPR, id="calql_cpr"),
        pytest.param(calql_wsrl, CALQL | WSRL, id="calql_wsrl"),
    ],
)
def test_outperforms_the_behavior_policy_offline_and_improves_online(module, flags, tmp_path):
    data = collect_behavior_data()
    behavior_return = data["rewards"].sum() / data["episode_ends"].sum()
    run_directory = module.main(module.Args(**flags, run_dir=str(tmp_path)), module.Task(harness.make_env, data))
    records = read_metrics(run_directory)
    returns = {record["phase"]: record["eval/return"] for record in records if "eval/return" in record}
    assert returns["offline"] > 0.6 * behavior_return
    assert returns.get("distill", returns["offline"]) > 0.7 * behavior_return
    assert returns["online"] > returns["offline"] + 0.5
    if module is not calql_pars:  # Within this budget, PARS only reaches the best return within the data's support.
        assert returns["online"] > MAX_RETURN_IN_SUPPORT
    if module is iql_opt:  # A transition with priority 0 would never be sampled.
        with np.load(run_directory / "seed-0" / "checkpoint.npz") as file:
            nonzero_indices = np.flatnonzero(file["state/priorities/levels/0"])
        assert nonzero_indices.tolist() == list(range(len(data["rewards"]) + flags["online_steps"]))
