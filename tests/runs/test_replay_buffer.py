"""The transitions and priorities that a complete run stores, compared with what its environments recorded."""

import contextlib
import importlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gymnasium
import jax
import numpy as np
import pytest

import iql_opt
import tiny_runs

STEP_COUNT = 47
SEEDS = tiny_runs.TWO_SEEDS
OFFLINE_COUNT = tiny_runs.TINY_FLAGS["dataset_size"]
FLAGS = {"online_steps": STEP_COUNT, "seed": SEEDS, "final_episodes": 0, "normalize_observations": True}
FLAGS |= {"reward_scale": 3.0, "reward_shift": 2.0, "discount": 0.9} | tiny_runs.SHALLOW_NETWORKS
FLAGS |= {"offline_steps": 0, "distill_steps": 0}  # These phases store nothing, and each would be compiled.
OPT_FLAGS = {"collect_steps": 10, "updates_per_step": 2, "ratio_lr": 0.01}
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminals", "episode_ends"


class Recorder(gymnasium.Wrapper):
    def __init__(self, env, recorders):
        super().__init__(env)
        self.transitions = []
        recorders.append(self)

    def reset(self, **options):
        self.observation, info = super().reset(**options)
        return self.observation.copy(), info

    def step(self, action):
        next_observation, reward, terminated, truncated, info = super().step(action)
        self.transitions.append(
            (self.observation, action.copy(), reward, next_observation, terminated, terminated or truncated)
        )
        self.observation = next_observation
        return next_observation.copy(), reward, terminated, truncated, info


class RecordedRun(NamedTuple):
    script: str
    directory: Path
    data: dict
    recordings: list[dict]  # of each seed's training environment, with the columns of `data`
    offline_buffer: dict
    samples: list[dict]  # OPT only


@contextlib.contextmanager
def record_opt_samples():
    """Collect each online update's random samples, and the density ratio network's parameters before it."""
    update = iql_opt.update_online
    samples = []

    def update_and_record(args, state, replay, key, step):
        gather_spy = mock.patch.object(iql_opt, "gather_transitions", wraps=iql_opt.gather_transitions)
        priorities_spy = mock.patch.object(iql_opt, "compute_priorities", wraps=iql_opt.compute_priorities)
        with gather_spy as gather_transitions, priorities_spy as compute_priorities:
            result = update(args, state, replay, key, step)
        _, indices = gather_transitions.call_args.args
        *_, offline_batch = compute_priorities.call_args.args
        sample = {"step": step, "indices": indices, "offline": offline_batch, "ratio": state.new.params["ratio"]}
        sample |= {"count": state.new.adam["ratio"].count, "first_observation": replay.online["observations"][0]}
        jax.debug.callback(lambda sample: samples.append(jax.tree.map(np.array, sample)), sample)
        return result

    with mock.patch.object(iql_opt, "update_online", update_and_record):
        yield samples
    jax.effects_barrier()


@pytest.fixture(scope="module")
def recorded_run(request, tmp_path_factory):
    script = request.param
    module = importlib.import_module(script)
    recorders = []
    task = tiny_runs.make_toy_task(wrap=lambda env: Recorder(env, recorders))
    flags = FLAGS | OPT_FLAGS if script == "iql_opt" else FLAGS
    with record_opt_samples() as samples, mock.patch.object(module, "train", wraps=module.train) as train:
        directory = tiny_runs.run_script(script, tmp_path_factory.mktemp(script), task, **flags)
    recordings = [
        dict(zip(COLUMNS, map(np.array, zip(*env.transitions))))
        for env in recorders
        if len(env.transitions) == STEP_COUNT
    ]
    assert len(recordings) == len(SEEDS)
    _, _, replay, _ = train.call_args.args
    return RecordedRun(script, directory, task.data, recordings, replay.offline, samples)


both_backbones = pytest.mark.parametrize("recorded_run", ["iql_opt", "calql_refit"], indirect=True)


def compute_returns(rewards, episode_ends):
    """The rewards are dense, so nothing is added after a truncation."""
    episodes = np.split(rewards, np.flatnonzero(episode_ends) + 1)
    return np.array([np.polyval(episode[index:][::-1], 0.9) for episode in episodes for index in range(len(episode))])


def normalize_transitions(recording, run):
    """Standardise the observations, map the actions from [1, 5] to [-1, 1], and scale and shift the rewards."""
    offline = np.float64(run.data["observations"])
    mean, std = offline.mean(0), offline.std(0)
    columns = {name: (recording[name] - mean) / std for name in ("observations", "next_observations")}
    columns["actions"] = (recording["actions"] - 3.0) / 2
    columns["rewards"] = 3 * recording["rewards"] + 2
    columns["masks"] = 1.0 - recording["terminals"]
    if run.script.startswith("calql"):
        columns["returns"] = compute_returns(columns["rewards"], recording["episode_ends"])
    return columns


def assert_same_columns(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)


def read_checkpoint_arrays(run, seed):
    return tiny_runs.read_arrays(run.directory / f"seed-{seed}" / "checkpoint.npz")


@both_backbones
def test_online_buffer_holds_each_seeds_transitions(recorded_run):
    assert not np.array_equal(*(recording["episode_ends"] for recording in recorded_run.recordings))
    for seed, recording in zip(SEEDS, recorded_run.recordings):
        arrays, expected = read_checkpoint_arrays(recorded_run, seed), normalize_transitions(recording, recorded_run)
        ends, terminals = recording["episode_ends"], recording["terminals"]
        assert terminals.any() and (ends & ~terminals).any()
        episode_start = np.flatnonzero(ends)[-1] + 1
        assert arrays["episode_start"] == episode_start
        if "returns" in expected:
            assert np.abs(expected["returns"][ends]).min() > 1e-3  # An unwritten last return would be 0.
            expected["returns"][episode_start:] = 0  # The episode in progress has none yet.
        online = {name.removeprefix("online/"): x for name, x in arrays.items() if name.startswith("online/")}
        assert_same_columns(online, expected)
    assert not all(recording["episode_ends"][-1] for recording in recorded_run.recordings)


@both_backbones
def test_offline_buffer_holds_data_in_same_units(recorded_run):
    assert_same_columns(recorded_run.offline_buffer, normalize_transitions(recorded_run.data, recorded_run))


@both_backbones
def test_online_records_count_and_average_raw_returns_since_previous_record(recorded_run):
    counts = []
    for seed, recording in zip(SEEDS, recorded_run.recordings):
        stops = np.flatnonzero(recording["episode_ends"]) + 1
        returns = np.array([part.sum() for part in np.split(recording["rewards"], stops)[:-1]])
        previous = 0
        for metrics in tiny_runs.read_metrics(recorded_run.directory, seed):
            expected = {}
            if metrics["phase"] == "online":
                recent = returns[(previous < stops) & (stops <= metrics["step"])]
                previous = metrics["step"]
                counts.append(len(recent))
                if len(recent):
                    expected = {"online/return": recent.mean(), "online/episodes": len(recent)}
            assert {key: x for key, x in metrics.items() if key.startswith("online/")} == pytest.approx(expected)
        assert previous == STEP_COUNT
    assert min(counts) == 0 and max(counts) > 1


def compute_expected_priorities(columns, samples):
    """Balanced replay on a plain array, with the given samples. Return the priorities and their running maximum."""
    priorities, highest = np.zeros(OFFLINE_COUNT + STEP_COUNT), 1.0
    priorities[: OFFLINE_COUNT + OPT_FLAGS["collect_steps"]] = 1

    def compute_weights(ratio, batch):
        x = np.hstack([batch["observations"], batch["actions"]], dtype=np.float64)
        for name in "Dense_0", "Dense_1":
            x = np.maximum(x @ ratio[name]["kernel"] + ratio[name]["bias"], 0)
        return np.log1p(np.exp(x @ ratio["Dense_2"]["kernel"] + ratio["Dense_2"]["bias"]))[:, 0] ** 0.2

    for sample in samples:
        newest = OFFLINE_COUNT + sample["step"]
        if priorities[newest] == 0:
            priorities[newest] = highest
        assert sample["indices"].max() <= newest
        ratio, batch = sample["ratio"], {name: column[sample["indices"]] for name, column in columns.items()}
        priorities[sample["indices"]] = compute_weights(ratio, batch) / compute_weights(ratio, sample["offline"]).mean()
        highest = max(highest, priorities.max())
    return priorities, highest


@both_backbones
def test_only_opt_stores_priorities_and_they_match_sampled_batches(recorded_run):
    if recorded_run.script != "iql_opt":
        assert not [name for name in read_checkpoint_arrays(recorded_run, 0) if "priorities" in name]
        return
    offline = normalize_transitions(recorded_run.data, recorded_run)
    for seed, recording in zip(SEEDS, recorded_run.recordings):
        online, arrays = normalize_transitions(recording, recorded_run), read_checkpoint_arrays(recorded_run, seed)
        first = online["observations"][0]
        samples = [
            sample for sample in recorded_run.samples if np.allclose(sample["first_observation"], first, atol=1e-4)
        ]
        samples.sort(key=lambda sample: sample["count"])
        assert [sample["step"] for sample in samples] == np.repeat(
            range(OPT_FLAGS["collect_steps"], STEP_COUNT), 2
        ).tolist()
        assert len(np.unique([sample["indices"] for sample in samples], axis=0)) == len(
            samples
        )  # Each has its own batch.
        columns = {name: np.concatenate([offline[name], online[name]]) for name in offline}
        priorities, highest = compute_expected_priorities(columns, samples)
        assert highest > 1.1
        assert arrays["state/priorities/highest"] == pytest.approx(highest, rel=5e-5)
        for level in range(7):
            priorities = np.pad(priorities, (0, -len(priorities) % 16))
            np.testing.assert_allclose(arrays[f"state/priorities/levels/{level}"], priorities, rtol=5e-5)
            priorities = priorities.reshape(-1, 16).sum(1)
