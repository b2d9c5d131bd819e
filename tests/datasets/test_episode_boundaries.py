"""Episode boundaries, against datasets that are built from known episodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d4rl_lite import DatasetError, indexing, is_shuffled, qlearning_dataset


def generate_episode_plans(*endings):
    return st.lists(st.tuples(st.integers(1, 6), st.sampled_from(endings)), min_size=1, max_size=8)


def build_dataset(plan):
    """Concatenate episodes. An observation is (episode, step); a row's action and reward are its index."""
    rows = [
        (episode, step, ending if step == length - 1 else "")
        for episode, (length, ending) in enumerate(plan)
        for step in range(length)
    ]
    raw = {
        "observations": np.array([(episode, step) for episode, step, _ in rows], np.float32),
        "next_observations": np.array([(episode, step + 1) for episode, step, _ in rows], np.float32),
        "actions": np.arange(len(rows), dtype=np.float32)[:, None],
        "rewards": np.arange(len(rows), dtype=np.float32),
        "terminals": np.array([ending in ("terminal", "both") for *_, ending in rows]),
        "timeouts": np.array([ending in ("timeout", "both") for *_, ending in rows]),
    }
    return raw, np.array([ending != "" for *_, ending in rows])


@given(generate_episode_plans("terminal", "timeout", "both", "unflagged"), st.integers(1, 9))
def test_with_next_observations_every_row_is_kept_and_every_end_found(plan, block_size):
    raw, ends = build_dataset(plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "BLOCK_SIZE", block_size)
        data = qlearning_dataset(raw)
    np.testing.assert_array_equal(data.pop("episode_ends"), ends)
    del raw["timeouts"]
    np.testing.assert_equal(data, raw)


@given(generate_episode_plans("terminal", "timeout", "both"), st.booleans())
def test_without_next_observations_no_transition_crosses_a_boundary(plan, last_is_unflagged):
    if last_is_unflagged:
        plan = [*plan, (3, "unflagged")]
    raw, ends = build_dataset(plan)
    true_next = raw.pop("next_observations")
    indices = [row for row in range(len(ends)) if raw["terminals"][row] or not ends[row]]
    if not indices:
        with pytest.raises(DatasetError, match="No transitions"):
            qlearning_dataset(raw)
        return

    data = qlearning_dataset(raw)
    for key in "observations", "actions", "rewards", "terminals":
        np.testing.assert_array_equal(data[key], raw[key][indices])
    is_nonterminal = ~data["terminals"]
    np.testing.assert_array_equal(data["next_observations"][is_nonterminal], true_next[indices][is_nonterminal])
    episode = data["observations"][:, 0]
    np.testing.assert_array_equal(data["next_observations"][:, 0], episode)
    np.testing.assert_array_equal(data["episode_ends"], np.diff(episode, append=-1) != 0)


def test_consecutive_terminals_are_all_kept():
    raw, _ = build_dataset([(6, "timeout"), (3, "timeout")])
    del raw["next_observations"]
    raw["terminals"][3:6] = True
    raw["rewards"] = raw["terminals"].astype(np.float32)
    data = qlearning_dataset(raw)
    assert data["rewards"].tolist() == [0, 0, 0, 1, 1, 1, 0, 0]
    assert data["episode_ends"].tolist() == [0, 0, 0, 1, 1, 1, 0, 1]


def test_timeout_ends_an_episode_even_if_observations_are_continuous():
    raw, _ = build_dataset([(4, "unflagged")])
    raw["timeouts"][1] = True
    data = qlearning_dataset(raw)
    assert data["episode_ends"].tolist() == [0, 1, 0, 1]
    assert not data["terminals"].any()


@pytest.mark.parametrize(("error", "episode_count"), [(3e-6, 1), (1e-3, 5)])
def test_rounding_error_is_not_a_boundary(error, episode_count):
    raw, _ = build_dataset([(5, "timeout")])
    raw["observations"] = np.sin(np.float64(raw["observations"]))
    raw["next_observations"] = np.sin(np.float64(raw["next_observations"])) + error
    assert qlearning_dataset(raw)["episode_ends"].sum() == episode_count


def test_shuffled_buffer_is_detected_and_keeps_its_transitions():
    raw, _ = build_dataset([(20, "unflagged"), (30, "terminal")])
    order = np.random.default_rng(0).permutation(50)
    shuffled = {key: values[order] for key, values in raw.items()}
    assert is_shuffled(shuffled) is True
    assert is_shuffled(raw) is False
    np.testing.assert_array_equal(qlearning_dataset(shuffled)["next_observations"], shuffled["next_observations"])


@pytest.mark.parametrize("ending", ["terminal", "timeout"])
def test_flagged_episodes_of_one_step_are_not_a_shuffled_buffer(ending):
    assert not is_shuffled(build_dataset([(1, ending)] * 10)[0])


def test_input_is_neither_modified_nor_copied():
    plan = [(3, "terminal"), (3, "unflagged")]
    raw, _ = build_dataset(plan)
    data = qlearning_dataset(raw)
    np.testing.assert_equal(raw, build_dataset(plan)[0])
    assert all(np.shares_memory(data[key], raw[key]) for key in ("observations", "actions", "next_observations"))
