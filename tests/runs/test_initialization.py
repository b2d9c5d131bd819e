"""Batched QR factorisations can deadlock XLA's CPU threads, so networks are initialised one seed at a time.

The deadlock needs two free cores and large matrices, so these tests inspect the traced program instead.
"""

import re
from functools import partial

import jax
import numpy as np
import pytest

import bandit2d
import iql_refit

KEYS = jax.random.split(jax.random.key(0), 5)


def get_qr_ranks(function, *inputs):
    """Return the number of axes of each array that `function` factorises."""
    shapes = re.findall(r"\[([\d,]+)\] = qr\[", str(jax.make_jaxpr(function)(*inputs)))
    return {len(shape.split(",")) for shape in shapes}


def test_plain_vmap_batches_factorization():
    assert get_qr_ranks(jax.vmap(lambda key: jax.nn.initializers.orthogonal()(key, (4, 4))), KEYS) == {3}


@pytest.mark.parametrize("start_phase", [iql_refit.init_student, iql_refit.start_online_phase])
def test_scripts_initialize_one_seed_at_a_time(start_phase):
    args = iql_refit.Args(hidden_size=4, action_size=1, freeze_ratio=0.5, reset_std=True)
    data = {"observations": np.ones((2, 3), "float32"), "actions": np.ones((2, 1), "float32")}
    state = jax.eval_shape(jax.vmap(lambda key: iql_refit.init_state(args, key, data)), KEYS)
    replay = iql_refit.ReplayBuffer(data, {}, np.zeros(5, "int32"))
    assert get_qr_ranks(partial(iql_refit.run_once, args, start_phase), state, replay, KEYS) == {2}


def test_bandit_initializes_one_seed_at_a_time():
    assert get_qr_ranks(jax.vmap(bandit2d.init_agent, (0, None)), KEYS, bandit2d.make_data()) == {2}
