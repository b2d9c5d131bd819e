"""A custom environment and data, through flags and through `main(args, task)`."""

import dataclasses
import importlib
import shlex
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import iql_refit
from doc_examples import FENCE, read_page
from experiments import evaluate
from faulty_envs import Unseeded
from tiny_runs import (
    ROOT,
    assert_all_phases_ran,
    assert_runs_close,
    assert_same_policy,
    assert_same_run,
    build_flags,
    exclude_check_envs,
    find_episode_boundaries,
    get_cli_error,
    get_evaluation_envs,
    get_logged_transitions,
    get_training_env,
    make_toy_task,
    patch_environment,
    read_checkpoint,
    read_config,
    read_untimed_metrics,
    run_script,
    run_until_crash,
    run_until_signal,
)
from toy_robot import make_slider


@pytest.fixture(scope="module")
def toy_run(tmp_path_factory):
    """The directory of a run on the toy task, and the environments that it created."""
    created_envs = []
    directory = run_script("iql_refit", tmp_path_factory.mktemp("toy"), make_toy_task(created_envs=created_envs))
    return SimpleNamespace(directory=directory, envs=created_envs)


def test_time_limit_still_bootstraps_from_the_true_last_observation(toy_run):
    stored, transitions = read_checkpoint(toy_run.directory), get_logged_transitions(get_training_env(toy_run.envs))
    assert set(transitions["terminals"][:-1][find_episode_boundaries(transitions)]) == {False, True}, (
        "needs a termination and a truncation"
    )
    for key in "observations", "next_observations":
        np.testing.assert_array_equal(stored[key], transitions[key])
    np.testing.assert_array_equal(stored["masks"], ~transitions["terminals"])


def test_online_return_covers_the_episodes_since_the_previous_record(toy_run):
    transitions = get_logged_transitions(get_training_env(toy_run.envs))
    ends = 1 + np.flatnonzero(find_episode_boundaries(transitions))
    returns = np.array([rewards.sum() for rewards in np.split(transitions["rewards"], ends)[:-1]])
    logged = {
        record["step"]: record for record in read_untimed_metrics(toy_run.directory) if record["phase"] == "online"
    }
    for step in 5, 10, 15, 20:
        recent = returns[(step - 5 < ends) & (ends <= step)]
        assert logged[step].get("online/episodes", 0) == len(recent)
        assert logged[step].get("online/return") == (pytest.approx(recent.mean()) if len(recent) else None)
    assert len(returns) >= 3


def test_evaluation_does_not_step_the_training_environment(toy_run):
    assert len(get_training_env(toy_run.envs).log) == 23


def test_any_action_bounds_train_as_the_unit_interval_does(toy_run, tmp_path):
    directory, created_envs = toy_run.directory, toy_run.envs
    actions = np.concatenate([get_logged_transitions(env)["actions"] for env in exclude_check_envs(created_envs)])
    assert 1 <= actions.min() < 2 and 4 < actions.max() <= 5
    unit_interval_run = run_script("iql_refit", tmp_path, make_toy_task(low=-1.0, high=1.0))
    assert_runs_close(directory, unit_interval_run)


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_one_reward_transform_serves_both_phases_and_scores_stay_raw(script, tmp_path):
    def transform(rewards):
        return np.float32(rewards) * 4 - 3

    transformed_task = make_toy_task(lambda env: gymnasium.wrappers.TransformReward(env, transform))
    transformed_task.data["rewards"] = transform(transformed_task.data["rewards"])
    created_envs = []
    flags_run = run_script(
        script, tmp_path / "flags", make_toy_task(created_envs=created_envs), reward_scale=4.0, reward_shift=-3.0
    )
    assert_same_policy(flags_run, run_script(script, tmp_path / "hand", transformed_task))
    total = sum(
        record["eval/return"] * record["eval/episodes"]
        for record in read_untimed_metrics(flags_run)
        if "eval/return" in record
    )
    assert total == pytest.approx(
        sum(get_logged_transitions(env)["rewards"].sum() for env in get_evaluation_envs(created_envs))
    )


def test_data_is_identified_by_its_contents_and_its_source_is_recorded(toy_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = make_toy_task().data
    for name in "my data.npz", "copy.npz":
        np.savez(tmp_path / name, **data, timeouts=data["episode_ends"] & ~data["terminals"])
    run_until_crash("iql_refit", tmp_path / "run", "offline", 5, dataset="~/my data.npz")
    assert read_config(tmp_path / "run")["data_source"] == str(tmp_path / "my data.npz")
    assert read_config(toy_run.directory)["data_source"] == "caller"

    data["rewards"][30] += 1
    np.savez(tmp_path / "my data.npz", **data, timeouts=data["episode_ends"] & ~data["terminals"])
    assert "data_fingerprint" in get_cli_error("iql_refit", tmp_path / "run", dataset="~/my data.npz")
    assert_same_run(run_script("iql_refit", tmp_path / "run", dataset="~/copy.npz"), toy_run.directory)


def test_callers_task_gets_its_own_name_score_and_neutral_defaults(tmp_path):
    task = make_toy_task()._replace(name="slider", score=lambda episode_return, info: 1000 + info["position"])
    del task.data["episode_ends"]
    directory = run_script("iql_refit", tmp_path, task, env=iql_refit.Args.env, max_episode_steps=None, run_dir=None)
    assert directory.parent == tmp_path / "runs" and directory.name.startswith("iql_refit-slider-")
    config = read_config(directory)
    assert (config["reward_shift"], config["expectile"], config["max_episode_steps"]) == (0, 0.7, 7)
    assert (
        990 < read_untimed_metrics(directory)[-1]["eval/score"] < 1010
        and read_untimed_metrics(directory)[-1]["eval/return"] < 0
    )


def test_max_episode_steps_replaces_the_limit(tmp_path):
    created_envs = []
    run_script("iql_refit", tmp_path, make_toy_task(created_envs=created_envs), max_episode_steps=9)
    lengths = []
    for transitions in (get_logged_transitions(env) for env in exclude_check_envs(created_envs)):
        lengths += np.diff(
            [-1, *np.flatnonzero(find_episode_boundaries(transitions)), len(transitions["rewards"]) - 1]
        ).tolist()
    assert max(lengths) == 9


def test_random_npz_of_release_0_2_serves_as_the_dataset_that_resumes_its_run(tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, (member for member in archive if member.name.startswith("iql_refit/")))
    directory = tmp_path / "iql_refit" / "online"
    # That release's layout. The run's data_fingerprint verifies the values.
    data = iql_refit.collect_random(iql_refit.Args(dataset_size=60), make_slider)
    np.savez(directory / "random.npz", **data | {key: data[key] > 0 for key in ("terminals", "episode_ends")})
    run_script("iql_refit", directory, dataset="random.npz", resume_changed_code=True)
    for record, expected in zip(*map(read_untimed_metrics, [directory, directory.with_name("finished")]), strict=True):
        assert record["phase"] == expected.pop("phase")
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_environment_that_ignores_its_seed_resumes_only_with_a_data_file(tmp_path):
    data = make_toy_task().data
    np.savez(tmp_path / "data.npz", **data, timeouts=data["episode_ends"] & ~data["terminals"])
    with patch_environment(Unseeded):
        run_until_signal("iql_refit", tmp_path / "random", "online", 10)
        assert "data_fingerprint" in get_cli_error("iql_refit", tmp_path / "random")
        run_until_signal("iql_refit", tmp_path / "file", "online", 10, dataset="../data.npz")
        directory = run_script("iql_refit", tmp_path / "file", dataset="../data.npz")
    assert read_checkpoint(directory)["step"] == 23 and read_config(directory)["behavior_sha256"] is None


def test_paths_may_be_path_objects(reference_run, tmp_path):
    assert_same_run(run_script("iql_refit", tmp_path, run_dir=Path(".")), reference_run("iql_refit"))


def test_manuals_examples_run_in_order(tmp_path, monkeypatch, capsys):
    """Only the step counts and the network sizes are reduced."""
    main, tiny_flags = iql_refit.main, build_flags("iql_refit")
    for name in "env", "dataset", "dataset_size", "run_dir":
        del tiny_flags[name]
    monkeypatch.setattr(iql_refit, "main", lambda args, task=None: main(dataclasses.replace(args, **tiny_flags), task))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    commands, names = {"iql_refit.py": iql_refit.cli, "experiments.evaluate": evaluate.cli}, {}
    try:
        for language, block in FENCE.findall(read_page("docs/custom-tasks.md")):
            if block.startswith("# boat.py"):
                (tmp_path / "boat.py").write_text(block)
                importlib.invalidate_caches()
            elif language == "python":
                exec(block, names)
            else:
                arguments = shlex.split(block.replace("\\\n", "").removeprefix("python").removeprefix(" -m"))
                monkeypatch.setattr(sys, "argv", arguments)
                commands[arguments[0]]()
    finally:
        sys.modules.pop("boat", None)
        gymnasium.registry.pop("Boat-v0", None)

    cli_directory = tmp_path / "runs" / "boat"
    assert_all_phases_ran(cli_directory)
    assert_same_policy(cli_directory, tmp_path / names["run_directory"])
    assert "over 20 episodes" in capsys.readouterr().out
    np.testing.assert_allclose(names["act"](names["policy"], names["observation"]), names["action"], atol=1e-5)
    assert names["q_final"] != names["q_offline"]
