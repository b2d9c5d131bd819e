"""A user's environment is checked before training: faults are rejected, and valid variations give the same run."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Tuple
from gymnasium.wrappers import (
    FlattenObservation,
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformObservation,
)

import faulty_envs
import iql_refit
from doc_examples import get_code_blocks
from tiny_runs import (
    assert_runs_close,
    assert_same_policy,
    assert_same_run,
    get_cli_error,
    make_toy_task,
    patch_environment,
    read_config,
    read_metrics,
    run_script,
)
from toy_robot import Slider, make_slider

FAULTS = [
    (faulty_envs.GymStep, "`step` (observation, one reward, terminated, truncated, info)"),
    (faulty_envs.GymReset, "`reset` must return (observation, info)"),
    (faulty_envs.TwoRewards, "one reward"),
    (faulty_envs.ShortObservation, "An observation does not have shape (3,)"),
    (faulty_envs.NanReward, "returned NaN or infinity"),
    (faulty_envs.SharedSimulator, "share a simulator"),
    (faulty_envs.NoStep, "give --online-steps 0 --final-episodes 0. Cause: there is no simulator"),
]


def add_time_limit(env_class):
    return lambda: gymnasium.wrappers.TimeLimit(env_class(), 7)


@pytest.fixture
def data_file(tmp_path):
    data = make_toy_task().data
    np.savez(tmp_path / "data.npz", **data, timeouts=data["episode_ends"] & ~data["terminals"])
    return "../data.npz"


@pytest.mark.filterwarnings("ignore:.*WARN")  # Gymnasium's own checker
@pytest.mark.parametrize("source", ["random", "file"])
@pytest.mark.parametrize(("env_class", "message"), FAULTS)
def test_faulty_environment_is_rejected_before_anything_is_written(env_class, message, source, data_file, tmp_path):
    with patch_environment(env_class):
        assert message in get_cli_error(
            "iql_refit", tmp_path / "run", dataset=data_file if source == "file" else source
        )
    assert list((tmp_path / "run").iterdir()) == []


@pytest.mark.parametrize("field", ["make_env", "make_eval_env"])
@pytest.mark.parametrize(("env_class", "message"), FAULTS)
def test_both_environments_of_a_callers_task_are_checked(env_class, message, field, tmp_path):
    with pytest.raises(iql_refit.RunError) as raised:
        run_script("iql_refit", tmp_path, make_toy_task()._replace(**{field: add_time_limit(env_class)}))
    assert message in str(raised.value) and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("field", ["make_env", "make_eval_env"])
@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
def test_wrapper_with_running_statistics_is_rejected(wrapper, field, tmp_path):
    task = make_toy_task()._replace(**{field: lambda: RecordEpisodeStatistics(make_slider(wrapper))})
    with pytest.raises(iql_refit.RunError, match=f"{wrapper.__name__} by --normalize-observations or --reward-scale"):
        run_script("iql_refit", tmp_path, task)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
def test_wrapper_with_frozen_statistics_is_accepted(wrapper, reference_run, tmp_path):
    def make_env():
        env = wrapper(Slider())  # Its initial statistics are a mean of 0 and a variance of 1.
        env.update_running_mean = False
        return env

    with patch_environment(make_env):
        assert_runs_close(run_script("iql_refit", tmp_path), reference_run("iql_refit"))


@pytest.mark.parametrize("bound", [3.4e38, 1e30, np.inf])
def test_effectively_unbounded_action_space_is_rejected_with_the_remedy(bound, tmp_path):
    with patch_environment(lambda: Slider(low=-bound, high=bound)):
        assert "Set the action space to a flat float Box of the actions' range" in get_cli_error("iql_refit", tmp_path)


def make_tuple_env():
    space = Tuple([Box(-np.inf, np.inf, (1,)), Box(-np.inf, np.inf, (2,))])
    return TransformObservation(Slider(), lambda observation: (observation[:1], observation[1:]), space)


@pytest.mark.parametrize("make_env", [make_tuple_env, lambda: FrameStackObservation(Slider(), 1)])
def test_unsupported_observation_space_is_rejected_and_the_remedy_works(make_env, reference_run, tmp_path):
    with patch_environment(make_env):
        assert "FlattenObservation" in get_cli_error("iql_refit", tmp_path)
    with patch_environment(lambda: FlattenObservation(make_env())):
        assert_same_run(run_script("iql_refit", tmp_path), reference_run("iql_refit"))


def test_callers_score_is_checked(tmp_path):
    with pytest.raises(iql_refit.RunError, match="`score` failed .* 'arrived'"):
        run_script("iql_refit", tmp_path, make_toy_task()._replace(score=lambda total, info: info["arrived"]))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("env_class", [faulty_envs.ArrayReward, faulty_envs.ReusedArray, faulty_envs.PrintingStep])
def test_valid_variation_gives_the_same_run(env_class, reference_run, tmp_path):
    with patch_environment(env_class):
        run_script("iql_refit", tmp_path)
    assert_same_run(tmp_path, reference_run("iql_refit"))


def test_environment_may_truncate_its_own_episodes(reference_run, tmp_path):
    with patch_environment(faulty_envs.InternalTimeLimit, limit=None):
        run_script("iql_refit", tmp_path, max_episode_steps=None)
    assert_same_run(tmp_path, reference_run("iql_refit"))
    assert read_config(tmp_path)["max_episode_steps"] is None


@pytest.mark.parametrize("env_class", [faulty_envs.NoStep, faulty_envs.NoResetOrStep])
def test_run_without_a_simulator_trains_the_same_policy(env_class, data_file, tmp_path, capsys):
    flags = {"dataset": data_file, "online_steps": 0}
    with patch_environment(env_class):
        directory = run_script("iql_refit", tmp_path / "logs", final_episodes=0, **flags)
    assert capsys.readouterr().out.endswith("Seed 0 was not evaluated.\n")
    assert {record["phase"]: record["step"] for record in read_metrics(directory)} == {
        "offline": 13,
        "distill": 9,
        "online": 0,
    }
    assert not any("eval" in key for record in read_metrics(directory) for key in record)
    assert_same_policy(directory, run_script("iql_refit", tmp_path / "simulated", **flags))


def run_recording_example(env_class, monkeypatch, tmp_path, copies=True):
    """Return the data that the manual's recording loop produces."""
    (code,) = (block for block in get_code_blocks("docs/custom-tasks.md", "python") if "transitions.append" in block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gymnasium, "make", lambda name: add_time_limit(env_class)())
    names = {}
    exec(code if copies else code.replace("deepcopy(", "("), names)
    return names["data"]


def test_manuals_recording_loop_copies_an_array_that_the_environment_reuses(monkeypatch, tmp_path):
    reused, plain = (
        run_recording_example(env_class, monkeypatch, tmp_path) for env_class in (faulty_envs.ReusedArray, Slider)
    )
    np.testing.assert_equal(reused, plain)
    assert (reused["observations"] != reused["next_observations"]).all()


@pytest.mark.parametrize(
    ("env_class", "flags"),
    [(Slider, {}), (faulty_envs.Unseeded, {}), (faulty_envs.NoStep, {"online_steps": 0, "final_episodes": 0})],
)
def test_callers_recording_of_a_reused_array_is_rejected(env_class, flags, monkeypatch, tmp_path):
    task = iql_refit.Task(
        add_time_limit(env_class), run_recording_example(faulty_envs.ReusedArray, monkeypatch, tmp_path, copies=False)
    )
    with pytest.raises(iql_refit.RunError, match="Copy arrays as you record them"):
        run_script("iql_refit", tmp_path, task, **flags)


def test_environment_with_a_constant_observation_is_accepted(tmp_path):
    task = make_toy_task(lambda env: TransformObservation(env, np.ones_like, None))
    task.data["observations"][:] = task.data["next_observations"][:] = 1
    assert read_metrics(run_script("iql_refit", tmp_path, task))[-1]["step"] == 23
