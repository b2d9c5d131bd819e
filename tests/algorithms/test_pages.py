"""The commands, flags and metrics of docs/refit.md and docs/algorithms.md.

test_refit.py and test_cpr_policy.py run their Python examples.
"""

import dataclasses
import importlib
import re

import pytest
import tyro

import bandit2d
import doc_examples
from tiny_runs import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("*ql_*.py"))
PAGES = "docs/refit.md", "docs/algorithms.md"
TEXT = "".join(doc_examples.read_page(page) for page in PAGES)


def get_flags(script):
    fields = dataclasses.fields(importlib.import_module(script).Args)
    return {field.name.replace("_", "-") for field in fields}


def test_commands_parse_and_cover_every_script():
    shell_text = "".join(block for page in PAGES for block in doc_examples.get_code_blocks(page, "sh"))
    commands = list(doc_examples.find_script_commands(shell_text, [*SCRIPTS, "bandit2d"]))
    assert {script for script, _ in commands} == {*SCRIPTS, "bandit2d"}
    for script, arguments in commands:
        if script == "bandit2d":
            bandit2d.check_args(tyro.cli(bandit2d.Args, args=arguments))
        else:
            module = importlib.import_module(script)
            module.check_flags(module.parse_flags(arguments))


def test_pages_name_every_method_specific_flag_and_only_existing_flags():
    documented_flags = set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", TEXT))
    flags_by_script = [get_flags(script) for script in SCRIPTS]
    all_flags = set.union(*flags_by_script, get_flags("bandit2d"))
    assert all_flags - set.intersection(*flags_by_script) <= documented_flags <= all_flags


def test_numeric_defaults_in_parentheses_match_the_scripts():
    matches = re.findall(r"`--([a-z-]+)`\s\((\d[\d,.e-]*)[);]", TEXT)
    assert len(matches) > 15
    for flag, value in matches:
        defaults = [getattr(importlib.import_module(script).Args, flag.replace("-", "_"), None) for script in SCRIPTS]
        assert float(value.replace(",", "")) in defaults, flag


@pytest.mark.parametrize("script", SCRIPTS)
def test_pages_define_every_metric_that_the_method_names(script):
    method_source, _, _ = (ROOT / f"{script}.py").read_text(encoding="utf-8").partition("-- Bookkeeping")
    metrics = set(re.findall(r'"(\w+/\w+)"', method_source))
    assert "actor/loss" in metrics
    assert [name for name in metrics if f"`{name}`" not in TEXT] == []
