"""Study files, sweeps, and the manifest that the report reads."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments import launch
from experiments.errors import UsageError
from experiments.launcher import sweeps
from experiments.launcher.cells import Options
from experiments.launcher.manifest import write_manifest
from experiments.launcher.study_file import read_study
from toy_study import STUDY, get_dry_run_commands, run_launcher, summarize_calls
from toy_study import toy as toy

UNEVEN = """
title = "Uneven"
dataset = "random"
seeds = 1
flags = { offline-steps = 1e2, note = "study" }

[[tasks]]
name = "light"
env = "boat"
dataset = "data/boat.npz"
seeds = [4, 7]
flags = { env-kwargs = { mass = 1, sails = [1, 2] }, note = "task" }

[[tasks]]
env = "car"

[[arms]]
name = "Everywhere"
script = "toy.py"

[[arms]]
name = "Once"
script = "toy.py"
tasks = ["light"]
seeds = [7]
flags = { online_steps = 20, note = "arm" }
"""


@pytest.fixture
def uneven(toy):
    toy.write(UNEVEN)
    (toy.directory / "data").mkdir()
    (toy.directory / "data" / "boat.npz").touch()
    return toy


def test_tasks_and_arms_have_their_own_data_seeds_and_budgets(uneven):
    calls = [call for call in uneven.launch() if call["from_offline"]]
    boat = ("boat", str(uneven.directory / "data" / "boat.npz"), '{"mass": 1, "sails": [1, 2]}')
    names = "env", "dataset", "env_kwargs", "seed", "offline_steps", "online_steps", "note"
    assert [tuple(call[name] for name in names) for call in calls] == [
        (*boat, [4], 100, 3, "task"),
        (*boat, [7], 100, 3, "task"),
        (*boat, [7], 100, 20, "arm"),
        ("car", "random", None, [0], 100, 3, "study"),
    ]
    assert len({call["from_offline"] for call in calls}) == 2
    assert {call["working_directory"] for call in calls} == {str(uneven.directory)}


def test_set_overrides_the_file_but_not_the_arm_and_is_not_scaled(uneven):
    _, *arms = uneven.launch("--tasks light --seeds 0 --scale 0.5 --set note=1e3 offline-steps=8")
    assert [(arm["note"], arm["offline_steps"], arm["online_steps"]) for arm in arms] == [("1e3", 8, 2), ("arm", 8, 10)]


def test_manifest_holds_the_whole_study_whichever_part_was_launched(uneven):
    _, once = uneven.launch("--tasks light --arms Once")
    _, everywhere = uneven.launch("--tasks car")
    (manifest,) = uneven.read_manifests()
    cells = {
        (cell["task"], cell["arm"]): (str(uneven.runs_dir / cell["folder"]), cell["seeds"])
        for cell in manifest["cells"]
    }
    assert list(cells) == [("light", "Everywhere"), ("light", "Once"), ("car", "Everywhere")]
    assert (cells["light", "Once"], cells["car", "Everywhere"]) == (
        (once["run_dir"], [7]),
        (everywhere["run_dir"], [0]),
    )
    assert [manifest[key] for key in ("name", "title", "setting", "built_in")] == ["toy", "Uneven", "", False]
    assert (manifest["tasks"], manifest["arms"]) == (["light", "car"], ["Everywhere", "Once"])


def write_manifest_of(path, runs_dir):
    write_manifest(path.stem, read_study(path), Options(runs_dir))


def test_reference_returns_are_stored_in_each_cell_of_their_task(toy):
    toy.write(STUDY.replace('["good"]', '["good", { env = "boat", reference_returns = [-1200, -150.5] }]'))
    write_manifest_of(toy.file, toy.runs_dir)
    (manifest,) = toy.read_manifests()
    assert [cell.get("reference_returns") for cell in manifest["cells"]] == [
        None,
        None,
        [-1200, -150.5],
        [-1200, -150.5],
    ]


def test_study_files_of_the_same_name_keep_separate_manifests(toy):
    other_file = toy.directory.copy(toy.directory.with_name("other")) / "toy.toml"
    other_file.write_text(STUDY.replace('"B"', '"C"'))
    for path in toy.file, other_file, toy.file, other_file:
        write_manifest_of(path, toy.runs_dir)
    other_file.write_text(STUDY.replace('"B"', '"D"'))
    write_manifest_of(other_file, toy.runs_dir)
    arms_by_file = sorted((manifest["file"], manifest["arms"]) for manifest in toy.read_manifests())
    assert arms_by_file == [("../my study/toy.toml", ["A", "B"]), ("../other/toy.toml", ["A", "D"])]


def test_moved_study_file_replaces_its_own_manifest(toy):
    write_manifest_of(toy.file, toy.runs_dir)
    write_manifest_of(toy.directory.rename(toy.directory.with_name("moved")) / "toy.toml", toy.runs_dir)
    assert [manifest["file"] for manifest in toy.read_manifests()] == ["../moved/toy.toml"]


@pytest.mark.parametrize(("task", "manifest_count"), [("good", 1), ("other", 2)])
def test_manifest_of_release_0_2_0_is_replaced_only_by_its_own_study(toy, task, manifest_count):
    write_manifest_of(toy.file, toy.runs_dir)
    (path,) = toy.runs_dir.glob("studies/*")
    assert path.name == "toy-dae4970c0a.json"  # As that release named it.
    path.write_text(json.dumps({key: value for key, value in toy.read_manifests()[0].items() if key != "file"}))
    toy.write(STUDY.replace("good", task))
    write_manifest_of(toy.file, toy.runs_dir)
    assert len(toy.read_manifests()) == manifest_count


def test_sweep_multiplies_the_arms_that_it_affects_and_pre_trains_only_where_it_must(toy):
    toy.write(STUDY.replace("variant = 1", "refit = false"))
    calls = toy.launch("--seeds 0 --set ratio=0.1,0.5 sizes=[8],[4,2] note=a")
    offline = {call["run_dir"]: call["sizes"] for call in calls if not call["from_offline"]}
    assert list(offline.values()) == [[8], [4, 2]]
    assert [(call["refit"], call["ratio"], call["sizes"]) for call in calls[2:]] == [
        *[(True, 0.1, [8]), (True, 0.1, [4, 2]), (True, 0.5, [8]), (True, 0.5, [4, 2])],
        *[(False, 0.5, [8]), (False, 0.5, [4, 2])],
    ]
    assert all(offline[call["from_offline"]] == call["sizes"] for call in calls[2:])
    (manifest,) = toy.read_manifests()
    assert manifest["setting"] == "note = a"
    assert manifest["arms"][1::4] == ["A, ratio = 0.1, sizes = [4, 2]", "B, sizes = [4, 2]"]


def test_flag_at_its_default_is_still_given_if_another_default_follows_it(toy):
    _, arm = toy.launch("--arms A --set rate=0.1")  # The default, yet giving it moves online_rate's.
    assert arm["rate"] == 0.1
    assert toy.launch("--arms A")[-1]["run_dir"] != arm["run_dir"]


def test_flag_with_no_effect_is_named(toy, capsys):
    toy.write(STUDY.replace("variant = 1", "refit = false, ratio = 0.2"))
    run_launcher(*toy.build_arguments("--arms B --set ratio=0.3 variant=2 --dry-run"))
    lines = ["--set ratio has no effect on any of these arms.", "ratio has no effect on the arm 'B'."]
    assert capsys.readouterr().err.splitlines() == lines


TEXT = st.text('a,"\\[]{}() é', max_size=4)
JSON = st.recursive(st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4)


@given(st.lists(st.dictionaries(TEXT, JSON, max_size=3), min_size=1, max_size=3, unique_by=str))
def test_json_in_a_sweep_is_not_split(objects):
    text = ",".join(json.dumps(value, separators=(",", ":"), ensure_ascii=False) for value in objects)
    assert list(map(json.loads, sweeps.parse_settings((f"env-kwargs={text}",))["env_kwargs"])) == objects


@given(st.integers(1000, 10**8))
def test_step_count_with_thousands_separators_is_rejected_and_the_remedy_works(count):
    with pytest.raises(UsageError, match="--set offline-steps: .* thousands separator"):
        sweeps.parse_settings((f"offline-steps={count:,}",))
    assert sweeps.parse_settings((f"offline-steps={count}",)) == {"offline_steps": [str(count)]}


@pytest.mark.parametrize(
    "pair", ["hidden-size=64,128,256", "distill-steps=0,100", "online-steps=100, 200", "ratio=1,0.5,0"]
)
def test_sweep_that_resembles_one_number_is_accepted(pair):
    (values,) = sweeps.parse_settings((pair,)).values()
    assert values == pair.partition("=")[2].replace(" ", "").split(",")


def test_tuple_takes_either_kind_of_bracket():
    assert sweeps.parse_settings(("sizes=[1, 2],(3,),[],4",)) == {"sizes": [["1", "2"], ["3"], [], "4"]}


def test_missing_dataset_is_generated_once_and_only_for_the_chosen_tasks(toy, monkeypatch, capsys):
    task = '{ env = "scene-play-singletask-task2-v0", dataset = "data/scene.npz", generate = true }'
    toy.write(STUDY.replace('["good"]', f'["good", {task}]'))
    file, commands = toy.directory / "data" / "scene.npz", []
    command = [sys.executable, "-m", "d4rl_lite", "generate", "scene-play", str(file)]
    assert get_dry_run_commands(capsys, *toy.build_arguments())[0][4:] == command

    def run_generator(arguments):
        commands.append(arguments)
        file.write_text("episodes")
        return subprocess.CompletedProcess(arguments, 0)

    monkeypatch.setattr(launch.subprocess, "run", run_generator)
    toy.launch("--tasks good --arms A")
    assert not commands
    assert [call["dataset"] for call in toy.launch("--arms A")] == [str(file)] * 2
    assert toy.launch("--arms A") == [] and commands == [command]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_file_from_another_editor_is_the_same_study(uneven, encoding, newline):
    clean = read_study(uneven.file)
    uneven.file.write_text(UNEVEN, encoding=encoding, newline=newline)
    assert read_study(uneven.file) == clean
    uneven.file.write_text(UNEVEN, encoding="utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read_study(uneven.file)


def test_script_may_import_modules_beside_it(toy):
    (toy.directory / "toy_module.py").write_text("VARIANT = 1")
    source = (toy.directory / "toy.py").read_text().replace("variant: int = 0", "variant: int = toy_module.VARIANT")
    (toy.directory / "toy.py").write_text(source.replace("import argparse", "import argparse, toy_module"))
    assert summarize_calls(toy.launch()) == [
        ("good", "offline", [0, 1]),
        ("good", 1, [0, 1]),
    ]  # Now A and B are one run.


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = 2", "seeds = ", r"not TOML.*line 3"),
        ("seeds = 2", "seed = 2", "unknown key `seed`.*Did you mean seeds"),
        ("seeds = 2", "seeds = 0", "`seeds` takes a count from 1"),
        ("seeds = 2", "seeds = true", "`seeds` takes a count from 1"),
        ("seeds = 2", "seeds = [1.5]", r"`seeds` takes .* not \[1.5\]"),
        ("seeds = 2", "seeds = []", r"`seeds` takes .* not \[\]"),
        ("seeds = 2", "flags = { varient = 1 }", "has the flag varient. Did you mean variant"),
        ("seeds = 2", "flags = { variant = 0.5 }", "the study's flags: variant takes an integer"),
        ("seeds = 2", "#" * 2**20, "at most 1 MiB"),
        ('tasks = ["good"]', "", "`tasks` is missing"),
        ('["good"]', '"good"', "`tasks` takes a list"),
        ('["good"]', '["good", "good"]', "task 2: another task is called 'good'"),
        ('["good"]', "[3]", "task 1: expected a table"),
        ('["good"]', '[{ dataset = "random" }]', "`env` is missing"),
        ('["good"]', '[{ env = "good", dataset = "absent.npz" }]', "my study/absent.npz of good is not a file"),
        ('["good"]', '[{ env = "good", generate = true }]', "`generate` needs `dataset`"),
        ('["good"]', '[{ env = "good", reference-returns = [0, 1] }]', "Did you mean reference_returns"),
        *(
            ('["good"]', f'[{{ env = "good", reference_returns = {value} }}]', "task 1: `reference_returns` takes")
            for value in ("[1, 1]", "[2, 1]", "[1]", "[0, inf]", "[nan, 1]", "[false, true]", '["0", "1"]', "3")
        ),
        ('name = "B"', 'nam = "B"', "arm 2: unknown key `nam`.*Did you mean name"),
        ('name = "B"', 'name = "B"\noffline = 0', "arm 2: `offline` takes a script's name, or false, not 0"),
        ('name = "B"', "", "arm 2: `name` is missing"),
        ('name = "B"', 'name = "A"', "arm 2: another arm on the same task"),
        ('name = "B"', 'name = "B\\n"', "one line of text"),
        ('name = "B"', 'name = "B"\ntasks = ["bad"]', "'bad' is not a task of the study"),
        ('name = "B"', 'name = "B"\nratio = 1', "flags go under `flags`"),
        ('"toy.py"', '"toy"', "'toy' is not one of iql_refit.*ends in .py"),
        ('"toy.py"', '"absent.py"', "There is no script .*my study/absent.py"),
        ('"toy.py"', '"empty.py"', "has no dataclass Args"),
        ('"toy.py"', '"broken.py"', "Cannot import .*broken.py, at line 2: ZeroDivisionError"),
        ('"toy.py"\nflags', '"other/toy.py"\nflags', "have the same name"),
        ("variant = 1", "varient = 1", "arm 'B': toy.py has no flag varient. Did you mean variant"),
        ("variant = 1", "refit = 0", "refit takes true or false"),
        ("variant = 1", "variant = [1, 2]", "variant takes an integer"),
        ("variant = 1", "seed = 1", "`flags` cannot contain seed"),
        ("variant = 1", "note = 2020-01-01", "Put it in quotes"),
        ("variant = 1", "online-steps = 1, online_steps = 2", "given twice"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_file_is_rejected_before_anything_is_written(toy, old, new, message):
    (toy.directory / "empty.py").touch()
    (toy.directory / "broken.py").write_text("\n1 / 0")
    (toy.directory / "other").mkdir()
    (toy.directory / "toy.py").copy_into(toy.directory / "other")
    toy.write(STUDY.replace(old, new))
    with pytest.raises(UsageError, match=message):
        toy.launch()
    assert not toy.runs_dir.exists()
