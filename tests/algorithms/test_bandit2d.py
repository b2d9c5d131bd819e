"""The bandit: its mathematics against NumPy, that it learns, and the command."""

import contextlib
import dataclasses
import io
import json
import runpy
import shutil
import sys
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.image import imread

import bandit2d
from bandit2d import Args, Batch

SHORT_FLAGS = ["--offline-steps", "8001", "--distill-steps", "1000", "--online-steps", "8003", "--controls"]
ARMS = ["IQL", "IQL + expert data", "IQL + REFIT", "IQL + std reset", "IQL + REFIT with teacher's std"]


def jit_with_optimized_loop(function, jit=jax.jit, **options):
    """`jax.jit`, with the optimisation that conftest.py disables. `run_steps` runs for longer than it compiles."""
    if getattr(function, "__name__", None) == "run_steps":
        options["compiler_options"] = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": False}
    return jit(function, **options)


def compute_numpy_reward(actions):
    low = 0.5 * np.exp(-8 * ((actions + 0.5) ** 2).sum(-1))
    high = np.exp(-8 * ((actions - 0.5) ** 2).sum(-1))
    return np.maximum(low, high)


def apply_numpy_mlp(layers, inputs):
    """Return the output and the hidden pre-activations."""
    layers, hidden = jax.device_get(layers), []
    for name in ("Dense_0", "Dense_1"):
        hidden.append(inputs @ layers[name]["kernel"] + layers[name]["bias"])
        inputs = np.maximum(hidden[-1], 0)
    return inputs @ layers["Dense_2"]["kernel"] + layers["Dense_2"]["bias"], np.array(hidden)


def are_trees_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def run_cli(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["bandit2d.py", *map(str, flags)])
    bandit2d.cli()


@pytest.fixture(scope="module")
def agent():
    return jax.jit(bandit2d.init_agent)(jax.random.key(1), bandit2d.make_data())


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """The script, copied alone into an empty directory and run there as `__main__`."""
    directory = tmp_path_factory.mktemp("bandit")
    shutil.copy(bandit2d.__file__, directory)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        patch.chdir(directory)
        patch.setattr(sys, "argv", ["bandit2d.py", *SHORT_FLAGS])
        patch.setattr(jax, "jit", jit_with_optimized_loop)
        runpy.run_path("bandit2d.py", run_name="__main__")
    (run_dir,) = (directory / "runs").iterdir()
    return run_dir, stdout.getvalue()


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(bandit2d, "train", lambda args: pytest.fail("train was called"))


def test_reward_has_a_low_and_a_high_peak_with_low_reward_between():
    actions = np.random.default_rng(0).uniform(-1, 1, (1100, 2))
    actions[:3] = [[-0.5, -0.5], [0.5, 0.5], [0, 0]]
    rewards = np.asarray(bandit2d.compute_reward(jnp.asarray(actions)))
    np.testing.assert_allclose(rewards[:3], [0.5, 1, np.exp(-4)], rtol=1e-6)
    np.testing.assert_allclose(rewards, compute_numpy_reward(actions), atol=1e-6)


def test_offline_data_covers_only_the_low_peak_and_expert_data_the_high_one():
    actions, rewards = jax.device_get(bandit2d.make_data())
    offline, expert = actions[:1000], actions[1000:]
    assert len(expert) == 100 and np.abs(actions).max() <= 1
    assert offline.sum(-1).max() < 0 < expert.sum(-1).min()
    np.testing.assert_allclose([offline.mean(0), expert.mean(0)], [[-0.5, -0.5], [0.5, 0.5]], atol=0.04)
    np.testing.assert_allclose(offline.std(0), 0.15, atol=0.01)
    np.testing.assert_allclose(rewards, compute_numpy_reward(actions), atol=1e-6)


def test_policy_and_fau_match_numpy(agent):
    output, hidden = apply_numpy_mlp(agent.actor["layers"], np.ones(1))
    mean, std, fau = jax.jit(bandit2d.apply_actor)(agent.actor | {"log_std": np.float32([-9, 9])})
    np.testing.assert_allclose(mean, np.tanh(output), atol=1e-6)
    np.testing.assert_allclose(std, np.exp([-5, 2]), rtol=1e-6)
    assert 0 < fau == (hidden > 0).mean() < 1


def test_iql_loss_and_its_gradients_match_numpy(agent):
    rng = np.random.default_rng(0)
    actions, rewards = rng.uniform(-3, 3, (64, 2)), rng.uniform(size=64)
    actor = agent.actor | {"log_std": np.float32([-0.3, 0.4])}
    target_q = jax.tree.map(lambda leaf: 2 * np.asarray(leaf), agent.target_q)
    inputs = np.c_[np.ones(64), actions]
    q_values, target = (
        np.array([apply_numpy_mlp(q, inputs)[0][:, 0] for q in qs]) for qs in (agent.critics["q"], target_q)
    )
    advantages = target.min(0) - apply_numpy_mlp(agent.critics["value"], np.ones(1))[0]
    expectile, weights = np.abs(0.9 - (advantages < 0)), np.minimum(np.exp(10 * advantages), 100)
    assert (advantages < 0).any() and (weights == 100).any()
    errors = (actions - np.tanh(apply_numpy_mlp(actor["layers"], np.ones(1))[0])) / np.exp(actor["log_std"])
    negative_log_probs = (errors**2 / 2 + actor["log_std"] + np.log(2 * np.pi) / 2).sum(-1)
    expected = (expectile * advantages**2 + ((q_values - rewards) ** 2).sum(0) + weights * negative_log_probs).mean()

    loss_and_gradients = jax.jit(jax.value_and_grad(bandit2d.compute_iql_loss, (0, 1)))
    loss, (actor_gradient, gradient) = loss_and_gradients(actor, agent.critics, target_q, Batch(actions, rewards))
    np.testing.assert_allclose(loss, expected, rtol=1e-4)
    np.testing.assert_allclose(actor_gradient["log_std"], weights @ (1 - errors**2) / 64, rtol=1e-4)
    # The actor's weights depend on V, and must add nothing to its gradient.
    np.testing.assert_allclose(gradient["value"]["Dense_2"]["bias"], -2 * (expectile * advantages).mean(), rtol=1e-4)
    head_gradients = [q["Dense_2"]["bias"][0] for q in gradient["q"]]
    np.testing.assert_allclose(head_gradients, 2 * (q_values - rewards).mean(1), rtol=1e-4)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(percent=st.integers(0, 100), seed=st.integers(0, 1000))
@example(percent=29, seed=0)
@example(percent=0, seed=0)
@example(percent=100, seed=0)
def test_mask_freezes_the_floor_of_the_ratio_in_units_of_every_layer(percent, seed):
    shapes = {"Dense_0": (1, 100), "Dense_1": (100, 100), "Dense_2": (100, 2)}
    layers = {name: {"kernel": np.zeros(shape), "bias": np.zeros(shape[1])} for name, shape in shapes.items()}
    mask = jax.device_get(bandit2d.make_freeze_mask(jax.random.key(seed), {"layers": layers}, percent / 100))
    for name, shape in shapes.items():
        layer = mask["layers"][name]
        assert layer["bias"].sum() == int(Fraction(percent, 100) * shape[1])
        assert layer["kernel"].shape == shape and (layer["kernel"] == layer["bias"]).all()
    if 10 <= percent <= 90:
        assert not are_trees_equal(mask["layers"]["Dense_0"]["bias"], mask["layers"]["Dense_1"]["bias"])


def test_student_imitates_teacher_while_frozen_units_and_log_std_keep_initial_values(agent):
    teacher, key = agent.actor | {"log_std": np.float32([-2, -2])}, jax.random.key(2)
    distill = jax.jit(lambda steps: bandit2d.distill_actor(teacher, key, 0.5, steps))
    initial, student = jax.device_get([distill(0), distill(1000)])
    actions = [np.tanh(apply_numpy_mlp(actor["layers"], np.ones(1))[0]) for actor in (teacher, initial, student)]
    assert np.abs(actions[1] - actions[0]).max() > 0.05
    np.testing.assert_allclose(actions[2], actions[0], atol=1e-3)
    assert are_trees_equal(student["log_std"], np.zeros(2))

    mask = jax.device_get(jax.jit(lambda: bandit2d.make_freeze_mask(jax.random.split(key)[1], initial, 0.5))())
    for frozen, before, after in zip(*(jax.tree.leaves(tree["layers"]) for tree in (mask, initial, student))):
        assert are_trees_equal(after[frozen], before[frozen]) and not are_trees_equal(after, before)


def test_arms_differ_only_in_what_defines_them(agent):
    initial_optimizer_state = agent.actor_optimizer_state
    trained = agent._replace(actor_optimizer_state=jax.tree.map(np.ones_like, initial_optimizer_state))
    teacher, student = agent.actor, jax.tree.map(lambda leaf: np.asarray(leaf) + 1, agent.actor)
    expected = [  # The source of the layers, the source of log_std, and buffer_size.
        (teacher, teacher, 1000),
        (teacher, teacher, 1100),
        (student, student, 1000),
        (teacher, student, 1000),
        (student, teacher, 1000),
    ]
    arms = bandit2d.init_online_agents(trained, student)
    for name, (layers, log_std, size) in zip(ARMS, expected):
        actor = {"layers": layers["layers"], "log_std": log_std["log_std"]}
        assert are_trees_equal(
            arms[name], trained._replace(actor=actor, actor_optimizer_state=initial_optimizer_state, buffer_size=size)
        ), name


def test_command_writes_the_figure_and_csv_files_at_the_exact_budgets(short_run):
    run_dir, stdout = short_run
    assert imread(run_dir / "figure1.png").std() > 0
    assert json.loads((run_dir / "config.json").read_text())["offline_steps"] == 8001
    curves = pd.read_csv(run_dir / "curves.csv")
    assert curves.groupby("arm").step.max().to_dict() == {"offline": 8001} | dict.fromkeys(ARMS, 8003)
    np.testing.assert_allclose(
        curves["return"], compute_numpy_reward(curves[["action_x", "action_y"]].values), atol=1e-5
    )
    assert all(arm in stdout for arm in ARMS) and run_dir.name in stdout


def test_offline_training_finds_the_low_peak_and_online_training_can_leave_it(short_run):
    results = pd.read_csv(short_run[0] / "results.csv", index_col="arm")
    np.testing.assert_allclose(results[["return_before", "return_after"]], 0.5, atol=0.01)
    assert (results.std_before < 0.2).all() and results.std_after["IQL + REFIT"] == 1
    assert (results.return_final[["IQL + expert data", "IQL + REFIT"]] > 0.9).all()
    # Plain IQL's std is too narrow to find the high peak, so it improves only if expert samples leak into its buffer.
    assert results.return_final["IQL"] == pytest.approx(0.5, abs=0.01)


def test_summary_distinguishes_reaching_the_high_peak_from_ending_on_it():
    paths = {("offline", 3): [0, -0.5], ("offline", 1): [0, -0.4], ("A", 3): [-0.5, 0.5, 0], ("A", 1): [0, 0.3, 0.4]}
    curves = pd.DataFrame(
        {"arm": arm, "seed": seed, "step": 10 * index, "action_x": x, "action_y": x, "return": x, "fau": x, "std": x}
        for (arm, seed), path in paths.items()
        for index, x in enumerate(path)
    )
    results = bandit2d.summarize_curves(curves)
    columns = ["high_peak", "steps_to_peak", "fau_before", "fau_after", "fau_final"]
    assert results.loc[("A", 3), columns].tolist() == [False, 10, -0.5, -0.5, 0]
    assert results.loc[("A", 1), columns].tolist() == [True, 20, -0.4, 0, 0.4]
    assert "A 0.200 +- 0.283 1/2 15 +- 7" in " ".join(bandit2d.format_table(results).split())


def test_finished_run_is_reported_again_without_training(short_run, monkeypatch, capsys, forbid_training):
    run_dir, stdout = short_run
    run_cli(monkeypatch, *SHORT_FLAGS, "--run-dir", run_dir)
    assert capsys.readouterr().out.splitlines()[:-1] == stdout.splitlines()[:-1]


def test_other_settings_are_rejected_without_modifying_the_results(short_run, monkeypatch, forbid_training):
    run_dir = short_run[0]
    files = {path: path.read_bytes() for path in run_dir.iterdir()}
    with pytest.raises(SystemExit, match="freeze_ratio was 0.5, now 0.25"):
        run_cli(monkeypatch, *SHORT_FLAGS, "--freeze-ratio", 0.25, "--run-dir", run_dir)
    assert {path: path.read_bytes() for path in run_dir.iterdir()} == files


def test_locked_directory_is_rejected(short_run, monkeypatch, forbid_training):
    with FileLock(short_run[0] / ".lock"), pytest.raises(SystemExit, match="another run is still writing"):
        run_cli(monkeypatch, *SHORT_FLAGS, "--run-dir", short_run[0])


def test_each_setting_and_each_edit_of_the_script_gets_its_own_default_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = dict(seed=(1,), offline_steps=1, distill_steps=1, online_steps=1, freeze_ratio=1, controls=True)
    directories = {
        bandit2d.prepare_run_directory(dataclasses.replace(Args(), **{name: new})) for name, new in changes.items()
    }
    directories |= {bandit2d.prepare_run_directory(Args()), bandit2d.prepare_run_directory(Args())}
    (tmp_path / "edited.py").write_text("edited")
    monkeypatch.setattr(bandit2d, "__file__", "edited.py")
    assert len(directories | {bandit2d.prepare_run_directory(Args())}) == len(changes) + 2


@pytest.mark.parametrize(("name", "text"), [("figure1.png", "mine"), ("config.json", "{"), ("config.json", "[1]")])
def test_directory_with_other_files_is_rejected(tmp_path, monkeypatch, forbid_training, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match="choose another --run-dir"):
        run_cli(monkeypatch, "--run-dir", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize(
    "flags",
    [
        "--seed",
        "--seed 1 1",
        "--seed -1",
        "--seed 4294967296",
        "--offline-steps -1",
        "--distill-steps 10000001",
        "--online-steps 200001",
        "--freeze-ratio 1.5",
        "--freeze-ratio nan",
    ],
)
def test_bad_flag_is_named_before_anything_is_written(tmp_path, monkeypatch, forbid_training, flags):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"error: {flags.split()[0]} "):
        run_cli(monkeypatch, *flags.split())
    assert not any(tmp_path.iterdir())
