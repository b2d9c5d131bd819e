"""The script edits of docs/tutorial.md, on tiny budgets. test_packaging.py runs its study, from a wheel."""

import dataclasses
import importlib
import sys

import jax
import numpy as np
import pytest

from doc_examples import find_script_commands, get_code_blocks, read_page
from tiny_runs import (
    TWO_SEEDS,
    assert_same_run,
    build_flags,
    read_config,
    read_metrics,
    run_script,
    run_until_crash,
    run_until_signal,
)

PAGE = "docs/tutorial.md"
REDO_FLAGS = {"refit": False, "redo_every": 6, "seed": TWO_SEEDS}  # Resets at 6, 12 and 18; records at 5, 10, 15...


def apply_diffs(source, diffs):
    for diff in diffs:
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if not line.startswith(sign)) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.fixture(scope="module")
def my_method(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    (directory / "my_method.py").write_text(
        apply_diffs(read_page("iql_refit.py"), get_code_blocks(PAGE, "diff")), encoding="utf-8"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        patch.delitem(sys.modules, "my_method", raising=False)
        yield importlib.import_module("my_method")
        del sys.modules["my_method"]


def run_example(index, **changes):
    """Run the page's script command at `index` with the tiny flags, and return its resolved `Args`."""
    script, arguments = list(find_script_commands("".join(get_code_blocks(PAGE, "sh")), ["iql_refit", "my_method"]))[
        index
    ]
    module = importlib.import_module(script)
    args = module.parse_flags(arguments)
    args = dataclasses.replace(args, **build_flags(script, run_dir=args.run_dir, **changes))
    module.main(args)
    return args


def read_actor(path):
    prefix = "state/agent/params/actor/"
    with np.load(path) as file:
        return {name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}


def test_shrink_and_perturb_branches_from_the_original_script(my_method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = tmp_path / run_example(0, online_steps=0).run_dir
    branch = tmp_path / run_example(1, online_steps=0).run_dir  # The checkpoint then holds the mixed actor.

    old, new = read_actor(parent / "seed-0" / "offline.npz"), read_actor(branch / "seed-0" / "checkpoint.npz")
    assert len(old) == 7
    for name in old:
        fresh = (new[name] - 0.8 * old[name]) / 0.2
        if name.endswith("kernel"):  # A fresh kernel is orthogonal, with a gain of sqrt(2).
            np.testing.assert_allclose(np.linalg.svdvals(fresh), 2**0.5, atol=1e-4)
            assert np.abs(fresh - old[name]).max() > 0.1
        else:
            assert old[name].any() and fresh == pytest.approx(0, abs=1e-7)
    config = read_config(branch)
    assert read_metrics(branch)[:5] == read_metrics(parent)[:5] and config["changed_flags"]["shrink"] == 0.8
    assert config["parent"]["other_code"] and "Other code wrote the parent" in config["warnings"][-1]


def test_redo_resets_exactly_the_dormant_units(my_method):
    args = my_method.Args(hidden_size=4, action_size=1, refit=False)
    data = {"observations": np.ones((3, 2), np.float32), "actions": np.ones((3, 1), np.float32), "rewards": np.ones(3)}
    state = my_method.init_state(args, jax.random.key(0), data)
    actor = jax.tree.map(lambda array: np.ones(array.shape, np.float32), state.agent.params["actor"])
    actor["Dense_0"]["bias"][1] = actor["Dense_1"]["bias"][2] = -100.0
    adam = state.agent.adam["actor"]._replace(mu=actor, nu=actor)
    agent = state.agent._replace(params=state.agent.params | {"actor": actor}, adam={"actor": adam})
    replay = my_method.ReplayBuffer(data, data, 0)

    reset = jax.jit(my_method.reset_dormant_units, static_argnums=0)
    state = jax.device_get(reset(args, state._replace(agent=agent, reset_count=5), replay, jax.random.key(1)))

    expected = jax.tree.map(np.copy, actor)  # the Adam moments: zero for every weight of a dormant unit
    for layer, unit in (0, 1), (1, 2):
        expected[f"Dense_{layer}"]["kernel"][:, unit] = expected[f"Dense_{layer}"]["bias"][unit] = 0
        expected[f"Dense_{layer + 1}"]["kernel"][unit] = 0
    np.testing.assert_equal(state.agent.adam["actor"][1:], (expected, expected))
    new_actor = state.agent.params["actor"]
    for name, fresh_indices in ("Dense_0", ([0, 1], 1)), ("Dense_1", ([0, 2, 3], 2)):
        fresh_weights = new_actor[name]["kernel"][fresh_indices]
        assert not np.isin(fresh_weights, [0, 1]).any()
        expected[name]["kernel"][fresh_indices] = fresh_weights
    np.testing.assert_equal(new_actor, expected)
    assert state.reset_count == 7


@pytest.fixture(scope="module")
def redo_run(my_method, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("redo"))
        return directory / run_example(2, **REDO_FLAGS).run_dir


def test_redo_logs_resets_that_occur_between_logged_steps(redo_run):
    for seed in TWO_SEEDS:
        counts = {record["step"]: record.get("redo/reset_count") for record in read_metrics(redo_run, seed)[-5:]}
        assert 0 == counts[5] < counts[10] <= counts[15] <= counts[20] == counts[23]
        with np.load(redo_run / f"seed-{seed}" / "checkpoint.npz") as file:
            assert counts[23] == file["state/reset_count"] > counts[10]


@pytest.mark.parametrize(("interrupt", "step"), [(run_until_signal, 12), (run_until_crash, 14)])
def test_redo_resumes_exactly(interrupt, step, redo_run, tmp_path):
    interrupt("my_method", tmp_path, "online", step, **REDO_FLAGS)
    assert_same_run(run_script("my_method", tmp_path, **REDO_FLAGS), redo_run, TWO_SEEDS)
