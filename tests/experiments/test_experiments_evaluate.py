"""`experiments.evaluate` and `load_agent`: a saved run reproduces its scores, and its networks take raw values."""

import dataclasses
import json
import re
import shutil
import sys
import tarfile
from typing import get_protocol_members
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes

import iql_refit
from doc_examples import read_page
from experiments import evaluate, scripts
from experiments.errors import UsageError
from experiments.saved import RELEASED_SCRIPT_HASHES, load_agent
from experiments.script_interface import ScriptInterface
from recordings import record_with_minari
from tiny_runs import (
    ROOT,
    SCRIPTS,
    assert_same_policy,
    build_flags,
    make_toy_task,
    read_files,
    read_metrics,
    read_policy,
    run_script,
    run_until_signal,
)
from toy_robot import Slider, make_slider

SLIDER = "toy_robot:Slider-v0"


def get_logged_metrics(directory, phase="online", seed=0):
    last = [record for record in read_metrics(directory, seed) if record["phase"] == phase][-1]
    return {key: value for key, value in last.items() if key.startswith("eval/")}


def run_cli(*arguments):
    with mock.patch.object(sys, "argv", ["evaluate", *map(str, arguments)]):
        evaluate.cli()


def get_cli_error(*arguments):
    with pytest.raises(SystemExit, match="^Error: ") as raised:
        run_cli(*arguments)
    return raised.value.code


def copy_run(directory, destination, **changes):
    """Copy the run, and apply `changes` to the copy's config.json."""
    path = shutil.copytree(directory, destination) / "seed-0" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return destination


# ------------------------------------------------------------------------------------------------------------- Scores
@pytest.mark.parametrize("script", SCRIPTS)
def test_default_episodes_reproduce_the_logged_scores_without_writing(script, reference_run):
    directory = reference_run(script)
    before = read_files(directory), {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    assert load_agent(directory, env=SLIDER).evaluate() == get_logged_metrics(directory)
    assert (
        load_agent(directory, env=SLIDER, offline=True).evaluate()
        == get_logged_metrics(directory, "offline")
        != get_logged_metrics(directory)
    )
    assert (read_files(directory), {path: path.stat().st_mtime_ns for path in directory.rglob("*")}) == before


def test_cpr_also_selects_archived_actors(reference_run):
    agent = load_agent(reference_run("iql_cpr"), env=SLIDER)
    assert len(np.unique(agent.act(np.ones((200, 3))).round(4))) == 3  # the current actor and two archived ones


def test_cli_evaluates_every_seed_or_the_selected_one(reference_run, capsys):
    directory = reference_run("iql_refit", seed=(0, 1))
    scores = [get_logged_metrics(directory, seed=seed)["eval/score"] for seed in (0, 1)]

    def get_output_lines(*arguments):
        capsys.readouterr()
        run_cli(*arguments, "--env", SLIDER)
        return capsys.readouterr().out.splitlines()

    first, second, mean = get_output_lines(directory)
    assert first.startswith(f"Seed 0: score {scores[0]:.6g} ±") and first.endswith(f"logged {scores[0]:.6g} over 2.")
    assert second.startswith(f"Seed 1: score {scores[1]:.6g} ±")
    assert mean.startswith(f"Mean of 2 seeds: {np.mean(scores):.6g} ±")
    assert get_output_lines(directory, "--seed", 1) == get_output_lines(directory / "seed-1") == [second]
    assert "over 13 episodes" in get_output_lines(directory, "--seed", 1, "--episodes", 13)[0]
    assert get_output_lines(directory, "--seed", 1, "--episode-seed", 1) == [second]
    assert get_output_lines(directory, "--seed", 1, "--episode-seed", 5) != [second]
    with pytest.raises(UsageError, match="several seeds"):
        load_agent(directory, env=SLIDER)


def test_archived_result_scores_as_before_the_extension(reference_run, tmp_path):
    short = reference_run("iql_refit", online_steps=20)
    longer = run_script("iql_refit", shutil.copytree(short, tmp_path / "run"))
    archived = longer / "seed-0" / "online-20"
    assert load_agent(archived, env=SLIDER).evaluate() == get_logged_metrics(short) != get_logged_metrics(longer)
    assert load_agent(archived, env=SLIDER, offline=True).evaluate() == get_logged_metrics(short, "offline")


def test_snapshots_hold_the_networks_of_their_step(reference_run, tmp_path, capsys):
    directory = run_script("iql_refit", tmp_path / "run", snapshot_every=2)
    records = {(record["phase"], record["step"]): record for record in read_metrics(directory)}
    for phase, step in ("offline", 6), ("offline", 12), ("distill", 6), ("online", 10), ("online", 20):
        agent = load_agent(directory, env=SLIDER, phase=phase, step=step)
        assert agent.evaluate(1)["eval/score"] == records[phase, step]["eval/score"]

    run_cli(directory, "--env", SLIDER, "--phase", "online", "--step", 10)
    assert capsys.readouterr().out.endswith(f"logged {records['online', 10]['eval/score']:.6g} over 1.\n")
    run_cli(directory, "--env", SLIDER, "--phase", "online", "--step", 2)
    assert capsys.readouterr().out.endswith(").\n")
    assert "'distill': [2, 4, 6, 8]" in get_cli_error(directory, "--phase", "distill", "--step", 3)

    branch = run_script("iql_refit", tmp_path / "branch", from_offline=directory, snapshot_every=2)
    assert f"in the parent, {directory}" in get_cli_error(branch, "--phase", "offline", "--step", 6)


@pytest.mark.parametrize("script", ["iql_refit", "calql_cpr"])
def test_deleted_policy_file_is_restored(script, reference_run, tmp_path, capsys):
    directory = shutil.copytree(reference_run(script), tmp_path / "run")
    paths = set(directory.rglob("*"))
    (directory / "seed-0" / "policy.npz").unlink()
    run_cli(directory, "--env", SLIDER, "--restore-policy")
    assert_same_policy(directory, reference_run(script))
    assert set(directory.rglob("*")) == paths
    run_cli(directory, "--env", SLIDER, "--restore-policy")
    assert capsys.readouterr().out.endswith("policy.npz already exists.\n")


def test_unfinished_run_is_evaluated_at_its_checkpoint(reference_run, tmp_path, capsys):
    run_until_signal("iql_refit", tmp_path, "offline", 6)
    run_cli(tmp_path, "--env", SLIDER, "--episodes", 1)
    last = capsys.readouterr().out.splitlines()[-1]
    (record,) = [
        record
        for record in read_metrics(reference_run("iql_refit"))
        if (record["phase"], record["step"]) == ("offline", 6)
    ]
    assert f"score {record['eval/score']:.6g} ±" in last and "unfinished" in last
    assert "has no offline.npz" in get_cli_error(tmp_path, "--env", SLIDER, "--offline")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seed", "3"], "has no seed 3, only 0"),
        (["--episodes", "0"], "--episodes must be from 1 to 1,000,000"),
        (["--episode-seed", "-1"], "--episode-seed must be from 0"),
        (["--script", "absent.py"], "There is no script"),
        (["--script", ROOT / "bandit2d.py"], "does not define .*read_checkpoint"),
        (["--script", "calql_refit"], "does not fit the networks"),
        (["--env", "MountainCarContinuous-v0"], r"observations of shape \(3,\), not \(2,\)"),
        (["--env", "no_such_module:Robot-v0"], "no_such_module"),
        (["--video-width", "100"], "need --video"),
        (["--step", "5"], "--phase and --step must be given together"),
        (["--phase", "online", "--step", "5"], "no snapshot of online step 5. Only a run with --snapshot-every"),
        (["--phase", "online", "--step", "5", "--offline"], "--offline cannot be combined"),
        (["--restore-policy", "--offline"], "--restore-policy uses the latest checkpoint"),
    ],
)
def test_invalid_option_is_rejected_with_its_cause(arguments, message, reference_run):
    assert re.search(message, get_cli_error(reference_run("iql_refit"), "--env", SLIDER, *arguments))


def test_missing_or_corrupt_directory_is_rejected_with_its_cause(reference_run, tmp_path):
    assert "There is no directory" in get_cli_error(tmp_path / "absent")
    directory = copy_run(reference_run("iql_refit"), tmp_path / "run", hidden_size=17)
    assert f"Did you mean {directory}?" in get_cli_error(tmp_path)
    assert "does not fit" in get_cli_error(directory, "--env", SLIDER)
    (directory / "seed-0" / "checkpoint.npz").write_bytes(b"PK")
    assert "Cannot read" in get_cli_error(directory, "--env", SLIDER)
    (directory / "seed-0" / "checkpoint.npz").unlink()
    assert "has no checkpoint.npz" in get_cli_error(directory, "--env", SLIDER)
    (directory / "seed-0" / "config.json").write_text("[]")
    assert "config.json" in get_cli_error(directory, "--env", SLIDER)


# ----------------------------------------------------------------------------------------------------------- Networks
@pytest.fixture(scope="module")
def normalized_run(tmp_path_factory):
    """A run of a caller's Task, with its agent. Its actions lie in [1, 5]."""
    task = make_toy_task()._replace(score=lambda total, info: 100 + total + info["position"])
    directory = run_script("iql_refit", tmp_path_factory.mktemp("task"), task, env=None, normalize_observations=True)
    return directory, task, load_agent(directory, task=task._replace(data={}))


def apply_network(directory, network, x):
    """Return the output and the hidden activations of a network in the checkpoint, computed with NumPy."""
    with np.load(directory / "seed-0" / "checkpoint.npz") as file:
        layers = [[file[f"state/agent/params/{network}/Dense_{i}/{p}"] for p in ("kernel", "bias")] for i in range(3)]
    hidden = []
    for kernel, bias in layers[:2]:
        hidden.append(x := np.maximum(x @ kernel + bias, 0))
    return x @ layers[2][0] + layers[2][1], hidden


def test_custom_task_is_required_and_its_score_is_used(normalized_run):
    directory, _, agent = normalized_run
    assert agent.evaluate() == get_logged_metrics(directory) and get_logged_metrics(directory)["eval/score"] > 50
    assert "a custom Task" in get_cli_error(directory)


def test_the_networks_take_raw_observations_and_actions(normalized_run):
    directory, task, agent = normalized_run
    observations, actions = task.data["observations"], task.data["actions"]
    states = (observations - observations.mean(0)) / observations.std(0)
    pairs = np.hstack([states, (actions - 3) / 2])
    assert agent.act(observations) == pytest.approx(
        3 + 2 * np.tanh(apply_network(directory, "actor", states)[0]), abs=1e-4
    )
    assert agent.state_values(observations) == pytest.approx(
        apply_network(directory, "critic/v", states)[0][:, 0], abs=1e-4
    )
    outputs, hidden = zip(*(apply_network(directory, f"critic/{name}", pairs) for name in ("q1", "q2")))
    assert agent.q_values(observations, actions) == pytest.approx(np.array(outputs)[..., 0], abs=1e-4)
    out_of_bounds = apply_network(directory, "critic/q1", np.array([*states[0], 3.0]))[0]
    assert agent.q_values(observations[0], [9.0])[0] == pytest.approx(out_of_bounds[0], abs=1e-4)

    dormant = [layer.mean(0) <= 0.1 * layer.mean() for layers in hidden for layer in layers]
    assert agent.diagnostics(observations, actions)["critic/dormant"] == np.mean(dormant) > 0


def test_exploration_samples_new_actions_within_the_bounds(normalized_run):
    agent = normalized_run[2]
    first, second = (agent.act(np.zeros((60, 3)), explore=True) for _ in range(2))
    assert first.std() > 0.1 and not np.array_equal(first, second)
    assert all(action in agent.make_env().action_space for action in first)


@settings(max_examples=6)
@given(shape=array_shapes(min_dims=0, max_dims=3, max_side=2))
def test_batched_results_equal_single_results(shape, normalized_run):
    agent = normalized_run[2]
    observations = np.random.default_rng(0).normal(size=(*shape, 3))
    actions = agent.act(observations)
    values = agent.q_values(observations, actions)
    assert (actions.shape, values.shape) == ((*shape, 1), (2, *shape))
    for index in np.ndindex(shape):
        assert actions[index] == pytest.approx(agent.act(observations[index].tolist()), abs=1e-5)
        assert values[:, *index] == pytest.approx(agent.q_values(observations[index], actions[index]), abs=1e-5)


def test_values_of_the_wrong_shape_are_rejected(normalized_run):
    agent = normalized_run[2]
    with pytest.raises(UsageError, match=r"shape ends in \(3,\)"):
        agent.act(np.zeros((3, 2)))
    with pytest.raises(UsageError, match="one action"):
        agent.q_values(np.zeros((4, 3)), np.zeros((5, 1)))
    with pytest.raises(UsageError, match="at least 10 observations"):
        agent.diagnostics(np.zeros((4, 3)), np.zeros((4, 1)))


def test_opts_new_critic_is_available_only_after_the_offline_phase(reference_run):
    directory, pair = reference_run("iql_opt"), (np.zeros(3), [3.0])
    agent = load_agent(directory, env=SLIDER)
    assert (agent.q_values(*pair, new_critic=True) != agent.q_values(*pair)).all()
    with pytest.raises(UsageError, match="after its offline phase"):
        load_agent(directory, env=SLIDER, offline=True).q_values(*pair, new_critic=True)


def test_dict_observations_are_flattened_as_in_the_run(tmp_path):
    box = spaces.Box(-np.inf, np.inf, (1,))
    space = spaces.Dict([("z", box), ("arm", spaces.Dict(gear=spaces.Discrete(2)))])  # not in sorted order

    def to_dict(x):
        return {"arm": {"gear": (x[..., 1] > 3).astype(int)}, "z": x[..., :1]}

    flat = make_toy_task()
    data = flat.data | {key: to_dict(flat.data[key]) for key in ("observations", "next_observations")}
    task = iql_refit.Task(lambda: gymnasium.wrappers.TransformObservation(flat.make_env(), to_dict, space), data)
    agent = load_agent(run_script("iql_refit", tmp_path, task), task=task)
    assert agent.evaluate() == get_logged_metrics(tmp_path)

    items = [to_dict(record) for record in flat.data["observations"]]
    x, file = np.array([spaces.flatten(space, item) for item in items]), read_policy(tmp_path)
    for index in 0, 1:
        x = np.maximum(x @ file[f"kernel_{index}"] + file[f"bias_{index}"], 0)
    expected = 3 + 2 * np.tanh(x @ file["kernel_2"] + file["bias_2"])
    assert agent.act(data["observations"]) == pytest.approx(expected, abs=1e-4)
    assert agent.act(items[5]) == pytest.approx(expected[5], abs=1e-4)
    with pytest.raises(UsageError, match="must be a dictionary with the keys"):
        agent.act(np.zeros(3))
    with pytest.raises(UsageError, match=r"must be in Discrete\(2\)"):
        agent.act({"arm": {"gear": -1}, "z": [0.0]})


# --------------------------------------------------------------------------------------------------------- Trusted code
@pytest.fixture(scope="module")
def edited_script(tmp_path_factory):
    """A copy under the same name, whose new flag changes the networks but not their shapes, and a run of it."""
    path, source = tmp_path_factory.mktemp("copy") / "iql_refit.py", (ROOT / "iql_refit.py").read_text("utf-8")
    for old, new in {
        "class Range(": "import enum\nActivation = enum.Enum('Activation', 'RELU GELU')\nclass Range(",
        "    reset_std: ": "    activation: Activation = Activation.RELU\n    reset_std: ",
        "nn.relu(x)": "(nn.gelu if network.args.activation is Activation.GELU else nn.relu)(x)",
    }.items():
        assert old in source
        source = source.replace(old, new)
    path.write_text(source, "utf-8")
    module = scripts.load_script(path).module
    flags = build_flags(
        "iql_refit", run_dir=path.parent / "run", refit=False, online_steps=0, activation=module.Activation.GELU
    )
    return path, module.main(module.Args(**flags))


def test_run_of_an_edited_copy_needs_that_copy(edited_script):
    path, directory = edited_script
    assert load_agent(directory, script=path, env=SLIDER).evaluate() == get_logged_metrics(directory)
    assert "policy.npz cannot describe" in get_cli_error(
        directory, "--env", SLIDER, "--script", path, "--restore-policy"
    )
    assert "Another version of iql_refit.py wrote" in get_cli_error(directory, "--env", SLIDER)
    assert "set --activation, which iql_refit.py does not have" in get_cli_error(
        directory, "--env", SLIDER, "--script", "iql_refit"
    )


def test_copy_with_a_new_flag_loads_an_earlier_run_with_its_default(edited_script, reference_run, capsys):
    directory = reference_run("iql_refit")
    assert load_agent(directory, script=edited_script[0], env=SLIDER).evaluate() == get_logged_metrics(directory)
    assert "not the version of the script that wrote" in capsys.readouterr().err


@pytest.fixture
def untrusted_module(tmp_path, monkeypatch):
    """A module in the current directory, which creates a marker file when it is imported."""
    (tmp_path / "untrusted.py").write_text("open('marker', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"script": "untrusted"}, "--script"),
        ({"script": "./untrusted.py"}, "--script"),
        ({"env": "untrusted:Robot-v0"}, "--env"),
        ({"env": "minari:lab/untrusted-v0"}, "--env"),
    ],
)
def test_module_named_only_in_the_config_is_not_imported(changes, remedy, untrusted_module, reference_run, tmp_path):
    assert remedy in get_cli_error(copy_run(reference_run("iql_refit"), tmp_path / "run", **changes))


@pytest.fixture(scope="module")
def minari_run(tmp_path_factory):
    """A run whose dataset has been deleted. Its evaluation environment has another gravity and time limit."""
    root = tmp_path_factory.mktemp("minari")
    with mock.patch.dict("os.environ", MINARI_DATASETS_PATH=str(root / "datasets")):
        eval_env = gymnasium.make("Pendulum-v1", g=1.6, max_episode_steps=4)
        record_with_minari("lab/swing-v0", gymnasium.make("Pendulum-v1", max_episode_steps=6), 10, eval_env=eval_env)
        run_script("iql_refit", root / "run", env=None, dataset="minari:lab/swing-v0", max_episode_steps=None)
    shutil.rmtree(root / "datasets")
    return root / "run"


def copy_run_with_spec(directory, destination, key, **changes):
    origin = json.loads((directory / "seed-0" / "config.json").read_text())["origin"]
    origin["minari"][key] |= changes
    return copy_run(directory, destination, origin=origin)


def test_minari_run_is_evaluated_in_its_evaluation_environment_without_its_dataset(minari_run):
    assert load_agent(minari_run).evaluate() == get_logged_metrics(minari_run)
    assert get_logged_metrics(minari_run)["eval/length"] == 4


@pytest.mark.parametrize("key", ["env_spec", "eval_env_spec"])
@pytest.mark.parametrize("wrapper", [False, True])
def test_entry_point_in_minari_metadata_is_not_imported(key, wrapper, minari_run, untrusted_module, tmp_path):
    change = {"entry_point": "untrusted:Robot"}
    if wrapper:
        change = {"additional_wrappers": [change | {"name": "Robot", "kwargs": {}}]}
    directory = copy_run_with_spec(minari_run, tmp_path / "run", key, **change)
    assert "--env untrusted:Pendulum-v1" in get_cli_error(directory)
    assert "executes 'untrusted:Robot'" in get_cli_error(directory, "--env", "toy_robot:Pendulum-v1")


def test_env_option_trusts_the_package_of_a_minari_entry_point(minari_run, tmp_path, monkeypatch):
    (tmp_path / "swing.py").write_text("from gymnasium.envs.classic_control import PendulumEnv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    directory = copy_run_with_spec(minari_run, tmp_path / "run", "eval_env_spec", entry_point="swing:PendulumEnv")
    assert load_agent(directory, env="swing:Pendulum-v1").evaluate() == get_logged_metrics(minari_run)


def test_exception_in_step_is_reported(normalized_run):
    class Stub(Slider):
        def step(self, action):
            raise NotImplementedError

    directory, task, _ = normalized_run
    with pytest.raises(UsageError, match="raised NotImplementedError"):
        load_agent(directory, task=task._replace(make_env=Stub)).evaluate()


# ---------------------------------------------------------------------------------------------------- Earlier releases
@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for name in "format-1", "format-2":
        with tarfile.open(ROOT / "tests" / "data" / f"{name}.tar.xz") as archive:
            archive.extractall(root / name, (member for member in archive if "/finished/" in member.name))
    return root


@pytest.mark.parametrize("variant", ["format-1/{}", "format-2/{}", "format-2/{}-normalized"])
@pytest.mark.parametrize("script", RELEASED_SCRIPT_HASHES)
def test_released_run_reproduces_its_scores(script, variant, released_runs):
    directory = released_runs / variant.format(script) / "finished"
    for phase in "offline", "online":
        metrics = load_agent(directory, env=SLIDER, offline=phase == "offline").evaluate()
        assert metrics["eval/score"] == pytest.approx(get_logged_metrics(directory, phase)["eval/score"], rel=1e-5)


def test_run_of_an_edited_released_script_needs_the_script_option(released_runs, tmp_path):
    directory = copy_run(released_runs / "format-2/iql_refit/finished", tmp_path / "run", script_sha256="0" * 64)
    assert "Another version of iql_refit.py wrote" in get_cli_error(directory, "--env", SLIDER)
    score = load_agent(directory, env=SLIDER, script="iql_refit").evaluate()["eval/score"]
    assert score == pytest.approx(get_logged_metrics(directory)["eval/score"], rel=1e-5)


def test_only_format_1_needs_its_data_to_normalize_observations(released_runs, tmp_path):
    """Formats 1 and 2 computed the same statistics, so a run of format 2 without them serves as one of format 1."""
    original = released_runs / "format-2/iql_refit-normalized/finished"
    expected = pytest.approx(get_logged_metrics(original)["eval/score"], rel=1e-5)
    random_run = copy_run(original, tmp_path / "random", format=1)
    with np.load(original / "seed-0" / "checkpoint.npz") as file:
        arrays = {name: file[name] for name in file if not name.startswith("observation_")}
    np.savez(random_run / "seed-0" / "checkpoint.npz", **arrays)
    assert load_agent(random_run, env=SLIDER).evaluate()["eval/score"] == expected

    file_run = copy_run(random_run, tmp_path / "file", dataset="moved.npz")
    assert "Give its data with --dataset" in get_cli_error(file_run, "--env", SLIDER)
    data = iql_refit.collect_random(iql_refit.Args(dataset_size=60), make_slider)
    columns = {name: data[name] for name in data if name != "episode_ends"}
    columns["timeouts"] = data["episode_ends"] > data["terminals"]
    np.savez(tmp_path / "data.npz", **columns)
    assert load_agent(file_run, env=SLIDER, dataset=str(tmp_path / "data.npz")).evaluate()["eval/score"] == expected
    assert load_agent(file_run, task=iql_refit.Task(make_slider, data)).evaluate()["eval/score"] == expected
    np.savez(tmp_path / "other.npz", **columns | {"rewards": data["rewards"] + 1})
    assert "not the data" in get_cli_error(file_run, "--env", SLIDER, "--dataset", tmp_path / "other.npz")


# -------------------------------------------------------------------------------------------------------------- Manual
def test_manual_lists_every_option():
    options = {scripts.format_option(field.name) for field in dataclasses.fields(evaluate.Args)} - {"--run-dir"}
    section = read_page("docs/custom-tasks.md").partition("## Using a saved run")[2].partition("### Video")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"--[\w-]+", " ".join(first_cells))) == options


def test_manual_lists_the_script_interface():
    table = read_page("docs/custom-tasks.md").partition("### The script interface")[2].partition("|---|")[2]
    assert set(re.findall(r"`(\w+)`", table)) == get_protocol_members(ScriptInterface) | {"compute_state_values"}
