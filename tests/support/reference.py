"""The methods' mathematics in float64 NumPy, from their definitions. It uses neither JAX nor the scripts.

A parameter named `detached` is a copy of the network being differentiated, through which no gradient passes.
"""

import numpy as np


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)


def get_leaves(tree):
    return [leaf for key in sorted(tree) for leaf in get_leaves(tree[key])] if isinstance(tree, dict) else [tree]


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in get_leaves(tree)])


def to_float64(tree):
    return tree_map(lambda leaf: np.array(leaf, np.float64), tree)


def estimate_gradient(loss_function, params, step=1e-6):
    """Central differences in every parameter."""
    params = to_float64(params)

    def differentiate_leaf(leaf):
        gradient = np.zeros_like(leaf)
        for index in np.ndindex(leaf.shape):
            value = leaf[index]
            leaf[index] = value + step
            upper_loss = loss_function(params)
            leaf[index] = value - step
            gradient[index] = (upper_loss - loss_function(params)) / (2 * step)
            leaf[index] = value
        return gradient

    return tree_map(differentiate_leaf, params)


def apply_adam(params, gradients, learning_rate):
    """Kingma and Ba's Algorithm 1, from a fresh state."""
    first_moment = second_moment = 0.0
    for count, gradient in enumerate(gradients, 1):
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        direction = first_moment / (1 - 0.9**count) / (np.sqrt(second_moment / (1 - 0.999**count)) + 1e-8)
        params = params - learning_rate * direction
    return params


# ---------------------------------------------------------------------------------------------------------- Networks
def compute_layers(network, *inputs):
    """Return the input, each hidden layer's pre-activations, and the output."""
    values, index = [np.concatenate(inputs, -1)], 0
    while dense := network.get(f"Dense_{index}"):
        x = (np.maximum(values[-1], 0) if index else values[0]) @ dense["kernel"] + dense["bias"]
        if norm := network.get(f"LayerNorm_{index}"):
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
            x = x * norm["scale"] + norm["bias"]
        values.append(x)
        index += 1
    return values


def apply_network(network, *inputs):
    return compute_layers(network, *inputs)[-1]


def compute_values(network, *inputs):
    return apply_network(network, *inputs)[..., 0]


def backpropagate(network, cotangents, *inputs):
    """The gradient of sum(cotangents * compute_values(network, *inputs)), for a network without LayerNorm."""
    values, cotangents, gradient = compute_layers(network, *inputs), cotangents[:, None], {}
    for index in reversed(range(len(network))):
        layer_inputs = np.maximum(values[index], 0) if index else values[0]
        gradient[f"Dense_{index}"] = {"kernel": layer_inputs.T @ cotangents, "bias": cotangents.sum(0)}
        cotangents = cotangents @ network[f"Dense_{index}"]["kernel"].T * (values[index] > 0)
    return gradient


def get_q_networks(critic):
    return {name: network for name, network in critic.items() if name != "v"}


def compute_min_q(critic, observations, actions):
    return np.min([compute_values(network, observations, actions) for network in get_q_networks(critic).values()], 0)


def compute_normal_log_density(x, mean, log_std):
    return -0.5 * ((x - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)


# --------------------------------------------------------------------------------------------------------------- IQL
def apply_iql_actor(actor, observations):
    """Return the Gaussian's mean and log-std, and the deterministic action."""
    mean = np.tanh(apply_network(actor, observations))
    return mean, np.clip(actor["log_std"], -5, 2) + np.zeros_like(mean), mean


def compute_advantages(critic, target, batch):
    observations = batch["observations"]
    return compute_min_q(target, observations, batch["actions"]) - compute_values(critic["v"], observations)


def compute_iql_residuals(critic, detached, target, batch, args):
    """Return the advantages, their expectile weights, and each Q network's TD errors."""
    advantages = compute_advantages(critic, target, batch)
    next_values = compute_values(detached["v"], batch["next_observations"])
    backup = batch["rewards"] + args.discount * batch["masks"] * next_values
    inputs = batch["observations"], batch["actions"]
    errors = {name: compute_values(network, *inputs) - backup for name, network in get_q_networks(critic).items()}
    return advantages, np.where(advantages > 0, args.expectile, 1 - args.expectile), errors


def compute_iql_critic_losses(critic, detached, target, batch, args):
    advantages, weights, errors = compute_iql_residuals(critic, detached, target, batch, args)
    q_loss = sum(np.mean(error**2) for error in errors.values())
    return {"value/loss": np.mean(weights * advantages**2), "critic/loss": q_loss}


def compute_iql_critic_gradient(critic, detached, target, batch, args):
    """The analytic gradient, because OPT's reference differentiates it numerically."""
    advantages, weights, errors = compute_iql_residuals(critic, detached, target, batch, args)
    inputs, batch_size = (batch["observations"], batch["actions"]), len(advantages)
    gradient = {name: backpropagate(critic[name], 2 * error / batch_size, *inputs) for name, error in errors.items()}
    return gradient | {"v": backpropagate(critic["v"], -2 * weights * advantages / batch_size, batch["observations"])}


def compute_iql_actor_loss(actor, advantages, batch, args):
    mean, log_std, _ = apply_iql_actor(actor, batch["observations"])
    weights = np.minimum(np.exp(args.beta * advantages), args.max_weight)
    return -np.mean(weights * compute_normal_log_density(batch["actions"], mean, log_std).sum(1))


# ------------------------------------------------------------------------------------------------------------ Cal-QL
def apply_calql_actor(actor, observations):
    mean, raw_log_std = np.split(apply_network(actor, observations), 2, -1)
    scale, offset = actor["log_std"]
    return mean, np.clip(scale * raw_log_std + offset, -20, 2), np.tanh(mean)


def compute_squashed_log_density(unsquashed, mean, log_std):
    """The log-density of the action tanh(unsquashed), by the change of variables: tanh' = 1 / cosh^2."""
    return (compute_normal_log_density(unsquashed, mean, log_std) + 2 * np.log(np.cosh(unsquashed))).sum(-1)


def repeat_observations(observations, actions):
    """Return a Q network's inputs for `actions` of shape (batch, samples, action size)."""
    return np.repeat(observations[:, None], actions.shape[1], 1), actions


def compute_calql_critic_losses(critic, log_multiplier, target, batch, args):
    """`batch` also holds the sampled actions. The first third of its `penalty_actions` are the uniform ones."""
    next_values = compute_min_q(target, *repeat_observations(batch["next_observations"], batch["backup_actions"]))
    backup = batch["rewards"] + args.discount * batch["masks"] * next_values.max(1)
    td_loss, gaps, means, sample_count = 0.0, [], [], args.sampled_actions
    for network in critic.values():
        data_values = compute_values(network, batch["observations"], batch["actions"])
        values = compute_values(network, *repeat_observations(batch["observations"], batch["penalty_actions"]))
        values[:, sample_count:] = np.maximum(values[:, sample_count:], batch["returns"][:, None])
        td_loss += np.mean((data_values - backup) ** 2)
        gaps.append(np.mean(np.log(np.exp(values - batch["log_densities"]).sum(1)) - data_values))
        means.append(data_values.mean())
    losses = {"critic/td_loss": td_loss, "critic/gap": np.mean(gaps), "critic/q": np.mean(means)}
    penalties = [args.penalty_weight * gap for gap in gaps]
    if args.lagrange:
        multiplier = min(np.exp(log_multiplier), 1e6)
        penalties = [multiplier * args.penalty_weight * (gap - args.target_gap) for gap in gaps]
        losses |= {"multiplier/value": multiplier, "multiplier/loss": -np.mean(penalties)}
    return losses | {"critic/loss": td_loss + sum(penalties)}


def compute_calql_critic_update(params, target, batch, args):
    """Return the logged losses, and each network's gradient of its own loss."""

    def compute_losses(critic=params["critic"], log_multiplier=params["log_multiplier"]):
        return compute_calql_critic_losses(critic, log_multiplier, target, batch, args)

    return compute_losses(), {
        "critic": estimate_gradient(lambda x: compute_losses(critic=x)["critic/loss"], params["critic"]),
        "log_multiplier": estimate_gradient(
            lambda x: compute_losses(log_multiplier=x).get("multiplier/loss", 0.0), params["log_multiplier"]
        ),
    }


def compute_calql_actor_update(params, observations, noise):
    def compute_losses(actor=params["actor"], log_alpha=params["log_alpha"]):
        mean, log_std, _ = apply_calql_actor(actor, observations)
        unsquashed = mean + np.exp(log_std) * noise
        log_densities = compute_squashed_log_density(unsquashed, mean, log_std)
        values = compute_min_q(params["critic"], observations, np.tanh(unsquashed))
        return {
            "actor/loss": np.mean(np.exp(log_alpha) * log_densities - values),
            "alpha/value": np.exp(log_alpha),
            "alpha/loss": -log_alpha * np.mean(log_densities - noise.shape[1]),
        }

    return compute_losses(), {
        "actor": estimate_gradient(lambda x: compute_losses(actor=x)["actor/loss"], params["actor"]),
        "log_alpha": estimate_gradient(lambda x: compute_losses(log_alpha=x)["alpha/loss"], params["log_alpha"]),
    }


def compute_returns(rewards, masks, episode_ends, discount, repeat_last_reward=False):
    """G = r + discount * mask * G' within each episode. The last transition ends an episode, flagged or not.

    After an episode, G' is 0, unless its last reward is negative and either is its only reward value or
    `repeat_last_reward` is true. That reward then repeats forever.
    """
    returns, start = np.zeros(len(rewards)), 0
    for last in range(len(rewards)):
        if not episode_ends[last] and last < len(rewards) - 1:
            continue
        last_reward, next_return = float(rewards[last]), 0.0
        if last_reward < 0 and (repeat_last_reward or all(x == last_reward for x in rewards[start:last])):
            next_return = last_reward / (1 - discount)
        for index in range(last, start - 1, -1):
            returns[index] = next_return = float(rewards[index]) + discount * float(masks[index]) * next_return
        start = last + 1
    return returns


# ------------------------------------------------------------------------------------------------------------- REFIT
def compute_gaussian_kl(mean_p, log_std_p, mean_q, log_std_q):
    """KL(p || q) as the integral of p log(p / q). Gauss-Hermite quadrature is exact here."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(3)
    x = mean_p + np.exp(log_std_p) * nodes[:, None, None]
    log_ratio = compute_normal_log_density(x, mean_p, log_std_p) - compute_normal_log_density(x, mean_q, log_std_q)
    return np.tensordot(weights / weights.sum(), log_ratio, 1)


def compute_actor_distill_loss(distill_loss, student, teacher):
    """`student` and `teacher` are results of `apply_iql_actor` or `apply_calql_actor`."""
    if distill_loss == "mse":
        return np.mean(np.linalg.norm(student[2] - teacher[2], axis=1) ** 2)
    p, q = {"forward-kl": (teacher, student), "reverse-kl": (student, teacher)}[distill_loss]
    return compute_gaussian_kl(*p[:2], *q[:2]).sum(1).mean()


def compute_critic_distill_loss(student, teacher, batch):
    total = 0.0
    for name in student:
        inputs = [batch["observations"]] if name == "v" else [batch["observations"], batch["actions"]]
        total += np.mean((compute_values(student[name], *inputs) - compute_values(teacher[name], *inputs)) ** 2)
    return total


def compute_dormant_ratio(layers):
    """Definition 3.1 of ReDo: a unit's score is its mean absolute activation, divided by its layer's mean of those."""
    dormant_count = unit_count = 0
    for layer in layers:
        unit_means = [np.abs(unit).mean() for unit in layer.T]
        dormant_count += sum(mean == 0 or mean / np.mean(unit_means) <= 0.1 for mean in unit_means)
        unit_count += len(unit_means)
    return dormant_count / unit_count


def compute_srank(features):
    singular_values = np.linalg.svd(np.float64(features), compute_uv=False)
    return next(k for k in range(len(singular_values) + 1) if singular_values[:k].sum() >= 0.99 * singular_values.sum())
