"""WSRL's and RLPD's losses in float64 NumPy. Each `compute_*_update` returns the logged losses and the gradients."""

import numpy as np

import reference
from reference import compute_values, estimate_gradient


def select_networks(critic, indices):
    return {name: critic[name] for name in np.array(sorted(critic))[np.array(indices, int)]}


def compute_ensemble_values(critic, observations, actions):
    return np.array([compute_values(network, observations, actions) for network in critic.values()])


def sample_actions(actor, observations, noise):
    mean, log_std, _ = reference.apply_calql_actor(actor, observations)
    unsquashed = mean + np.exp(log_std) * noise
    return np.tanh(unsquashed), reference.compute_squashed_log_density(unsquashed, mean, log_std)


def compute_offline_critic_update(params, target, batch, target_indices, penalty_indices, args):
    """The TD loss is the mean over all Q networks, and the penalty the mean over those at `penalty_indices`."""
    target = select_networks(target, target_indices)

    def compute_losses(critic=params["critic"], log_multiplier=params["log_multiplier"]):
        all_losses, losses = (
            reference.compute_calql_critic_losses(networks, log_multiplier, target, batch, args)
            for networks in (critic, select_networks(critic, penalty_indices))
        )
        td_loss = all_losses["critic/td_loss"] / len(critic)
        penalty = (losses["critic/loss"] - losses["critic/td_loss"]) / len(penalty_indices)
        return losses | {"critic/td_loss": td_loss, "critic/loss": td_loss + penalty}

    return compute_losses(), {
        "critic": estimate_gradient(lambda x: compute_losses(critic=x)["critic/loss"], params["critic"]),
        "log_multiplier": estimate_gradient(
            lambda x: compute_losses(log_multiplier=x).get("multiplier/loss", 0.0), params["log_multiplier"]
        ),
    }


def compute_online_critic_update(params, target, batch, target_indices, noises, args):
    """`noises` holds one (batch, action size) array per candidate next action."""
    target, candidate_values = select_networks(target, target_indices), []
    for noise in noises:
        actions, log_densities = sample_actions(params["actor"], batch["next_observations"], noise)
        bonus = -np.exp(params["log_alpha"]) * log_densities if args.backup_entropy else 0.0
        candidate_values.append(reference.compute_min_q(target, batch["next_observations"], actions) + bonus)
    backup = batch["rewards"] + args.discount * batch["masks"] * np.max(candidate_values, 0)

    def compute_losses(critic):
        values = compute_ensemble_values(critic, batch["observations"], batch["actions"])
        return {"critic/loss": np.mean((values - backup) ** 2), "critic/q": values.mean()}

    gradient = estimate_gradient(lambda x: compute_losses(x)["critic/loss"], params["critic"])
    return compute_losses(params["critic"]), {"critic": gradient}


def compute_actor_update(params, observations, noise, args):
    def compute_losses(actor=params["actor"], log_alpha=params["log_alpha"]):
        actions, log_densities = sample_actions(actor, observations, noise)
        values = getattr(np, args.actor_q)(compute_ensemble_values(params["critic"], observations, actions), 0)
        return {
            "actor/loss": np.mean(np.exp(log_alpha) * log_densities - values),
            "alpha/value": np.exp(log_alpha),
            "alpha/loss": -log_alpha * np.mean(log_densities - args.target_entropy_scale * noise.shape[1]),
        }

    return compute_losses(), {
        "actor": estimate_gradient(lambda x: compute_losses(actor=x)["actor/loss"], params["actor"]),
        "log_alpha": estimate_gradient(lambda x: compute_losses(log_alpha=x)["alpha/loss"], params["log_alpha"]),
    }
