"""Mistakes in recording that would train silently wrong, and valid data that resembles each of them."""

import copy

import gymnasium
import numpy as np
import pytest
from dataset_fixtures import stack_dict_rows
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from hypothesis import given, settings
from hypothesis import strategies as st
from point_env import DICT_POINT, EPISODE_COUNT, HORIZON, POINT, ROW_COUNT, assert_same_transitions, record_point

from d4rl_lite import DatasetError, load_task, qlearning_dataset
from recordings import check_arrays, collect_rows, drop_keys, record_with_minari, save_arrays, stack_rows

FLAG_REMEDY = "--normalize-observations and --reward-scale"


@pytest.fixture
def load_arrays(tmp_path, capsys):
    """Return the transitions and the warnings, after asserting that the warnings are all that was printed."""

    def load_arrays(arrays, env_name=POINT, **env_kwargs):
        capsys.readouterr()
        task = load_task(env_name, save_arrays(tmp_path, arrays), env_kwargs=env_kwargs)
        warnings = task.get("origin", {}).get("warnings")
        assert warnings != []
        assert capsys.readouterr().err.splitlines() == [f"warning: {warning}" for warning in warnings or ()]
        return task["data"], warnings

    return load_arrays


def shuffle_rows(raw):
    order = np.random.default_rng(0).permutation(len(raw["rewards"]))
    return {key: values[order] for key, values in raw.items()}


def insert_zero_rows(raw, indices):
    return {key: np.insert(values, indices, 0, axis=0) for key, values in raw.items()}


def test_warnings_belong_to_the_call_that_caused_them(load_arrays):
    raw = insert_zero_rows(record_point() | {"rewards": np.zeros(ROW_COUNT)}, [ROW_COUNT] * 5)
    dropped, zero_rewards = load_arrays(raw)[1]
    assert dropped.startswith("Dropped 5 rows") and zero_rewards.startswith("'rewards' is 0 in every row")
    assert load_arrays(record_point())[1] is None


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
@pytest.mark.parametrize("env_name", [None, POINT])
def test_minari_recording_through_a_normalizing_wrapper_is_rejected(wrapper, env_name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    record_with_minari("lab/normalized-v0", wrapper(gymnasium.make(POINT)), 1)
    with pytest.raises(DatasetError, match=f"recorded through {wrapper.__name__}.*{FLAG_REMEDY}"):
        load_task(env_name, "minari:lab/normalized-v0")
    assert load_task(env_name, "minari:lab/normalized-v0", with_data=False)["data"] == {}  # A saved run still opens.


@pytest.mark.parametrize("env_name", [POINT, "Pendulum-v1", "hopper-medium-v2"])
def test_file_recorded_through_normalize_observation_is_rejected(env_name, tmp_path):
    raw = stack_rows(collect_rows(NormalizeObservation(gymnasium.make(env_name, max_episode_steps=30)), 10))
    with pytest.raises(DatasetError, match=f"recorded through NormalizeObservation.*{FLAG_REMEDY}"):
        check_arrays(tmp_path, raw)


def test_observations_standardized_with_fixed_statistics_are_accepted(load_arrays):
    raw = record_point()
    mean, std = raw["observations"].mean(axis=0), raw["observations"].std(axis=0)
    assert load_arrays(raw | {key: (raw[key] - mean) / std for key in raw if "observations" in key})[1] is None


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 2, 9]), min_size=EPISODE_COUNT + 1, max_size=EPISODE_COUNT + 1), st.booleans())
def test_padding_between_episodes_does_not_change_the_transitions(counts, has_next_observations):
    raw = record_point() if has_next_observations else drop_keys(record_point(), "next_observations")
    padded = insert_zero_rows(raw, np.repeat(np.arange(EPISODE_COUNT + 1) * HORIZON, counts))
    np.testing.assert_equal(qlearning_dataset(padded), qlearning_dataset(raw))


@pytest.mark.parametrize("omitted_key", [None, "timeouts", "next_observations"])
def test_unfilled_buffers_lose_only_their_zero_rows(omitted_key, load_arrays):
    """Two concatenated buffers, each filled to the middle of an episode."""
    raw = {key: np.delete(values, np.r_[100:120, 350:360], axis=0) for key, values in record_point().items()}
    expected = load_arrays(drop_keys(raw | {"timeouts": raw["timeouts"] | (np.arange(330) == 99)}, omitted_key))[0]
    data, [warning] = load_arrays(drop_keys(insert_zero_rows(raw, [100] * 1000 + [330] * 3200), omitted_key))
    np.testing.assert_equal(data, expected)
    assert warning.startswith("Dropped 4,200 rows") and "first index: 100" in warning


@pytest.mark.parametrize("rows", [slice(30, 40), slice(350, None)], ids=["episode start", "file end"])
def test_trajectory_that_rests_at_the_origin_keeps_its_rows(rows, load_arrays):
    raw = record_point()
    for values in raw.values():
        values[rows] = 0
    raw["observations"][40] = raw["next_observations"][39]
    raw["next_observations"][349] = raw["observations"][350]
    data, warnings = load_arrays(raw)
    assert (len(data["rewards"]), warnings) == (ROW_COUNT, None)


def test_buffer_that_was_never_filled_is_rejected():
    with pytest.raises(DatasetError, match="never filled"):
        qlearning_dataset({key: np.zeros_like(values) for key, values in record_point().items()})


@pytest.mark.parametrize("goal_radius", [0.0, 0.4])
@pytest.mark.parametrize("arrange", [dict, shuffle_rows])
def test_timeouts_saved_as_terminals_are_rejected_and_the_remedy_works(goal_radius, arrange, load_arrays):
    expected = arrange(record_point(goal_radius=goal_radius))
    raw = expected | {"terminals": expected["terminals"] | expected["timeouts"]}
    with pytest.raises(DatasetError, match=f"time limit in all {raw['timeouts'].sum()} episodes") as raised:
        load_arrays(raw, goal_radius=goal_radius)
    terminals = eval(str(raised.value).split("`")[1], dict(raw))
    data, warnings = load_arrays(raw | {"terminals": terminals}, goal_radius=goal_radius)
    np.testing.assert_array_equal(data["terminals"], expected["terminals"])
    assert warnings is None


def test_timeouts_saved_as_terminals_are_rejected_without_an_environment(tmp_path):
    raw = record_point()
    with pytest.raises(DatasetError, match="no value would be bootstrapped"):
        check_arrays(tmp_path, raw | {"terminals": raw["timeouts"]})


def test_done_flags_without_timeouts_are_detected_from_the_time_limit(load_arrays):
    raw = record_point()
    done_only = drop_keys(raw, "timeouts") | {"terminals": raw["timeouts"]}
    with pytest.raises(DatasetError, match="In step 30 of each episode.*add 'timeouts', all false"):
        load_arrays(done_only)
    [warning] = load_arrays(done_only | {"timeouts": raw["terminals"]})[1]
    assert "no value would be bootstrapped" in warning


@pytest.mark.parametrize("omitted_key", [None, "timeouts"])
@pytest.mark.parametrize("arrange", [dict, shuffle_rows])
def test_finite_horizon_task_is_accepted(omitted_key, arrange, load_arrays):
    raw = record_point(terminal_step=HORIZON)
    assert (raw["terminals"] & raw["timeouts"]).sum() == EPISODE_COUNT
    data, warnings = load_arrays(drop_keys(arrange(raw), omitted_key), terminal_step=HORIZON)
    assert (data["terminals"].sum(), warnings) == (EPISODE_COUNT, None)


@pytest.mark.parametrize("arrange", [dict, shuffle_rows])
def test_timeouts_that_mark_every_end_are_accepted(arrange, load_arrays):
    raw = stack_rows(collect_rows(gymnasium.make("hopper-medium-v2"), 20))
    assert load_arrays(arrange(raw | {"timeouts": raw["terminals"]}), "hopper-medium-v2")[1] is None


def test_constant_nonzero_or_sparse_rewards_give_no_warning(load_arrays):
    for rewards in np.full(ROW_COUNT, -1.0), np.arange(ROW_COUNT) == 50:
        assert load_arrays(record_point() | {"rewards": rewards})[1] is None


def test_shallow_copy_of_a_dict_warns_about_the_reused_key_but_not_the_goal(load_arrays):
    env = gymnasium.make(DICT_POINT)
    [warning] = load_arrays(stack_dict_rows(collect_rows(env, 3, copy.copy)), DICT_POINT)[1]
    assert "'observations/velocity'" in warning and "deepcopy" in warning
    assert load_arrays(stack_dict_rows(collect_rows(env, 3)), DICT_POINT)[1] is None


@pytest.mark.parametrize("step", [0, HORIZON - 1])
def test_real_zero_action_in_every_episode_is_accepted(step, load_arrays):
    raw = record_point(terminal_step=HORIZON)
    raw["actions"][step::HORIZON] = raw["rewards"][step::HORIZON] = 0
    steps = 0.1 * raw["actions"] + 0.01  # With a drift, a zero action still changes the observation.
    positions = raw["observations"][::HORIZON, None] + np.float64(steps).reshape(-1, HORIZON, 2).cumsum(axis=1)
    raw["next_observations"] = positions.reshape(-1, 2)
    raw["observations"] = raw["next_observations"] - steps
    data, warnings = load_arrays(raw, terminal_step=HORIZON)
    assert_same_transitions(data, raw)
    assert warnings is None
