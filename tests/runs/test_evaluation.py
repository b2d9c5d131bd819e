"""Evaluation, seeding, and the exported policy."""

import re
import threading

import gymnasium
import numpy as np
import psutil
import pytest

import d4rl_lite.workers
import iql_refit
from d4rl_lite.workers import start_workers
from doc_examples import PAGES, get_code_blocks
from tiny_runs import (
    TWO_SEEDS,
    assert_same_policy,
    assert_same_run,
    find_episode_boundaries,
    get_evaluation_envs,
    get_logged_transitions,
    make_toy_task,
    read_checkpoint,
    read_metrics,
    read_policy,
    read_untimed_metrics,
    run_script,
)


def test_evaluation_flags_do_not_change_training_and_every_episode_is_run(tmp_path):
    flags = {"log_every": 4, "offline_eval_every": 2, "eval_every": 3, "eval_episodes": 3, "final_episodes": 13}
    created_envs = []
    directory = run_script("iql_refit", tmp_path / "frequent", make_toy_task(created_envs=created_envs), **flags)
    assert_same_policy(directory, run_script("iql_refit", tmp_path / "default", make_toy_task()))
    episode_count = sum(
        1 + find_episode_boundaries(get_logged_transitions(env)).sum() for env in get_evaluation_envs(created_envs)
    )
    assert (
        episode_count
        == sum(record.get("eval/episodes", 0) for record in read_untimed_metrics(directory))
        == 3 * (6 + 4 + 7) + 13 * 3
    )


def test_same_seed_gives_same_run_in_maze(reference_run, tmp_path):
    flags = {"env": "antmaze-medium-play-v2", "dataset": "random"}
    assert_same_run(run_script("iql_refit", tmp_path, **flags), reference_run("iql_refit", **flags))


def test_seed_determines_resets_and_action_space_samples(tmp_path):
    class RandomFirstStep(gymnasium.Wrapper):
        def reset(self, **options):
            self.env.reset(**options)
            return self.unwrapped.step(self.action_space.sample())[0], {}

    first, second = (
        run_script("iql_refit", tmp_path / name, make_toy_task(RandomFirstStep)) for name in ("first", "second")
    )
    assert_same_run(first, second)


def test_seeds_and_episodes_start_from_different_states(reference_run):
    directory = reference_run("iql_refit", seed=TWO_SEEDS)
    starts = []
    for online in (read_checkpoint(directory, seed) for seed in TWO_SEEDS):
        starts += online["observations"][np.append(True, find_episode_boundaries(online))].tolist()
    assert len(np.unique(starts, axis=0)) == len(starts) >= 8


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_saved_policy_reproduces_last_evaluations_actions(script, tmp_path):
    created_envs = []
    namespace = {}
    (code,) = (
        block
        for page in PAGES
        for block in get_code_blocks(page, "python")
        if "def act(" in block and "q1" not in block
    )
    exec(code, namespace)
    directory = run_script(script, tmp_path, make_toy_task(created_envs=created_envs), normalize_observations=True)
    policy = read_policy(directory)
    assert set(policy) == {
        "action_low",
        "action_high",
        *(f"{kind}_{i}" for kind in ("kernel", "bias") for i in range(3)),
    }
    assert get_evaluation_envs(created_envs)
    for env in get_evaluation_envs(created_envs):
        transitions = get_logged_transitions(env)
        # The relative tolerance applies to the distance from 3, the centre of the action range.
        np.testing.assert_allclose(
            namespace["act"](policy, transitions["observations"][-1]) - 3,
            transitions["actions"][-1] - 3,
            rtol=1e-3,
            atol=1e-6,
        )


class SuccessReporter(gymnasium.Wrapper):
    """Reports `position > 0` as `info[key]` at every step, and appends each finished episode to `episodes`."""

    def __init__(self, env, key, episodes):
        super().__init__(env)
        self.key, self.episodes = key, episodes

    def reset(self, **options):
        self.successes = []
        return self.env.reset(**options)

    def step(self, action):
        *step_result, info = self.env.step(action)
        self.successes.append(info["position"] > 0)
        if any(step_result[2:]):
            self.episodes.append((self.successes, info["position"]))
        return *step_result, info | {self.key: np.float32(self.successes[-1])}


@pytest.mark.parametrize("key", ["success", "is_success"])
def test_evaluation_metrics_summarize_completed_episodes(key, tmp_path):
    episodes = []
    task = make_toy_task()._replace(
        make_eval_env=make_toy_task(lambda env: SuccessReporter(env, key, episodes)).make_env
    )
    task = task._replace(score=lambda total, info: 10 * info["position"])
    record = read_metrics(run_script("iql_refit", tmp_path, task, final_episodes=40))[-1]
    successes, positions = zip(*episodes[-40:])
    final_success_rate = np.mean([episode[-1] for episode in successes])
    assert 0 < final_success_rate < np.mean([any(episode) for episode in successes]), (
        "needs an episode that succeeds only before its last step"
    )
    assert record["eval/success"] == pytest.approx(final_success_rate)
    assert record["eval/length"] == pytest.approx(np.mean([len(episode) for episode in successes]))
    assert record["eval/score"] == pytest.approx(10 * np.mean(positions))
    assert record["eval/score_std"] == pytest.approx(10 * np.std(positions))
    assert record["eval/info/position"] == pytest.approx(np.mean(positions))


class MixedInfo(gymnasium.Wrapper):
    """Reports values of many types. Only every second episode of an instance has the key "intermittent"."""

    def step(self, action):
        *step_result, _ = self.env.step(action)
        info = {"python_bool": True, "numpy_bool": np.True_, "count": np.int64(3), "cost": np.float32(0.5)}
        info |= {"text": "7", "vector": np.ones(2), "nested": {"cost": 1.0}, "missing": None, "undefined": np.nan}
        if len(self.unwrapped.seeds) % 2 == 0:
            info["intermittent"] = 4.0
        return *step_result, info


def test_each_finite_scalar_in_last_info_is_logged(tmp_path):
    task = make_toy_task(MixedInfo)._replace(abreast=1)
    record = read_metrics(run_script("iql_refit", tmp_path, task))[-1]
    logged = {key.removeprefix("eval/info/"): value for key, value in record.items() if key.startswith("eval/info/")}
    assert logged == {"python_bool": 1, "numpy_bool": 1, "count": 3, "cost": 0.5, "intermittent": 4}
    assert "eval/success" not in record


def test_progress_bar_shows_mean_score_of_seeds(tmp_path, capsys):
    run_script("iql_refit", tmp_path, seed=TWO_SEEDS)
    scores = [read_metrics(tmp_path, seed)[-1]["eval/score"] for seed in TWO_SEEDS]
    displayed_score = float(re.findall(r"score=([-\d.]+)", capsys.readouterr().err)[-1])
    assert displayed_score == pytest.approx(np.mean(scores), rel=0.005)
    assert all(displayed_score != pytest.approx(score, rel=0.005) for score in scores)


def test_benchmark_run_does_not_depend_on_the_core_count(tmp_path, monkeypatch):
    """With four cores, each seed has a worker process for exploration, and a thread and two workers for evaluation."""
    process_counts = []

    def start_and_record(make_env, env_count, process_count):
        process_counts.append(process_count)
        return start_workers(make_env, env_count, process_count)

    monkeypatch.setattr(d4rl_lite.workers, "start_workers", start_and_record)
    monkeypatch.setattr(iql_refit, "MIN_WORKER_STEPS", 0)
    flags = {"env": "antmaze-medium-play-v2", "seed": TWO_SEEDS, "refit": False, "final_episodes": 3}
    for core_count in 1, 4:
        monkeypatch.setattr(iql_refit, "count_cores", lambda count=core_count: count)
        run_script("iql_refit", tmp_path / str(core_count), **flags)
    assert process_counts == [1, 1, 2, 2]
    assert_same_run(tmp_path / "4", tmp_path / "1", TWO_SEEDS)
    assert not [child for child in psutil.Process().children() if "serve_requests" in " ".join(child.cmdline())]


def test_users_environment_is_evaluated_in_the_main_thread_on_any_core_count(tmp_path, monkeypatch):
    threads = set()

    class ThreadRecorder(gymnasium.Wrapper):
        def step(self, action):
            threads.add(threading.current_thread())
            return self.env.step(action)

    monkeypatch.setattr(iql_refit, "MIN_WORKER_STEPS", 0)
    monkeypatch.setattr(iql_refit, "count_cores", lambda: 4)
    task = make_toy_task()._replace(make_eval_env=make_toy_task(ThreadRecorder).make_env)
    run_script("iql_refit", tmp_path, task, seed=TWO_SEEDS)
    assert threads == {threading.current_thread()}
