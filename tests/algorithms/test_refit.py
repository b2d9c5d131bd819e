"""REFIT: the mask, the distillation losses, the offline-to-online transition, and each ablation."""

from fractions import Fraction
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import calql_refit
import doc_examples
import iql_refit
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, are_equal, get_module_name, spy_batches, train_eagerly
from tiny_runs import read_policy

REFERENCE_ACTORS = {iql_refit: reference.apply_iql_actor, calql_refit: reference.apply_calql_actor}
parametrize_backbones = pytest.mark.parametrize("module", REFERENCE_ACTORS, ids=get_module_name)


def get_networks(states, name="actor"):
    """One network at the start and at the end of a phase."""
    return [state.agent.params[name] for state in states]


def find_unchanged_units(before, after):
    """For each unit of each Dense layer, whether its kernel column and bias are bitwise unchanged."""
    equal = sorted(reference.tree_map(np.equal, to_float64(before), to_float64(after)).items())
    return [(layer["kernel"].all(0) & layer["bias"]).tolist() for name, layer in equal if "Dense" in name]


def get_frozen_units(mask):
    return [layer["bias"].tolist() for name, layer in sorted(mask.items()) if "Dense" in name]


def assert_only_frozen_units_are_unchanged(before, after, mask):
    assert find_unchanged_units(before, after) == get_frozen_units(mask)
    assert all(map(any, get_frozen_units(mask)[:-1]))


def assert_frozen_units_change(before, after, mask):
    """A unit that no state of a batch activates has no gradient, so a quarter may be unchanged."""
    is_unchanged = np.concatenate(find_unchanged_units(before, after))
    frozen = np.concatenate(get_frozen_units(mask))
    assert (is_unchanged & frozen).sum() <= frozen.sum() / 4


# -------------------------------------------------------------------------------------------------------------- Mask
@settings(max_examples=30)
@given(st.integers(0, 100))
@example(0)
@example(29)
@example(57)
@example(100)
def test_mask_freezes_the_floor_of_ratio_times_width_units_in_every_layer(percent):
    params = {str(width): {"kernel": np.zeros((2, width)), "bias": np.zeros(width)} for width in (2, 8, 100)}
    mask = iql_refit.freeze_mask(KEY, params | {"log_std": np.zeros(2)}, percent / 100)
    assert not mask.pop("log_std")
    for width, layer in mask.items():
        assert np.sum(np.asarray(layer["bias"])) == int(Fraction(percent, 100) * int(width))
        assert are_equal(layer["kernel"], layer["bias"])


def test_frozen_units_are_sampled_independently_for_each_layer_and_seed():
    params = {name: {"kernel": np.zeros((2, 100)), "bias": np.zeros(100)} for name in "ab"}
    masks = [iql_refit.freeze_mask(jax.random.fold_in(KEY, seed), params, 0.5) for seed in range(10)]
    is_frozen = np.array([layer["bias"] for mask in masks for layer in mask.values()])
    assert len(np.unique(is_frozen, axis=0)) == 20
    assert is_frozen.any(0).all() and not is_frozen.all(0).any()


def test_run_leaves_frozen_units_unchanged_in_distillation_and_updates_them_online(tmp_path):
    run_once, actors = iql_refit.run_once, []

    def record_actor(*arguments):  # called at the start of distillation and of the online phase
        state = run_once(*arguments)
        actors.append(to_float64(iql_refit.select_seed(state.agent.params["actor"], 0)))
        return state

    flags = {"hidden_size": 100, "freeze_ratio": 0.57, "offline_steps": 0, "distill_steps": 20, "final_episodes": 0}
    args = iql_refit.Args(**harness.FLAGS | flags, critic_layers=1, run_dir=str(tmp_path))
    with mock.patch.object(iql_refit, "run_once", record_actor):
        iql_refit.main(args, iql_refit.Task(harness.make_env, harness.make_random_data()))
    (fresh, distilled), policy = actors, read_policy(tmp_path)
    frozen_units = find_unchanged_units(fresh, distilled)
    assert [sum(layer) for layer in frozen_units] == [57, 57, 1]
    for index, is_frozen in enumerate(frozen_units):
        assert (distilled[f"Dense_{index}"]["kernel"] != policy[f"kernel_{index}"]).any(0)[is_frozen].all()


# ------------------------------------------------------------------------------------------------------------ Losses
def apply_actors(module, student, teacher, batch):
    """Return the reference's outputs for the student's actor and for the teacher's."""
    return [REFERENCE_ACTORS[module](networks["actor"], batch["observations"]) for networks in (student, teacher)]


def check_distillation_step(module, compute_loss, **flags):
    """`compute_loss(student, teacher, batch)` is the reference. Its gradient is 0 at frozen units."""
    args, state, replay = harness.make_state(module, **flags)
    state = state._replace(teacher=harness.randomize_tree(state.teacher, 7))
    with spy_batches(module) as batches:
        after, losses = module.update_student(args, state, replay, KEY, 0)
    teacher, batch = to_float64(state.teacher), to_float64(batches[0])
    student = {name: to_float64(state.agent.params[name]) for name in teacher}
    expected = {"distill/loss": compute_loss(student, teacher, batch)}
    if "actor" in student:
        (*_, actions), (*_, targets) = apply_actors(module, student, teacher, batch)
        expected |= {f"distill/error_{index}": np.mean((actions - targets)[:, index] ** 2) for index in range(2)}
    harness.assert_losses(losses, expected)
    gradients = reference.estimate_gradient(lambda student: compute_loss(student, teacher, batch), student)
    gradients = reference.tree_map(lambda gradient, mask: gradient * (1 - mask), gradients, to_float64(state.frozen))
    harness.assert_step(state.agent, after.agent, gradients, {"actor": args.actor_lr, "critic": args.critic_lr}, 0.0)
    assert are_equal(after.teacher, state.teacher)


@parametrize_backbones
@pytest.mark.parametrize("distill_loss", ["mse", "forward-kl", "reverse-kl"])
def test_distillation_matches_the_reference_loss_and_masked_gradient(module, distill_loss):
    def compute_loss(student, teacher, batch):
        return reference.compute_actor_distill_loss(distill_loss, *apply_actors(module, student, teacher, batch))

    check_distillation_step(module, compute_loss, distill_loss=distill_loss)


@parametrize_backbones
@pytest.mark.parametrize(("target", "flags"), [("critic", {}), ("full", harness.LARGER_NETWORKS)])
def test_critic_distillation_regresses_every_network_on_its_teacher(module, target, flags):
    def compute_loss(student, teacher, batch):
        total = reference.compute_critic_distill_loss(student["critic"], teacher["critic"], batch)
        if target == "full":
            total += reference.compute_actor_distill_loss("mse", *apply_actors(module, student, teacher, batch))
        return total

    check_distillation_step(module, compute_loss, distill_target=target, **flags)


def test_copy_std_adds_the_log_std_error_where_the_std_depends_on_the_state():
    def compute_loss(student, teacher, batch):
        actors = student["actor"] | {"log_std": teacher["actor"]["log_std"]}, teacher["actor"]
        student_policy, teacher_policy = (reference.apply_calql_actor(actor, batch["observations"]) for actor in actors)
        log_std_loss = ((student_policy[1] - teacher_policy[1]) ** 2).sum(1).mean()
        return reference.compute_actor_distill_loss("mse", student_policy, teacher_policy) + log_std_loss

    check_distillation_step(calql_refit, compute_loss, copy_std=True)


# -------------------------------------------------------------------------------------- Offline-to-online transition
@parametrize_backbones
def test_student_is_fresh_and_its_teacher_is_the_offline_actor(module):
    states = train_eagerly(module)
    (initial, offline), (student, _) = get_networks(states["offline"]), get_networks(states["distill"])
    harness.assert_initial(student, [3, 8, 8, 2 if module is iql_refit else 4], 2**0.5 if module is iql_refit else 0.01)
    assert not are_equal(student["Dense_0"], initial["Dense_0"])
    assert are_equal(student["log_std"], initial["log_std"]) and not are_equal(student["log_std"], offline["log_std"])
    assert are_equal(states["distill"][1].teacher, {"actor": offline})


@parametrize_backbones
def test_mask_applies_during_distillation_and_not_online(module):
    # The squared error gives Cal-QL's log-std columns no gradient.
    states = train_eagerly(module, distill_loss="forward-kl")
    mask = states["distill"][0].frozen["actor"]
    assert [sum(layer) for layer in get_frozen_units(mask)] == [4, 4, 1 if module is iql_refit else 2]
    assert_only_frozen_units_are_unchanged(*get_networks(states["distill"]), mask)
    assert are_equal(get_networks(states["distill"])[1], get_networks(states["online"])[0])
    assert_frozen_units_change(*get_networks(states["online"]), mask)


@parametrize_backbones
def test_all_but_the_actor_is_inherited_unchanged(module):
    def exclude_actor(state):
        return [{name: x for name, x in part.items() if name != "actor"} for part in state.agent]

    states = train_eagerly(module)
    assert states["offline"][1].agent.adam["critic"].count == 2
    assert are_equal(exclude_actor(states["offline"][1]), exclude_actor(states["distill"][1]))
    assert are_equal(exclude_actor(states["offline"][1]), exclude_actor(states["online"][0]))


@parametrize_backbones
def test_no_refit_starts_the_online_phase_with_the_offline_actor(module):
    states = train_eagerly(module, refit=False)
    assert list(states) == ["offline", "online"]
    assert are_equal(states["online"][0].agent.params, train_eagerly(module)["offline"][1].agent.params)


@pytest.mark.parametrize(
    ("module", "flags"),
    [
        *[(module, flags) for module in REFERENCE_ACTORS for flags in ({}, {"refit": False}, {"freeze_offline": True})],
        (iql_refit, {"distill_steps": 0}),
        (iql_refit, {"keep_frozen": True}),
    ],
)
def test_every_arm_starts_the_online_phase_with_a_fresh_optimiser_at_the_full_learning_rate(module, flags):
    """From a fresh state, Adam changes each parameter by at most its learning rate."""
    start, _ = train_eagerly(module, **flags)["online"]
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(start.agent.adam["actor"]))
    args, replay = harness.make_replay(module, **flags)
    after, _ = module.update_online(args, start, replay, KEY, 15)
    before, after = map(reference.flatten_tree, get_networks([start, after]))
    assert np.abs(after - before).max() == pytest.approx(args.online_actor_lr, rel=1e-3)


# --------------------------------------------------------------------------------------------------------- Ablations
def test_no_distillation_steps_or_a_ratio_of_one_is_a_plain_reset():
    fresh = get_networks(train_eagerly(iql_refit)["distill"])[0]
    assert are_equal(get_networks(train_eagerly(iql_refit, distill_steps=0)["online"])[0], fresh)
    assert are_equal(get_networks(train_eagerly(iql_refit, freeze_ratio=1.0)["online"])[0], fresh)


def test_ratio_of_zero_distils_every_unit():
    states = train_eagerly(iql_refit, freeze_ratio=0.0)
    assert not any(map(any, find_unchanged_units(*get_networks(states["distill"]))))


@parametrize_backbones
def test_keep_frozen_applies_the_mask_online(module):
    states = train_eagerly(module, keep_frozen=True)["online"]
    assert_only_frozen_units_are_unchanged(*get_networks(states), states[0].frozen["actor"])


@parametrize_backbones
def test_freeze_offline_masks_offline_training_and_has_no_student(module):
    states = train_eagerly(module, freeze_offline=True)
    assert list(states) == ["offline", "online"]
    mask = states["offline"][0].frozen["actor"]
    assert_only_frozen_units_are_unchanged(*get_networks(states["offline"]), mask)
    assert are_equal(get_networks(states["offline"])[1], get_networks(states["online"])[0])
    assert_frozen_units_change(*get_networks(states["online"]), mask)


@parametrize_backbones
def test_copy_std_keeps_the_teachers_std_even_under_a_kl_loss(module):
    states = train_eagerly(module, copy_std=True, distill_loss="forward-kl")
    teacher = get_networks(states["offline"])[1]["log_std"]
    assert are_equal(get_networks(states["online"])[0]["log_std"], teacher)
    states_without_copy = train_eagerly(module, distill_loss="forward-kl")
    assert not are_equal(get_networks(states_without_copy["online"])[0]["log_std"], teacher)


@pytest.mark.parametrize("target", ["critic", "full"])
def test_distilled_critic_is_fresh_and_masked_and_the_targets_copy_it(target):
    states = train_eagerly(iql_refit, distill_target=target)
    (fresh, distilled), online = get_networks(states["distill"], "critic"), states["online"][0].agent
    for name, inputs in ("q1", 5), ("q2", 5), ("v", 3):
        harness.assert_initial(fresh[name], [inputs, 8, 8, 1], 2**0.5)
        assert_only_frozen_units_are_unchanged(fresh[name], distilled[name], states["online"][0].frozen["critic"][name])
    assert are_equal(online.params["critic"], distilled) and online.adam["critic"].count == 0
    assert are_equal(online.target, {"q1": distilled["q1"], "q2": distilled["q2"]})
    assert are_equal(online.params["actor"], get_networks(states["offline"])[1]) == (target == "critic")


def test_online_actor_lr_of_zero_freezes_only_the_actor():
    states = train_eagerly(iql_refit, refit=False, online_actor_lr=0.0)
    assert are_equal(*get_networks(states["online"]))
    assert not are_equal(*get_networks(states["offline"])) and not are_equal(*get_networks(states["online"], "critic"))


@pytest.mark.parametrize(("module", "initial"), [(iql_refit, 0), (calql_refit, -1)])
def test_reset_std_restores_the_initial_std_and_keeps_the_mean(module, initial):
    args, state, replay = harness.make_state(module, refit=False, reset_std=True)
    actors = get_networks([state, module.start_online_phase(args, state, replay, KEY)])
    observations = to_float64(replay.offline["observations"])
    before, after = (REFERENCE_ACTORS[module](to_float64(actor), observations) for actor in actors)
    np.testing.assert_array_equal(after[0], before[0])
    assert np.abs(after[1] - initial).max() < 0.1 < np.abs(before[1] - initial).max()


def test_documented_example_adds_refit_to_another_flax_actor():
    (code,) = doc_examples.get_code_blocks("docs/refit.md", "python")
    namespace = {}
    exec(code, namespace)
    fresh, student = namespace["fresh"]["params"], namespace["student"]["params"]
    assert [sum(layer) for layer in find_unchanged_units(fresh, student)] == [2, 32]
    compute_loss, states = namespace["compute_loss"], namespace["states"]
    assert compute_loss(namespace["student"], states) < 0.1 * compute_loss(namespace["fresh"], states)
