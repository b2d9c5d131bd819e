"""Checks of every page: links resolve, commands parse, and each flag and metric is documented."""

import dataclasses
import importlib
import re
import shutil

import pytest
import tyro

from doc_examples import FENCE, PAGES, find_script_commands, get_code_blocks, read_page
from tiny_runs import ROOT, run_checked

RL_SCRIPTS = sorted(path.stem for path in ROOT.glob("*ql_*.py"))
SOURCE_PATHS = [*ROOT.glob("*.py"), *(ROOT / "d4rl_lite").rglob("*.py"), *(ROOT / "experiments").rglob("*.py")]
NONSTANDARD_TERMS = r"folders?|refus\w+|hand-overs?|worn|companions?|cut off|stands still|mends?|leaps?"


def get_prose(page):
    return re.sub(r"`[^`\n]*`", "", FENCE.sub("", read_page(page)))


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(link, base_directory, current_page=None):
    name, _, anchor = link.partition("#")
    target = base_directory / name if name else current_page
    return target.exists() and (not anchor or anchor in get_anchors(target))


def get_flag_names(script):
    return {field.name for field in dataclasses.fields(importlib.import_module(script).Args)} - {"action_size"}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", get_prose(page))
    assert [link for link in links if not is_valid_link(link, (ROOT / page).parent, ROOT / page)] == []


def test_pages_named_in_source_files_exist():
    links = {link for path in SOURCE_PATHS for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", read_page(path))}
    assert links and [link for link in links if not is_valid_link(link, ROOT)] == []


def test_readme_links_to_every_page():
    assert [page for page in PAGES if f"({page})" not in read_page("README.md")] == ["README.md"]


@pytest.mark.parametrize("page", PAGES)
def test_prose_uses_standard_terms(page):
    assert re.findall(rf"\b(?:{NONSTANDARD_TERMS})\b", get_prose(page), re.IGNORECASE) == []


def test_script_commands_parse():
    examples = [importlib.import_module(script).__doc__ for script in RL_SCRIPTS]
    for page in PAGES:
        examples += get_code_blocks(page, "sh") + get_code_blocks(page, "console")
        examples += re.findall(r"`((?:python|uv run) [^`\n]*)`", read_page(page))
    commands = [command for example in examples for command in find_script_commands(example, [*RL_SCRIPTS, "bandit2d"])]
    assert {script for script, _ in commands} >= set(RL_SCRIPTS)
    for script, arguments in commands:
        module = importlib.import_module(script)
        print(script, *arguments)  # pytest shows this on failure.
        if script in RL_SCRIPTS:
            module.check_flags(module.parse_flags(arguments))
        else:
            tyro.cli(module.Args, args=arguments)


def test_flag_table_lists_the_shared_flags_and_their_defaults():
    table = read_page("docs/runs.md").partition("## Flags")[2].partition("\n## ")[0]
    defaults = {}
    for flags, default in re.findall(r"^\| (`--.*?) \|(.*?)\|", table, re.MULTILINE):
        defaults |= {flag.replace("-", "_"): default.strip() for flag in re.findall(r"--([\w-]+)", flags)}
    assert set(defaults) == set.intersection(*map(get_flag_names, RL_SCRIPTS))
    for script in RL_SCRIPTS:
        for name, default in defaults.items():
            value = getattr(importlib.import_module(script).Args, name)
            if re.fullmatch(r"[\d,.e-]+", default):
                number = float(default.replace(",", ""))
                assert value in (number, (number,)), (script, name)
            elif default in ("", "off"):
                assert value is {"": None, "off": False}[default], (script, name)


@pytest.mark.parametrize("script", RL_SCRIPTS)
def test_every_flag_and_metric_is_documented(script):
    manual = "".join(map(read_page, PAGES))
    documented_flags = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([\w-]+)", manual)}
    assert get_flag_names(script) - documented_flags == set()
    method_source = read_page(f"{script}.py").partition("\ndef train(")[0]
    metrics = set(re.findall(r'"(\w+/\w+)"', method_source))
    assert "critic/loss" in metrics and {metric for metric in metrics if f"`{metric}`" not in manual} == set()


def test_contributing_loop_applies_a_change_to_every_script(tmp_path):
    old, new = "def cli() -> None:\n", "def cli() -> None:  # edited\n"
    for script in RL_SCRIPTS:
        shutil.copy(ROOT / f"{script}.py", tmp_path)
    run_checked(["bash", "-ec", "git init && git add ."], tmp_path)
    (tmp_path / "iql_refit.py").write_text(read_page("iql_refit.py").replace(old, new), encoding="utf-8")
    run_checked(["bash", "-ec", get_code_blocks("CONTRIBUTING.md", "sh")[-1]], tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("[!.]*")) == RL_SCRIPTS
    for script in RL_SCRIPTS:
        assert (
            read_page(tmp_path / f"{script}.py")
            == read_page(f"{script}.py").replace(old, new)
            != read_page(f"{script}.py")
        )
