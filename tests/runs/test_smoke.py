"""Every script runs all its phases, and so does every kind of task."""

import importlib

import gymnasium
import pytest

from tiny_runs import (
    SCRIPTS,
    SHALLOW_NETWORKS,
    assert_all_phases_ran,
    read_config,
    read_metrics,
    read_policy,
    run_script,
)

EPISODE_RETURN = 0.25
# Observation size, action size, and the score of a successful episode with EPISODE_RETURN.
TASKS = {
    "hopper-medium-v2": (11, 3, 100 * (EPISODE_RETURN + 20.272305) / (3234.3 + 20.272305)),
    "antmaze-medium-play-v2": (29, 8, 100 * EPISODE_RETURN),
    "antmaze-medium-navigate": (29, 8, 100),  # OGBench scores the success rate.
    "Pendulum-v1": (3, 1, EPISODE_RETURN),
}
# Each new size is compiled separately, and the scripts' task code differs only in its defaults.
CASES = [(script, "Pendulum-v1") for script in SCRIPTS] + [("iql_refit", env) for env in list(TASKS)[:-1]]
CASES += [("calql_refit", "antmaze-medium-play-v2")]


class SuccessAtThirdStep(gymnasium.Wrapper):
    """A tiny run never reaches a maze's goal, and a score of 0 would match any formula."""

    def reset(self, **options):
        self.step_count = 0
        return self.env.reset(**options)

    def step(self, action):
        observation, _, _, _, info = self.env.step(action)
        self.step_count += 1
        is_done = self.step_count == 3
        return observation, EPISODE_RETURN if is_done else 0.0, False, is_done, info | {"success": float(is_done)}


@pytest.mark.parametrize(("script", "env"), CASES)
def test_all_phases_run_and_use_tasks_score(script, env, reference_run, request, tmp_path, monkeypatch):
    module = importlib.import_module(script)
    make_task = module.make_task

    def make_successful_task(args):
        task = make_task(args)
        make_env = task.make_eval_env or task.make_env
        return task._replace(make_eval_env=lambda: SuccessAtThirdStep(make_env()))

    monkeypatch.setattr(module, "make_task", make_successful_task)
    dataset = str(request.getfixturevalue("maze_file")) if env.endswith("navigate") else "random"
    flags = {} if env == "Pendulum-v1" else SHALLOW_NETWORKS
    if script == "calql_pars":  # The default depends on the data, and another value would be compiled again.
        flags = {"q_min": read_config(reference_run(script))["q_min"]}
    assert_all_phases_ran(run_script(script, tmp_path, env=env, dataset=dataset, **flags), script)
    observation_size, action_size, expected_score = TASKS[env]
    policy = read_policy(tmp_path)
    head_index = read_config(tmp_path)["actor_layers"]
    assert (len(policy["kernel_0"]), len(policy[f"bias_{head_index}"])) == (observation_size, action_size)
    assert read_config(tmp_path)["script"] == script
    final_record = read_metrics(tmp_path)[-1]
    assert final_record["eval/return"] == EPISODE_RETURN
    assert final_record["eval/score"] == pytest.approx(expected_score)


@pytest.mark.parametrize(("script", "middle_phase"), [("iql_refit", "distill"), ("iql_opt", "pretrain")])
def test_summary_gives_each_phases_last_score(script, middle_phase, reference_run, capsys):
    directory = run_script(script, reference_run(script))
    scores = {record["phase"]: record.get("eval/score") for record in read_metrics(directory)}
    summary = ", ".join(f"{phase}: {scores[phase]:.1f}" for phase in ("offline", middle_phase, "online"))
    assert capsys.readouterr().out.splitlines()[-1] == f"Seed 0, score after {summary}"
