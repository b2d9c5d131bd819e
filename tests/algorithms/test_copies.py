"""The scripts share no code, so they hold copies. A copy may differ only where the algorithms do."""

import ast
import difflib
import functools
import itertools
import re
from pathlib import Path

import pytest

# The methods that each script adds to iql_refit.py. A user's own script is not listed, and may differ.
SCRIPTS = {
    "iql_refit": set(),
    "iql_opt": {"opt"},
    "iql_cpr": {"cpr"},
    "calql_refit": {"calql"},
    "calql_pars": {"calql", "pars"},
    "calql_cpr": {"calql", "cpr"},
    "calql_wsrl": {"calql", "wsrl"},
}
# The definitions that each method changes. Two scripts may differ in one only if exactly one of them has that method.
COMMON_CHANGES = "Args get_task_defaults update_online"
CHANGES = {
    "calql": f"""{COMMON_CHANGES} Args.actor_lr Args.critic_layers Args.offline_share Args.offline_steps BACKBONE
        find_flag_conflicts HEAD_INIT Gaussian Actor Critic init_params sample_actions ReplayBuffer Agent
        apply_gradients compute_critic_loss compute_actor_loss compute_gradients update_offline start_online_phase
        compute_actor_distill_loss compute_distill_loss update_student compute_online_actor_loss update_actor run_step
        init_student Run resolve_task restore_group""",
    "opt": f"{COMMON_CHANGES} Args.refit Args.collect_steps State init_state apply_gradients train load_state",
    "pars": f"{COMMON_CHANGES} Args.refit Args.critic_layer_norm BACKBONE compute_gradients train",
    "cpr": f"""{COMMON_CHANGES} find_flag_conflicts State init_state compute_online_actor_lr update_offline
        start_online_phase select_actions run_step train export_dense_layers export_policy""",
    "wsrl": f"""{COMMON_CHANGES} Args.actor_layer_norm Args.collect_steps Args.critic_layer_norm Args.offline_share
        Args.refit BACKBONE init_params ReplayBuffer Agent compute_critic_loss compute_actor_loss compute_gradients
        run_step train Run restore_group""",
}
REFIT_FLAGS = "refit distill_steps freeze_ratio distill_target distill_loss copy_std keep_frozen freeze_offline"
SOURCES = {name: (Path(__file__).parents[2] / f"{name}.py").read_text(encoding="utf-8") for name in SCRIPTS}


@functools.cache
def get_definitions(source):
    """Return the text, with comments, of each top-level function, class and constant, and of each flag of `Args`."""
    lines, definitions = source.splitlines(), {}

    def get_text(first_node, last_node):
        start = min(node.lineno for node in [first_node, *getattr(first_node, "decorator_list", [])])
        return "\n".join(lines[start - 1 : last_node.end_lineno])

    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = get_text(node, node)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            definitions[name] = definitions.get(name, "") + get_text(node, node)
        elif isinstance(node, ast.TypeAlias):
            definitions[node.name.id] = get_text(node, node)
        if getattr(node, "name", None) == "Args":
            for field, next_node in itertools.pairwise([*node.body, None]):
                if isinstance(field, ast.AnnAssign):
                    has_help = isinstance(next_node, ast.Expr)
                    definitions[f"Args.{field.target.id}"] = get_text(field, next_node if has_help else field)
    return definitions


def find_mismatches(sources, changes=CHANGES):
    """Return (name, script, script) for each definition that differs although `changes` does not exempt it."""
    mismatches = set()
    for pair in itertools.combinations(sources, 2):
        exempt = {name for method in SCRIPTS[pair[0]] ^ SCRIPTS[pair[1]] for name in changes[method].split()}
        first, second = (get_definitions(sources[script]) for script in pair)
        mismatches |= {(name, *pair) for name in (first.keys() & second.keys()) - exempt if first[name] != second[name]}
    return mismatches


def get_refit_section(script):
    return SOURCES[script].partition("-- REFIT\n")[2].partition("\n# -----")[0]


def get_bookkeeping(script):
    """Return the lines after the "Bookkeeping" section comment."""
    _, _, text = SOURCES[script].partition("-- Bookkeeping")
    assert "def main(" in text
    return text.splitlines()


def diff_bookkeeping(base_script, script):
    """Return the added and the removed lines, prefixed by + and -."""
    lines = difflib.unified_diff(get_bookkeeping(base_script), get_bookkeeping(script), n=0)
    return [line for line in lines if not line.startswith(("@@", "---", "+++"))]


def test_definitions_with_the_same_name_are_identical():
    assert find_mismatches(SOURCES) == set()


@pytest.mark.parametrize("method", CHANGES)
def test_every_exemption_is_needed(method):
    assert {name for name, *_ in find_mismatches(SOURCES, CHANGES | {method: ""})} == set(CHANGES[method].split())


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("calql_cpr", "SeedDirectory"),
        ("iql_opt", "Batch"),
        ("calql_pars", "freeze_mask"),
        ("iql_opt", "compute_critic_loss"),  # Cal-QL's differs, but OPT's is IQL's.
        ("iql_cpr", "select_actions"),  # The backbones' differs, but the two CPR scripts have the same.
        ("iql_refit", "Q_NETWORK_COUNT"),
        ("calql_refit", "Args.distill_steps"),
    ],
)
def test_edited_copy_is_detected(script, name):
    original = get_definitions(SOURCES[script])[name]
    mismatches = find_mismatches(SOURCES | {script: SOURCES[script].replace(original, f"{original}  # edited")})
    assert mismatches and all(edited_name == name and script in pair for edited_name, *pair in mismatches)


def test_method_omits_only_the_backbones_definitions_that_it_does_not_use():
    refit_names = {*get_definitions(get_refit_section("iql_refit")), *(f"Args.{flag}" for flag in REFIT_FLAGS.split())}
    refit_names |= {"LATER_UNLESS_FROZEN_OFFLINE", "NEEDS_REFIT", "NEEDS_STUDENT", "NEEDS_STUDENT_ACTOR"}
    omitted_names = {
        "iql_opt": {"Args.offline_share", "sample_mixed"},
        "iql_cpr": refit_names | {"Args.offline_share", "sample_mixed"},
        "calql_cpr": refit_names | {"Args.offline_share"},
        "calql_wsrl": {"Q_NETWORK_COUNT", "store_returns", "recompute_returns"},
    }
    for script, methods in SCRIPTS.items():
        backbone = "calql_refit" if "calql" in methods else "iql_refit"
        backbone_names, names = (get_definitions(SOURCES[x]).keys() for x in (backbone, script))
        assert backbone_names - names == omitted_names.get(script, set()), script
        assert "cpr" in methods or refit_names <= names


@pytest.mark.parametrize("script", SCRIPTS)
def test_refit_section_is_the_backbones_except_in_cpr_which_has_none(script):
    expected = get_refit_section("calql_refit" if "calql" in SCRIPTS[script] else "iql_refit")
    assert "def freeze_mask" in expected
    assert get_refit_section(script) == ("" if "cpr" in SCRIPTS[script] else expected)


@pytest.mark.parametrize("script", SCRIPTS)
def test_method_only_adds_lines_to_the_bookkeeping(script):
    assert [line for line in diff_bookkeeping("iql_refit", script) if line.startswith("-")] == []


def test_each_addition_to_the_bookkeeping_belongs_to_one_method():
    load_state_lines = {f"+{line}" for line in get_definitions(SOURCES["iql_opt"])["load_state"].splitlines()}
    assert set(diff_bookkeeping("iql_refit", "iql_opt")) <= load_state_lines
    assert set(diff_bookkeeping("iql_refit", "calql_wsrl")) <= set(diff_bookkeeping("iql_refit", "calql_refit"))
    assert diff_bookkeeping("calql_refit", "calql_pars") == []
    assert diff_bookkeeping("iql_refit", "iql_cpr") == diff_bookkeeping("calql_refit", "calql_cpr")


@pytest.mark.parametrize("script", SCRIPTS)
def test_train_ends_the_method_within_the_line_limit(script):
    (train,) = (node for node in ast.parse(SOURCES[script]).body if getattr(node, "name", None) == "train")
    assert train.end_lineno <= (720 if script == "iql_refit" else 920)
    assert re.match(r"# -+ Bookkeeping", "\n".join(SOURCES[script].splitlines()[train.end_lineno :]).lstrip())
