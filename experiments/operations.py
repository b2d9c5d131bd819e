"""Counts the matrix-multiply operations that one update requires."""

from typing import Any, NamedTuple


class NetworkCost(NamedTuple):
    """Multiply-adds for one input."""

    forward: int
    trained: int  # The forward pass, and the backward pass to the weights.


def count_network_cost(*layer_sizes: int) -> NetworkCost:
    forward = sum(inputs * outputs for inputs, outputs in zip(layer_sizes, layer_sizes[1:]))
    return NetworkCost(forward, 3 * forward - layer_sizes[0] * layer_sizes[1])  # The inputs need no gradient.


def count_operations(config: dict[str, Any], observation_size: int, action_size: int) -> dict[str, float]:
    """Return the floating-point operations of one step of each phase, for a run's config.json.

    OPT's second-order phase and CPR's revivals are not counted. LayerNorm has no matrix product, so it adds nothing.
    """
    script, width = config["script"], config["hidden_size"]
    actor_widths, critic_widths = [width] * config.get("actor_layers", 2), [width] * config["critic_layers"]
    q = count_network_cost(observation_size + action_size, *critic_widths, 1)
    critic_count, target_count = config.get("num_critics", 2), config.get("num_target_critics", 2)
    critic_distillation = critic_count * (q.trained + q.forward)
    if script.startswith("iql"):
        actor = count_network_cost(observation_size, *actor_widths, action_size)
        v = count_network_cost(observation_size, *critic_widths, 1)
        critic_update = 2 * q.trained + 2 * q.forward + v.trained + v.forward
        offline_update = critic_update + actor.trained
        cpr_actor_update = actor.trained
        critic_distillation += v.trained + v.forward
    else:
        actor = count_network_cost(observation_size, *actor_widths, 2 * action_size)
        sample_count = config["sampled_actions"]
        # Every Q network is trained on the dataset's action, and `target_count` of them on the penalty's actions.
        trained_count = critic_count + target_count * 3 * sample_count
        if script == "calql_pars":
            trained_count += critic_count
        critic_update = trained_count * q.trained + target_count * sample_count * q.forward + actor.forward
        actor_update = actor.trained + 2 * critic_count * q.forward
        offline_update = critic_update + actor_update
        cpr_actor_update = actor.trained + 2 * q.forward

    online_update: float = offline_update
    if script == "iql_opt":  # The density ratio is trained on two batches and evaluated on a third.
        ratio = count_network_cost(observation_size + action_size, width, width, 1)
        online_update += critic_update + 2 * ratio.trained + ratio.forward
    if script.endswith("cpr"):
        online_update = critic_update + cpr_actor_update / config["actor_every"]
    if script == "calql_wsrl":  # SAC, which samples no penalty actions.
        backup = actor.forward + target_count * config["backup_actions"] * q.forward
        online_update = config["critic_updates"] * (critic_count * q.trained + backup)
        online_update += config["actor_batches"] * actor_update
    distillation = {"actor": actor.trained + actor.forward, "critic": critic_distillation}
    distillation["full"] = distillation["actor"] + distillation["critic"]
    multiply_adds = {
        "offline": offline_update,
        "distill": distillation[config.get("distill_target", "actor")],
        "online": online_update * config["updates_per_step"],
    }
    return {phase: 2.0 * config["batch_size"] * count for phase, count in multiply_adds.items()}
