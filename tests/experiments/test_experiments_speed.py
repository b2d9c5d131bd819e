"""The benchmark's arithmetic, and that it runs. No test asserts a speed."""

import csv
import json
import re

import pytest
import tyro

from experiments import operations, scripts, speed
from experiments.errors import UsageError
from experiments.runs import read_run


def make_case(script, task="hopper-medium-v2", seed_count=1, **settings):
    return speed.Case(scripts.load_script(script), task, seed_count, settings)


def count_operations(script, sizes=(17, 6), **flags):
    defaults = scripts.load_script(script).get_defaults({"env": "halfcheetah-medium-v2"})
    return operations.count_operations(defaults | {"script": script} | flags, *sizes)


@pytest.mark.parametrize(
    ("script", "layers", "sizes", "gigaflop"),
    [("iql_refit", 2, (17, 6), 0.5365), ("calql_refit", 2, (17, 6), 7.67), ("calql_refit", 4, (29, 8), 22.04)],
)
def test_operations_per_update(script, layers, sizes, gigaflop):
    assert count_operations(script, sizes, critic_layers=layers)["offline"] / 1e9 == pytest.approx(gigaflop, rel=5e-4)


@pytest.mark.parametrize("script", scripts.PROJECT)
def test_only_the_online_count_follows_updates_per_step(script):
    plain = count_operations(script)
    assert count_operations(script, updates_per_step=4, critic_layer_norm=True) == plain | {
        "online": 4 * plain["online"]
    }


def test_further_critic_layer_counts_in_both_q_networks_and_v():
    # Each of the three is trained (three products) and is also a target (one).
    added = count_operations("iql_refit", critic_layers=3)["offline"] - count_operations("iql_refit")["offline"]
    assert added == 3 * 4 * 2 * 256**3


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_further_actor_layer_counts_in_the_student_and_the_teacher(script):
    added = count_operations(script, actor_layers=3)["distill"] - count_operations(script)["distill"]
    assert added == 4 * 2 * 256**3


def test_wsrl_counts_its_ensemble_and_no_penalty_actions_online():
    sizes = {"hidden_size": 1, "batch_size": 1, "sizes": (1, 1), "critic_layers": 2}
    q_forward, q_trained, actor_forward, actor_trained = 4, 10, 4, 11
    critic_step = 10 * q_trained + 2 * q_forward + actor_forward
    actor_step = actor_trained + 2 * 10 * q_forward
    assert count_operations("calql_wsrl", **sizes)["online"] == 2 * 4 * (critic_step + actor_step)
    assert count_operations("calql_wsrl", num_critics=2)["offline"] == count_operations("calql_refit")["offline"]


def test_config_without_actor_layers_has_two():
    config = make_case("iql_refit", "halfcheetah-medium-v2").get_flags() | {"script": "iql_refit"}
    del config["actor_layers"]
    assert operations.count_operations(config, 17, 6) == count_operations("iql_refit", actor_layers=2)


def test_distillation_counts_the_networks_that_have_a_student():
    tiny = {"hidden_size": 1, "batch_size": 1, "sizes": (1, 1)}
    actor, q = 4 * 3 - 1, 4 * 4 - 2  # four products for each weight, but three in the first layer
    counts = [
        count_operations("iql_refit", distill_target=target, **tiny)["distill"]
        for target in ("actor", "critic", "full")
    ]
    assert counts == [2 * actor, 2 * (2 * q + actor), 2 * (2 * q + 2 * actor)]


def test_trained_network_needs_no_gradient_for_its_inputs():
    assert operations.count_network_cost(2, 3, 5) == (6 + 15, 2 * 6 + 3 * 15)


def test_rates_come_from_the_last_record_of_each_phase_and_count_online_steps(tmp_path):
    config = {"format": 1, "script": "iql_opt", "env": "", "seed": 0, "offline_steps": 9, "online_steps": 9}
    (tmp_path / "config.json").write_text(json.dumps(config | {"updates_per_step": 4}))
    rates = [("offline", 5, 1), ("offline", 9, 50), ("online", 2, 999), ("pretrain", 3, 7), ("online", 9, 40)]
    records = [{"phase": phase, "step": step, "time/updates_per_second": rate} for phase, step, rate in rates]
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    assert speed.get_step_rates(read_run(tmp_path)) == {"offline": 50, "pretrain": 7, "online": 10}


def test_default_run_has_500_episodes_of_evaluation():
    rates = {"offline": 1000, "distill": 2000, "online": 500}
    seconds = speed.estimate_default_run(make_case("iql_refit"), rates, evaluation_step_seconds=1e-4)
    assert seconds == pytest.approx((1000 + 50 + 600, (3 * 100 + (9 + 11) * 10) * 1000 * 1e-4))


@pytest.mark.parametrize("script", scripts.PROJECT)
@pytest.mark.parametrize("peak_flops", [1e9, 5e13])
def test_budgets_are_valid_and_longer_than_the_compiling_step(script, peak_flops):
    flags = speed.compute_budgets(make_case(script, seed_count=5), 2, peak_flops)
    scripts.load_script(script).check_flags(flags)
    timed = [count for name, count in flags.items() if name in ("offline_steps", "distill_steps", "pretrain_steps")]
    timed.append(flags["online_steps"] - flags["collect_steps"])
    assert all(count >= 20 for count in timed)


def test_budgets_on_a_gpu_grow_with_the_seconds_and_allow_for_the_simulator():
    flags = speed.compute_budgets(make_case("iql_refit", seed_count=5), 60, 5e13)
    assert flags["offline_steps"] > 200_000
    assert 5 * flags["online_steps"] * speed.D4RL_STEP_SECONDS < 60


def test_first_start_has_an_empty_cache_and_the_repeat_has_what_it_wrote(monkeypatch, tmp_path):
    cache_listings = []

    def record_cache(script, flags, cache_directory):
        cache_listings.append(sorted(path.name for path in cache_directory.iterdir()))
        (cache_directory / "own").touch()
        if cache_directory == tmp_path:
            raise InterruptedError

    (tmp_path / "another case").touch()
    monkeypatch.setattr(speed, "measure_start_up", record_cache)
    monkeypatch.setattr(speed, "run_to_completion", record_cache)
    with pytest.raises(InterruptedError):
        speed.measure_case(make_case("iql_refit"), {}, tmp_path)
    assert cache_listings == [[], ["own"], ["another case", "own"]]


@pytest.mark.parametrize("function", [speed.measure_start_up, speed.run_to_completion])
def test_failing_script_is_reported_by_its_last_line(tmp_path, function):
    (tmp_path / "broken.py").write_text("print('loading', flush=True); raise SystemExit('error: no data')")
    script = scripts.Script(tmp_path / "broken.py", "", scripts.load_script("iql_refit").module)
    with pytest.raises(UsageError, match=r"broken\.py failed with status 1: error: no data"):
        function(script, {}, tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tasks": ()}, "empty"),
        ({"scripts": ("nope",)}, "not nope"),
        ({"seeds": (0,)}, "positive"),
        ({"tasks": ("nope",)}, "not nope"),
        ({"rounds": 0}, "positive"),
        ({"set": ("critic-layer-norm",)}, "FLAG=VALUE"),
        ({"set": ("update-per-step=4",)}, "Did you mean updates-per-step"),
        ({"set": ("updates-per-step=0",)}, "must be from 1"),
        ({"set": ("online-steps=5",)}, "cannot change online-steps"),
    ],
)
def test_invalid_options_are_rejected(options, cause, monkeypatch):
    monkeypatch.setattr(speed, "measure_peak_flops", lambda: 1e11)
    with pytest.raises(UsageError, match=cause):
        speed.main(speed.Options(**options))


def test_rounds_alternate_and_give_medians_as_fractions_of_the_best_peak(monkeypatch):
    order, rates = [], iter([100, 10, 900, 50, 120, 20])

    def measure_case(case, flags, shared_cache):
        order.append(case.seed_count)
        figures = {"start_up": 1, "repeated_start_up": 1, "peak_bytes": 1}
        return figures | {"offline_rate": next(rates), "offline_operations": 1e9}

    monkeypatch.setattr(speed, "measure_peak_flops", iter([100e9, 125e9, 200e9, 50e9]).__next__)
    monkeypatch.setattr(speed, "measure_case", measure_case)
    table = speed.main(speed.Options(("iql_refit",), ("hopper-medium-v2",), seeds=(1, 2), rows=10, rounds=3))
    assert order == [1, 2, 1, 2, 1, 2]
    assert [line.split(" | ")[3] for line in table.splitlines()[4:]] == ["120 (0.60)", "20.0 (0.10)"]


def test_command_reports_every_phase(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "measure_peak_flops", lambda: speed.time_matmul(size=64))
    arguments = "--scripts iql_refit --tasks hopper-medium-v2 --seeds 1 --rows 2000 --hidden-size 8 --seconds 0.01"
    arguments += " --set updates-per-step=2 actor-layer-norm=true --out"
    table = speed.main(tyro.cli(speed.Options, args=[*arguments.split(), str(tmp_path / "speed.csv")]))
    assert re.search(r"\| iql_refit \| hopper-medium-v2 \| 1 \|( [\d.,]+( \([\d.]+\)|%)? \|){7}\n", table)
    (result,) = csv.DictReader((tmp_path / "speed.csv").read_text().splitlines())
    assert {name for name in result if name.endswith("_rate")} == {"offline_rate", "distill_rate", "online_rate"}
    assert float(result["online_operations"]) == 2 * count_operations("iql_refit", (11, 3), hidden_size=8)["online"]
