"""Each script works when copied alone, and the wheel works outside the clone. No test uses a package index."""

import ast
import csv
import os
import re
import shutil
import sys

import av
import pytest

from doc_examples import find_script_commands, get_code_blocks, read_page
from tiny_runs import ROOT, SHALLOW_NETWORKS, TINY_FLAGS, assert_same_run, build_cli_arguments, run_checked, run_command

RL_SCRIPTS = sorted(path.stem for path in ROOT.glob("*ql_*.py"))
PACKAGES = "d4rl_lite", "experiments"
TUTORIAL = "docs/tutorial.md"


def test_copied_script_runs_alone_without_optional_imports(reference_run, tmp_path):
    shutil.copy(ROOT / "iql_refit.py", tmp_path)
    arguments = build_cli_arguments(env="Pendulum-v1")
    result = run_command(["python", "-X", "importtime", "iql_refit.py", *arguments], tmp_path)
    assert result.returncode == 0, result.stderr[-2000:]
    assert_same_run(tmp_path, reference_run("iql_refit", env="Pendulum-v1", dataset="random"))
    imported = set(re.findall(r"import time:.*\| +(\w+)", result.stderr))
    assert "jax" in imported and imported.isdisjoint({"d4rl_lite", "ogbench", "wandb"})


@pytest.mark.parametrize("script", RL_SCRIPTS)
def test_script_imports_only_requirements_and_d4rl_lite(script):
    nodes = list(ast.walk(ast.parse(read_page(f"{script}.py"))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    requirements = set(re.findall(r"^\w+", read_page("requirements.txt"), re.MULTILINE))
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names - requirements == {"d4rl_lite"}


def test_importing_the_scripts_has_no_side_effects(tmp_path):
    # Setting jax_num_cpu_devices raises if an import has initialised JAX's devices.
    program = f"""
import os, flax.linen, gymnasium, jax, optax
before = dict(os.environ)
import {", ".join(RL_SCRIPTS)}
assert dict(os.environ) == before
jax.config.update("jax_num_cpu_devices", 2)
"""
    assert run_checked(["python", "-c", program], tmp_path, PYTHONPATH=ROOT, XLA_FLAGS="--xla_dump_to=dump") == ""
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """Build the wheel from a copy of the project, which keeps build files out of the clone, and install it."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in *ROOT.glob("*.py"), "pyproject.toml", "requirements.txt", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    run_checked(["python", "-m", "build", "--wheel", "--no-isolation"], source)
    options = "--no-deps", "--no-index", "--no-cache-dir", "--target", target
    run_checked(["python", "-m", "pip", "install", *options, *source.glob("dist/*.whl")], source)
    return target


def test_wheel_has_every_source_file_and_command(install_directory):
    paths = [*ROOT.glob("*.py"), *(path for package in PACKAGES for path in (ROOT / package).rglob("[!.]*.*"))]
    relative_paths = [path.relative_to(ROOT) for path in paths if path.suffix != ".pyc"]
    assert max(len(path.parts) for path in relative_paths) > 2  # Subpackages are included.
    assert [path for path in relative_paths if not (install_directory / path).exists()] == []
    assert set(os.listdir(install_directory / "bin")) == {name.replace("_", "-") for name in (*RL_SCRIPTS, "bandit2d")}


def test_installed_command_runs_the_readme_example(install_directory, tmp_path):
    _, arguments = next(find_script_commands(get_code_blocks("README.md", "sh")[0]))
    arguments += build_cli_arguments(env=None, dataset=None, **SHALLOW_NETWORKS)  # A flag takes its last value.
    output = run_checked([install_directory / "bin" / "iql-refit", *arguments], tmp_path, PYTHONPATH=install_directory)
    assert "env=halfcheetah-random-v2" in output
    assert re.search(r"Seed 0, score after offline: \S+, distill: \S+, online: \S+", output)


def test_installed_command_imports_a_module_from_the_working_directory(install_directory, reference_run, tmp_path):
    shutil.copy(ROOT / "tests" / "support" / "toy_robot.py", tmp_path)
    command = [install_directory / "bin" / "iql-refit", *build_cli_arguments()]
    run_checked(command, tmp_path, PYTHONPATH=install_directory)
    assert_same_run(tmp_path, reference_run("iql_refit"))


def shrink_study(study):
    def replace_size(match):
        return f"{match[1]} = {TINY_FLAGS[match[1].replace('-', '_')]}"

    study = study.replace("seeds = 3", "seeds = 1").replace("[flags]", "[flags]\nbatch-size = 256")
    return re.sub(r"^([\w-]+-(?:size|steps|every|episodes)) = .*", replace_size, study, flags=re.MULTILINE)


def test_installed_package_runs_the_tutorial_study(install_directory, tmp_path):
    (tmp_path / "swing.toml").write_text(shrink_study(*get_code_blocks(TUTORIAL, "toml")))
    environment = {"PYTHONPATH": install_directory, "DISPLAY": ""}
    run_checked(["bash", "-ec", get_code_blocks(TUTORIAL, "sh")[0]], tmp_path, **environment)

    with (tmp_path / "report" / "swing" / "scores.csv").open(encoding="utf-8") as file:
        seed_counts = {row["arm"]: (row["seeds"], row["unfinished"]) for row in csv.DictReader(file)}
    assert seed_counts == {"IQL": ("1", "0"), "IQL + REFIT": ("1", "0")}
    assert (tmp_path / "report" / "swing" / "metric-critic-dormant.png").exists()

    (example,) = get_code_blocks(TUTORIAL, "python")
    program = example + "print(agent.args.refit, agent.module.__file__)"
    output = run_checked(["python", "-c", program], tmp_path, **environment)
    assert re.search(rf"^\[ *\S+ +\S+ *\]\nTrue {re.escape(str(install_directory))}", output, re.MULTILINE), output
    with av.open(tmp_path / "swing.mp4") as file:
        frames = [frame.to_ndarray(format="gray") for frame in file.decode(video=0)]
    assert len(frames) == 201 and (frames[0] != frames[10]).any()
