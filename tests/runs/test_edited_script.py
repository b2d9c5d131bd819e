"""An edit to a copy of a script takes effect, and earlier runs can still be resumed and branched from."""

import functools
import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from doc_examples import get_code_blocks
from experiments import report
from experiments.saved import load_agent
from tiny_runs import (
    ROOT,
    SHALLOW_NETWORKS,
    assert_same_run,
    build_cli_arguments,
    get_cli_error,
    get_default_run_directory,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    read_policy,
    read_untimed_metrics,
    run_script,
    run_until_signal,
)

NO_TRAINING = {"offline_steps": 0, "online_steps": 0, "final_episodes": 0}

# An edit is (the start of the top-level definition that contains it, the text to replace there, the new text).
ACTOR_GELU = "def apply_hidden_layers", "nn.relu(x)", "(nn.gelu if isinstance(network, Actor) else nn.relu)(x)"
CRITIC_GELU = "def apply_hidden_layers", "nn.relu(x)", "(nn.gelu if isinstance(network, Critic) else nn.relu)(x)"
NETWORK_EDITS = (
    ("Q_NETWORK_COUNT", "= 2", "= 3"),
    ("def apply_hidden_layers", "nn.relu(x)", "nn.PReLU(negative_slope_init=0.01)(x)"),
)
NEW_FLAGS = """
    widths: Annotated[tuple[int, ...], SIZE] = (16, 16)
    newest: Annotated[int | None, SIZE, LATER, tyro.conf.arg(aliases=["-n"])] = None
    pair: Annotated[tuple[float, str], Needs(lambda args: args.newest)] = (0.5, "a")
    notes: Annotated[Path | None, FREE] = None
    verbose: tyro.conf.FlagConversionOff[bool] = False
    batch_size:"""
SAMPLE_NEWEST = """if args.newest:
        indices = step - jax.random.randint(key, (args.batch_size,), 0, jnp.minimum(args.newest, step + 1))
        batch = gather_transitions(replay, len(replay.offline["rewards"]) + indices)
    grads, losses = compute_gradients("""
ACTOR_WIDTHS = "network.args.widths if isinstance(network, Actor) else [network.args.hidden_size] * layer_count"
# At the new flags' defaults, these edits only add two metrics.
FLAG_EDITS = (
    ("class Args", "\n    batch_size:", NEW_FLAGS),
    ("def apply_hidden_layers", "Dense(network.args.hidden_size", "Dense(width"),
    ("def apply_hidden_layers", "for _ in range(layer_count)", f"for width in {ACTOR_WIDTHS}"),
    ("def update_online", "grads, losses = compute_gradients(", SAMPLE_NEWEST),
    ("def compute_critic_loss", '{"value/loss"', '{"batch/reward": batch["rewards"].mean(), "value/loss"'),
    ("def compute_activations", '"actor/std"', '"actor/layers": len(jax.tree.leaves(actor_layers)), "actor/std"'),
)
NEW_ARGUMENTS = ["--widths", "8", "16", "4", "-n", "1", "--pair", "0.25", "b", "--notes", "a.txt", "--verbose", "True"]


@pytest.fixture(scope="module")
def import_edited_copy(tmp_path_factory):
    """Each copy is imported once, so that tests share what JAX has traced."""

    @functools.cache
    def import_copy(script, edits, name):
        source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
        for definition, old, new in edits:
            start = source.index(f"\n{definition}")
            end = source.index("\n\n\n", start)
            assert old in source[start:end]
            source = source[:start] + source[start:].replace(old, new, 1)
        path = tmp_path_factory.mktemp("copy") / f"{name}.py"
        path.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, name, module)
            spec.loader.exec_module(module)
        return module

    return import_copy


@pytest.fixture
def edit_script(import_edited_copy, monkeypatch):
    """Return a function that makes the script's name import an edited copy until the end of the test."""

    def apply_edits(script, *edits, name=None):
        module = import_edited_copy(script, edits, name or script)
        monkeypatch.setitem(sys.modules, name or script, module)
        return module

    return apply_edits


def run_cli(module, directory, *flags):
    """Call the `cli` of a copy of iql_refit.py with the tiny flags, followed by `flags`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(sys, "argv", [module.__file__, *build_cli_arguments(), *flags])
        patch.chdir(directory)
        module.cli()
    return directory


@pytest.fixture(scope="module")
def new_flags_run(import_edited_copy, tmp_path_factory):
    """A run with every new flag changed."""
    return run_cli(
        import_edited_copy("iql_refit", FLAG_EDITS, "iql_refit"),
        tmp_path_factory.mktemp("new_flags_run"),
        *NEW_ARGUMENTS,
    )


def read_weights(path, network):
    prefix = f"state/agent/{network}/"
    with np.load(path) as file:
        return {name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}


def read_original_metrics(directory):
    return [
        {key: record[key] for key in record.keys() - {"batch/reward", "actor/layers"}}
        for record in read_untimed_metrics(directory)
    ]


# ------------------------------------------------------------------------------------------------------------ Networks
@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_new_activation_and_third_q_network_are_trained(script, edit_script, tmp_path, capsys):
    edit_script(script, *NETWORK_EDITS)
    run_script(script, tmp_path, refit=False, **SHALLOW_NETWORKS)
    offline, final = (tmp_path / "seed-0" / name for name in ("offline.npz", "checkpoint.npz"))
    for network in "params/actor", "params/critic/q1", "params/critic/q2", "params/critic/q3", "target/q3":
        offline_slope, final_slope = (
            read_weights(path, network)["PReLU_0/negative_slope"] for path in (offline, final)
        )
        assert len({np.float32(0.01), offline_slope[()], final_slope[()]}) == 3  # 0.01 is the initial value.
    agent = load_agent(tmp_path, script=sys.modules[script].__file__, env="toy_robot:Slider-v0")
    assert len(set(agent.q_values(np.ones(3), [2.0]))) == 3

    assert read_metrics(tmp_path)[-1]["step"] == 23 and not (tmp_path / "seed-0" / "policy.npz").exists()
    (warning,) = read_config(tmp_path)["warnings"]
    assert "No policy.npz is written" in warning and capsys.readouterr().err.count(warning) == 1


@pytest.mark.parametrize(
    ("script", "change", "has_file"),
    [
        ("calql_refit", ACTOR_GELU, False),  # Its initial actions are small, and so are the differences.
        ("iql_refit", CRITIC_GELU, True),
        ("iql_cpr", CRITIC_GELU, False),  # CPR's critics choose its action.
    ],
)
def test_another_activation_gets_a_policy_file_only_if_it_acts_the_same(
    edit_script, tmp_path, script, change, has_file
):
    flags = NO_TRAINING | ({"refit": False} if "refit" in script else {})
    edit_script(script, change)
    run_script(script, tmp_path, **flags)
    assert (tmp_path / "seed-0" / "policy.npz").exists() == has_file


def test_stale_policy_file_is_deleted_on_resume(edit_script, tmp_path):
    run_until_signal("iql_refit", tmp_path, "online", 23)
    assert (tmp_path / "seed-0" / "policy.npz").exists()
    edit_script("iql_refit", ACTOR_GELU)
    run_script("iql_refit", tmp_path, resume_changed_code=True)
    assert not (tmp_path / "seed-0" / "policy.npz").exists()


def test_manuals_function_reproduces_a_deeper_actor_from_its_policy_file(edit_script, new_flags_run):
    module, arrays = edit_script("iql_refit", *FLAG_EDITS), read_policy(new_flags_run)
    assert [arrays[f"kernel_{layer}"].shape for layer in range(4)] == [(3, 8), (8, 16), (16, 4), (4, 1)]
    actor = module.unflatten_dict(read_weights(new_flags_run / "seed-0" / "checkpoint.npz", "params/actor"), sep="/")
    observations = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    expected = module.apply_actor(module.Args(widths=(8, 16, 4), action_size=1), actor, observations).mean_action
    names = {}
    exec(next(block for block in get_code_blocks("docs/custom-tasks.md", "python") if "def act(" in block), names)
    np.testing.assert_allclose(names["act"](arrays, observations), 3 + 2 * expected, atol=1e-5)  # from 1 to 5


def test_weights_that_no_longer_fit_are_rejected(edit_script, reference_run, tmp_path):
    parent = reference_run("iql_refit")
    edit_script("iql_refit", *NETWORK_EDITS)
    message = get_cli_error("iql_refit", tmp_path, from_offline=str(parent))
    assert "does not fit the networks" in message and "PReLU_0" in message
    assert not read_files(tmp_path)


# --------------------------------------------------------------------------------------------------------------- Flags
def test_run_from_before_new_flags_resumes_at_their_defaults_only(edit_script, reference_run, tmp_path):
    baseline = reference_run("iql_refit")
    run_until_signal("iql_refit", tmp_path, "online", 10)
    edit_script("iql_refit", *FLAG_EDITS)
    message = get_cli_error("iql_refit", tmp_path, newest=3, widths=(16, 8), resume_changed_code=True)
    assert "newest is None there and 3 here" in message and "widths is [16, 16] there and [16, 8] here" in message
    run_script("iql_refit", tmp_path, resume_changed_code=True)
    assert "batch/reward" in read_metrics(tmp_path)[-1]
    for record, expected in zip(read_original_metrics(tmp_path), read_untimed_metrics(baseline), strict=True):
        assert record.pop("phase") == expected.pop("phase")
        assert record == pytest.approx(expected, rel=1e-5)
    assert [code["script_sha256"] for code in read_config(tmp_path)["earlier_code"]] == [
        read_config(baseline)["script_sha256"]
    ]


def test_new_flags_are_recorded_and_resume(edit_script, new_flags_run, tmp_path):
    flags = {"widths": [8, 16, 4], "newest": 1, "pair": [0.25, "b"], "verbose": True}
    assert (
        flags.items() <= read_config(new_flags_run)["changed_flags"].items()
        and read_config(new_flags_run)["notes"] == "a.txt"
    )
    module = edit_script("iql_refit", *FLAG_EDITS)
    run_until_signal("iql_refit", tmp_path, "online", 10, **flags, notes=Path("a.txt"))
    assert_same_run(run_cli(module, tmp_path, *NEW_ARGUMENTS), new_flags_run)


def test_annotations_of_new_flags_apply(edit_script, reference_run, new_flags_run, tmp_path, capsys):
    parent = str(reference_run("iql_refit"))
    module = edit_script("iql_refit", *FLAG_EDITS)
    assert "--widths must be from 1 to" in get_cli_error("iql_refit", tmp_path, widths=(16, 0))
    message = get_cli_error("iql_refit", tmp_path, from_offline=parent, widths=(16, 8), newest=3)
    assert "widths is" in message and "newest" not in message
    default_directory = get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1")
    assert get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1", pair=(0.1, "c")) == default_directory
    assert "no effect in this run: --pair" in capsys.readouterr().err
    run_cli(module, new_flags_run, *NEW_ARGUMENTS, "--notes", "other.txt")
    assert "nothing was trained" in capsys.readouterr().out


def test_new_flags_are_in_the_help(edit_script, capsys):
    with pytest.raises(SystemExit) as raised:
        edit_script("iql_refit", *FLAG_EDITS).parse_flags(["--help"])
    help_text = capsys.readouterr().out
    assert raised.value.code == 0 and [help_text.count(flag) for flag in ("--widths", "--newest", "--verbose")] == [
        1,
        1,
        1,
    ]


# ------------------------------------------------------------------------------------------------ Metrics and sampling
def test_edited_sampling_takes_effect(new_flags_run):
    """With `-n 1`, each online batch is the newest transition alone."""
    logged = {
        record["step"]: record["batch/reward"] for record in read_metrics(new_flags_run) if record["phase"] == "online"
    }
    rewards = read_checkpoint(new_flags_run)["rewards"]
    assert logged == pytest.approx({step: rewards[step - 1] for step in (5, 10, 15, 20, 23)})


def test_new_metrics_are_logged_and_plotted(new_flags_run, tmp_path):
    assert {record["actor/layers"] for record in read_metrics(new_flags_run) if "actor/fau" in record} == {3}
    report.main(report.Args(new_flags_run, tmp_path, figure_format="svg", metrics=("batch/reward", "actor/layers")))
    figures = {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.glob("*/metric-*")}
    assert "batch/reward" in figures["metric-batch-reward"] and "actor/layers" in figures["metric-actor-layers"]


# ---------------------------------------------------------------------------------------------------------- Other code
def test_edited_script_does_not_reuse_the_old_result(edit_script, reference_run, tmp_path, capsys):
    directory = shutil.copytree(reference_run("iql_refit"), tmp_path / "old")
    files, old_default = read_files(directory), get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1")
    edit_script("iql_refit", ACTOR_GELU)
    assert get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1") != old_default
    for changes in {}, {"seed": (1,)}, {"online_steps": 30}:
        assert "ran: the script" in get_cli_error("iql_refit", directory, **changes)
    capsys.readouterr()
    run_script("iql_refit", directory, resume_changed_code=True)
    assert "nothing was trained" in capsys.readouterr().out
    assert read_files(directory) == files


def test_branch_from_a_parent_of_other_code_warns_and_records_it(edit_script, reference_run, tmp_path, capsys):
    parent = reference_run("iql_refit")
    edit_script("iql_refit", ACTOR_GELU, name="my_method")
    run_script("my_method", tmp_path, from_offline=parent, refit=False, online_steps=0)
    config = read_config(tmp_path)
    assert read_metrics(tmp_path)[:5] == read_metrics(parent)[:5]
    assert "Other code wrote the parent" in config["warnings"][0] and config["warnings"][0] in capsys.readouterr().err
    assert config["parent"]["other_code"] and config["parent"]["script_sha256"] == read_config(parent)["script_sha256"]
