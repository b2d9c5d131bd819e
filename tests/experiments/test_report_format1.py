"""Runs of format 1, from release 0.1.0 or from custom scripts, do not record which flags were changed."""

import json

import pytest

from experiments import scripts
from synthetic_runs import (
    get_arm_scores,
    get_cell_scores,
    write_directory,
)

# As the first release wrote it for `iql_refit.py --env halfcheetah-random-v2`, without versions and identities.
RELEASED_CONFIG = json.loads("""{
    "env": "halfcheetah-random-v2", "dataset": null, "dataset_size": 1000000, "max_episode_steps": 1000,
    "reward_scale": 1.9704157777548852, "reward_shift": 0.0, "normalize_observations": false, "seed": 0,
    "offline_steps": 1000000, "online_steps": 300000, "batch_size": 256, "hidden_size": 256, "discount": 0.99,
    "target_rate": 0.005, "critic_lr": 0.0003, "actor_lr": 0.0003, "online_actor_lr": 0.0003, "reset_std": false,
    "expectile": 0.7, "beta": 3.0, "max_weight": 100.0, "refit": true, "distill_steps": 100000, "freeze_ratio": 0.5,
    "distill_target": "actor", "distill_loss": "mse", "copy_std": false, "keep_frozen": false, "freeze_offline": false,
    "log_every": 5000, "offline_eval_every": 100000, "eval_every": 25000, "eval_episodes": 10, "final_episodes": 100,
    "run_dir": null, "from_offline": null, "resume_changed_code": false, "track": false, "format": 1,
    "script": "iql_refit", "script_sha256": "0", "data_source": "halfcheetah-random-v2", "data_fingerprint": "0"
}""")
CUSTOM_CONFIG = {"format": 1, "script": "elsewhere", "env": "Mine-v0", "seed": 0, "offline_steps": 4, "online_steps": 4}


def write_format_1_run(root, score, config):
    record = {"phase": "online", "step": config["online_steps"], "eval/score": score}
    write_directory(root / str(score) / f"seed-{config['seed']}", config, [record])


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({}, "IQL + REFIT"),
        ({"refit": False, "freeze_ratio": 0.3, "keep_frozen": True}, "IQL"),
        ({"refit": False, "online_actor_lr": 0.0}, "IQL, online actor rate 0"),
        ({"actor_lr": 0.001, "online_actor_lr": 0.001}, "IQL + REFIT, actor_lr = 0.001"),
        ({"actor_lr": 0.001}, "IQL + REFIT, actor_lr = 0.001, online_actor_lr = 0.0003"),
        ({"expectile": 0.9}, "IQL + REFIT, expectile = 0.9"),
        ({"env": "antmaze-umaze-v2", "expectile": 0.9, "beta": 10.0, "reward_shift": -1.0}, "IQL + REFIT"),
    ],
)
def test_format_1_run_is_named_by_its_non_default_flags(tmp_path, flags, name):
    write_format_1_run(tmp_path, 1, RELEASED_CONFIG | ({"reward_scale": 1.0} if "env" in flags else {}) | flags)
    assert get_arm_scores(tmp_path) == {name: [1]}


def test_format_1_run_has_the_paper_setting_unless_its_time_limit_differs(tmp_path):
    write_format_1_run(tmp_path, 1, RELEASED_CONFIG)
    write_format_1_run(tmp_path, 2, RELEASED_CONFIG | {"max_episode_steps": 50})
    assert [label for label, _, _ in get_cell_scores(tmp_path)] == [
        "the task's own data; 1M offline, 300k online (as in the paper)",
        "the task's own data; max_episode_steps = 50; 1M offline, 300k online (not as in the paper)",
    ]


def test_data_dependent_default_is_shown_where_it_varies(tmp_path):
    write_format_1_run(tmp_path, 1, RELEASED_CONFIG | {"reward_scale": 2.0})
    write_format_1_run(tmp_path, 2, RELEASED_CONFIG | {"reward_scale": 5.0, "refit": False})
    assert get_arm_scores(tmp_path) == {"IQL + REFIT, reward_scale = 2": [1], "IQL, reward_scale = 5": [2]}


def test_custom_script_is_named_by_the_flags_that_vary(tmp_path):
    for score, flags in enumerate([{"weight": 0.1}, {"weight": 0.1, "seed": 1}, {"weight": [2]}, {"seed": 2}]):
        write_format_1_run(tmp_path, score, CUSTOM_CONFIG | {"same": 1} | flags)
    assert get_arm_scores(tmp_path) == {
        "elsewhere, weight = 0.1": [0, 1],
        "elsewhere, weight = [2]": [2],
        "elsewhere": [3],
    }


def test_script_named_in_a_config_is_never_imported(tmp_path, monkeypatch):
    script = tmp_path / "mine.py"
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scripts, "ROOT", tmp_path)
    for score, name in enumerate(["mine", "mine.py", str(script)]):
        write_format_1_run(tmp_path / "runs", score, CUSTOM_CONFIG | {"script": name})
    assert len(get_arm_scores(tmp_path / "runs")) == 3 and not (tmp_path / "ran").exists()
