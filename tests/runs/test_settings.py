"""Updates per step, collection, the offline share, the critics' shape and the cosine schedule."""

import itertools
import re
from unittest import mock

import jax.numpy as jnp
import optax
import pytest

import calql_pars
import calql_refit
import iql_cpr
import iql_opt
import iql_refit
import reference_harness as harness
import tiny_runs
from reference_harness import KEY, OFFLINE_COUNT, are_equal, get_module_name

# One run combines all of its script's flags, since each combination is compiled separately. The four scripts have both
# backbones, and each method that changes `train` or `run_step`.
CRITIC_FLAGS = {"critic_layers": 1, "critic_layer_norm": True}
COSINE_FLAGS = {"actor_schedule": "cosine"}
UPDATE_FLAGS = {"updates_per_step": 2, "collect_steps": 2}
SETTINGS = {  # (flags that a branch shares with its parent, flags that it may change)
    "iql_refit": (CRITIC_FLAGS | COSINE_FLAGS | {"critic_layers": 3}, UPDATE_FLAGS | {"offline_share": 0.25}),
    "calql_refit": (CRITIC_FLAGS, UPDATE_FLAGS | {"offline_share": 0.0}),
    "iql_opt": (CRITIC_FLAGS | COSINE_FLAGS, UPDATE_FLAGS | {"collect_steps": 8}),
    "iql_cpr": (CRITIC_FLAGS | COSINE_FLAGS, UPDATE_FLAGS),
}
COMMON_FLAGS = {"log_every": 1, "final_episodes": 0, "actor_lr": 0.01, "critic_lr": 0.01}
OFFLINE_STEPS, ONLINE_STEPS = tiny_runs.TINY_FLAGS["offline_steps"], tiny_runs.TINY_FLAGS["online_steps"]
every_script = pytest.mark.parametrize("script", SETTINGS)


def get_flags(script):
    offline_flags, online_flags = SETTINGS[script]
    return COMMON_FLAGS | offline_flags | online_flags


@pytest.fixture
def run_directory(reference_run, script):
    return reference_run(script, **get_flags(script))


def read_checkpoint_arrays(run_directory):
    return tiny_runs.read_arrays(run_directory / "seed-0" / "checkpoint.npz")


def find_updated_steps(run_directory, network):
    """Return the zero-based online steps after which the weight norm of `network` has changed."""
    key = f"{network}/weight_norm"
    pairs = itertools.pairwise(tiny_runs.read_metrics(run_directory))
    return [new["step"] - 1 for old, new in pairs if new["phase"] == "online" and new[key] != old[key]]


# ----------------------------------------------------------------------------------------------------- Complete runs
@every_script
def test_critics_are_updated_given_number_of_times_per_step_after_collection(script, run_directory):
    first_step = get_flags(script)["collect_steps"]
    if script == "calql_refit":  # It samples only finished online episodes.
        first_episode_end = tiny_runs.find_episode_boundaries(tiny_runs.read_checkpoint(run_directory)).argmax()
        assert first_episode_end > first_step
        first_step = first_episode_end
    assert find_updated_steps(run_directory, "critic") == list(range(first_step, ONLINE_STEPS))
    assert tiny_runs.read_checkpoint(run_directory)["updates"] == OFFLINE_STEPS + 2 * (ONLINE_STEPS - first_step)


@every_script
def test_losses_and_throughput_are_logged_only_for_applied_updates(script, run_directory):
    records = [record for record in tiny_runs.read_metrics(run_directory) if record["phase"] == "online"]
    logged_steps = [record["step"] - 1 for record in records if any(key.endswith("loss") for key in record)]
    assert logged_steps == find_updated_steps(run_directory, "critic")
    timed_steps = {record["step"] - 1 for record in records if "time/updates_per_second" in record}
    assert timed_steps and timed_steps <= set(logged_steps)


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        # The schedule has 13 updates. Distillation takes 9, which leaves two steps after collection.
        ("iql_refit", [2, 3]),
        ("iql_opt", []),
        # The revivals before steps 10 and 20 take 6 and 9 updates. Then the actor has two on every second step.
        ("iql_cpr", [10, 11, 13, 15, 17, 20, 21]),
    ],
)
def test_actor_is_updated_online_from_end_of_collection_to_end_of_schedule(script, steps, run_directory):
    assert find_updated_steps(run_directory, "actor") == steps


@pytest.mark.parametrize("script", ["calql_refit"])
def test_actor_with_constant_learning_rate_is_updated_whenever_critics_are(run_directory):
    assert find_updated_steps(run_directory, "actor") == find_updated_steps(run_directory, "critic") != []


@every_script
def test_critic_flags_apply_to_every_critic_and_no_other_network(script, run_directory):
    layers = {}
    for name in read_checkpoint_arrays(run_directory):
        if match := re.fullmatch(r"state/(\w+/(?:params|target)/.*)/(\w+_\d)/bias", name):
            layers.setdefault(match[1], set()).add(match[2])
    flags = get_flags(script)
    critic = {f"Dense_{index}" for index in range(flags["critic_layers"] + 1)}
    critic |= {f"LayerNorm_{index}" for index in range(flags["critic_layers"])}
    names = ["params/critic/q1", "params/critic/q2", "target/q1", "target/q2"]
    if script.startswith("iql"):
        names.append("params/critic/v")
    default_layers = {"Dense_0", "Dense_1", "Dense_2"}
    expected = {"agent/params/actor": default_layers} | {f"agent/{name}": critic for name in names}
    if script == "iql_opt":
        expected |= {"new/params/ratio": default_layers} | {f"new/{name}": critic for name in names}
    assert layers == expected


def assert_same_run_and_state(run_directory, expected_directory):
    tiny_runs.assert_same_run(run_directory, expected_directory)
    assert are_equal(
        read_checkpoint_arrays(run_directory) | {"progress": 0},
        read_checkpoint_arrays(expected_directory) | {"progress": 0},
    )


@every_script
def test_repeatedly_stopped_run_ends_bit_for_bit_equal(script, run_directory, tmp_path):
    interrupt_points = [("offline", 5), ("online", 1), ("online", 3), ("online", 13)]
    if script.endswith("refit"):
        interrupt_points.insert(1, ("distill", 4))
    elif script.endswith("opt"):
        interrupt_points.insert(3, ("pretrain", 3))
    elif script.endswith("cpr"):
        interrupt_points.insert(3, ("revival", 1))
    for phase, step in interrupt_points:
        tiny_runs.run_until_signal(script, tmp_path, phase, step, **get_flags(script))
    assert_same_run_and_state(tiny_runs.run_script(script, tmp_path, **get_flags(script)), run_directory)


@every_script
def test_branch_from_run_without_online_flags_ends_bit_for_bit_equal(script, run_directory, tmp_path):
    offline_flags, _ = SETTINGS[script]
    tiny_runs.run_until_signal(script, tmp_path / "parent", "offline", OFFLINE_STEPS, **offline_flags, **COMMON_FLAGS)
    branch = tiny_runs.run_script(script, tmp_path / "branch", from_offline="../parent", **get_flags(script))
    assert_same_run_and_state(branch, run_directory)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        *[(name, {"offline_steps": 14}, "offline_steps is 13 there and 14 here") for name in SETTINGS if "iql" in name],
        ("iql_refit", {"actor_schedule": "constant"}, "actor_schedule is cosine there and constant here"),
        ("iql_refit", {"critic_layers": 2}, "critic_layers is 3 there and 2 here"),
        ("calql_refit", {"critic_layer_norm": False}, "critic_layer_norm is True there and False here"),
    ],
)
def test_branch_cannot_lengthen_cosine_schedule_or_change_networks(script, flags, message, run_directory, tmp_path):
    assert message in tiny_runs.get_cli_error(
        script, tmp_path, from_offline=str(run_directory), **get_flags(script) | flags
    )


@pytest.mark.parametrize("script", ["iql_cpr", "calql_cpr"])
def test_cpr_rejects_collection_beyond_first_revival(script, tmp_path):
    assert "--collect-steps cannot exceed --reset-every" in tiny_runs.get_cli_error(script, tmp_path, collect_steps=11)


# ---------------------------------------------------------------------------------------------------- Update by update
def get_actor_learning_rates(module, **flags):
    """Return the learning rate of each update of the actor, under a cosine schedule of five updates."""
    flags = {"offline_steps": 5, "online_actor_lr": None} | COSINE_FLAGS | flags
    learning_rates = []

    def record_learning_rate(args, agent, grads, actor_lr):
        if "actor" in grads:
            learning_rates.append(float(actor_lr))
        return apply_gradients(args, agent, grads, actor_lr)

    apply_gradients = module.apply_gradients
    with mock.patch.object(module, "apply_gradients", record_learning_rate):
        harness.train_eagerly.__wrapped__(module, **flags)
    return learning_rates


@pytest.mark.parametrize(
    ("module", "flags", "counts"),
    [
        pytest.param(iql_refit, {"refit": False}, [5, 6], id="baseline"),
        pytest.param(iql_refit, {"online_steps": 5, "collect_steps": 1}, range(6), id="student"),
        pytest.param(iql_refit, {"distill_target": "critic"}, [5, 6], id="only the critic has a student"),
        pytest.param(
            iql_opt, {"refit": True, "collect_steps": 1, "pretrain_steps": 1, "online_steps": 3}, range(4), id="opt"
        ),
        pytest.param(
            iql_cpr,
            {"warmup_steps": 0, "reset_every": 2, "revival_passes": 2, "online_steps": 6},
            [5, 0, 1, 2, 0, 1, 2],
            id="reinitialised actors",
        ),
    ],
)
def test_cosine_learning_rate_follows_each_actors_own_update_count(module, flags, counts):
    schedule = optax.cosine_decay_schedule(harness.FLAGS["actor_lr"], decay_steps=5)
    expected = [float(schedule(count)) for count in [*range(5), *counts]]
    assert get_actor_learning_rates(module, **flags) == pytest.approx(expected, rel=1e-5, abs=0)


def test_online_actor_lr_replaces_cosine_schedule():
    assert get_actor_learning_rates(iql_refit, refit=False, online_actor_lr=0.02)[5:] == [0.02, 0.02]


@pytest.mark.parametrize(("share", "expected_offline_count"), [(0.0, 0), (0.25, 1000), (1.0, 4000)])
@pytest.mark.parametrize(("module", "online_count"), [(iql_refit, 13), (calql_refit, 7), (calql_pars, 7)])
def test_online_batch_has_exactly_the_offline_share(module, online_count, share, expected_offline_count):
    args, state, replay = harness.make_state(module, batch_size=4000, offline_share=share)
    replay = replay._replace(episode_start=jnp.int32(7))
    indices = harness.get_sampled_indices(module, module.update_online, args, state, replay, step=12)
    assert (indices < OFFLINE_COUNT).sum() == expected_offline_count
    if share > 0:
        harness.assert_uniform(indices[indices < OFFLINE_COUNT], 0, OFFLINE_COUNT)
    if share < 1:
        harness.assert_uniform(indices[indices >= OFFLINE_COUNT], OFFLINE_COUNT, OFFLINE_COUNT + online_count)


def test_iql_at_offline_share_of_zero_samples_only_first_online_transition_at_first_step():
    args, state, replay = harness.make_state(iql_refit, offline_share=0.0)
    indices = harness.get_sampled_indices(iql_refit, iql_refit.update_online, args, state, replay, step=0)
    assert set(indices) == {OFFLINE_COUNT}


@pytest.mark.parametrize("module", [calql_refit, calql_pars], ids=get_module_name)
@pytest.mark.parametrize("finished_count", [0, 1])
def test_calql_at_offline_share_of_zero_discards_updates_until_an_episode_has_ended(module, finished_count):
    args, state, replay = harness.make_state(module, offline_share=0.0)
    new_state, _ = module.update_online(args, state, replay._replace(episode_start=jnp.int32(finished_count)), KEY, 0)
    assert are_equal(new_state, state) == (finished_count == 0)
