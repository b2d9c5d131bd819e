"""docs/experiments.md: its costs are the launcher's, its keys and options are complete, and its examples run."""

import csv
import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from doc_examples import FENCE, read_page
from experiments import launch, scripts
from experiments.launcher import study_file
from experiments.launcher.cells import Options
from experiments.launcher.planning import plan_studies
from experiments.studies import STUDIES, Arm, Study
from toy_study import get_dry_run_commands

PAGE = read_page("docs/experiments.md")


def test_page_gives_the_cost_of_every_study():
    launches = {f"`{name}`": [study] for name, study in STUDIES.items()} | {"All together": [*STUDIES.values()]}
    for name, studies in launches.items():
        jobs = plan_studies(studies, Options(Path("/runs")))
        updates = [
            sum(job.count_updates() for job in jobs if job.script.name.startswith(prefix))
            for prefix in ("iql", "calql")
        ]
        costs = [str(len(jobs)), *(f"{count / 1e6:,.0f}M" if count else "" for count in updates)]
        (row,) = re.findall(rf"^\| {name} \|.*", PAGE, re.MULTILINE)
        assert [cell.strip() for cell in row.split("|")[-4:-1]] == costs, name
        sizes = f"{len(studies[0].tasks)}×{len(studies[0].arms)}×{studies[0].seeds}"
        assert len(studies) > 1 or f"| {sizes} |" in row


def test_launch_commands_of_the_page_are_valid(tmp_path, capsys):
    lines = re.findall(r"^python -m experiments.launch ((?!my_study).*)", PAGE, re.MULTILINE)
    assert len(lines) > 3
    for line in lines:
        arguments = [argument for argument in shlex.split(line, comments=True) if argument != "--dry-run"]
        assert get_dry_run_commands(capsys, *arguments, "--runs-dir", tmp_path)


def test_script_in_the_root_joins_a_built_in_study_with_one_line(tmp_path, monkeypatch):
    for name in "iql_refit", "my_method":
        shutil.copy(scripts.resolve_path("iql_refit"), tmp_path / f"{name}.py")
    monkeypatch.setattr(scripts, "ROOT", tmp_path)
    arm = eval(re.search(r"`(Arm\(.*?\))`", PAGE)[1], {"Arm": Arm})
    study = Study("", ["hopper-medium-v2"], [*STUDIES["table7"].arms, arm])
    offline, *arms = plan_studies([study], Options(tmp_path))
    assert [arm.parent for arm in arms] == [offline] * 3 and arms[2].command[1] == str(tmp_path / "my_method.py")


def test_page_lists_every_option_and_key():
    options = {scripts.format_option(field.name) for field in dataclasses.fields(launch.Args)} - {"--studies"}
    assert {option for option in options if f"`{option}" not in PAGE and f" {option} " not in PAGE} == set()
    documented_keys = set(re.findall(r"^\| `(\w+)` \| (?:any|study|task|arm)\b", PAGE, re.MULTILINE))
    models = study_file.StudyTable, study_file.TaskTable, study_file.ArmTable
    assert documented_keys == {key for model in models for key in model.model_fields}


def test_your_own_method_appears_in_the_report(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(scripts.ROOT), "JAX_PLATFORMS": "cpu"}
    for language, block in FENCE.findall(PAGE.partition("## Study files")[2].partition("\n## ")[0]):
        header, *lines = block.splitlines(keepends=True)
        if language == "sh":
            subprocess.run(["bash", "-ec", block], cwd=tmp_path, env=environment, check=True)
        elif language == "toml":
            (tmp_path / header.removeprefix("# ").strip()).write_text(block, encoding="utf-8")
        else:
            file = tmp_path / header.removeprefix("+++ ").strip()
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert file.read_text(encoding="utf-8").count(old) == 1
            file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")

    (directory,) = tmp_path.glob("report/my_study*")
    with (directory / "scores.csv").open(encoding="utf-8") as file:
        scores = {row["arm"]: float(row["mean"]) for row in csv.DictReader(file)}
    assert list(scores) == ["IQL + REFIT", "IQL + REFIT, L1"]
    assert scores["IQL + REFIT, L1"] != scores["IQL + REFIT"]
    assert "| IQL + REFIT, L1 | IQL + REFIT |" in (directory / "scores-paired.md").read_text(encoding="utf-8")
    assert len(list(tmp_path.glob("runs/*/*/seed-0"))) == 3  # One offline run serves both arms.
