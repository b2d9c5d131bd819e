"""The names that `load_agent` uses in a training script. An edited copy must keep them and their signatures."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, get_protocol_members

from experiments.errors import UsageError, require
from experiments.scripts import Script


class ScriptInterface(Protocol):
    """A script's module. One with a V network also defines `compute_state_values(args, critic, observations)`."""

    Args: Any
    Task: Any
    RunError: type[Exception]

    # The task
    def make_task(self, args: Any, with_data: bool) -> Any: ...
    def resolve_task(self, args: Any, task: Any) -> tuple[Any, Any, dict[str, Any]]: ...
    def LearnerEnv(self, args: Any, make_env: Callable, mean: Any, std: Any) -> Any: ...

    # The checkpoint
    def read_checkpoint(self, path: Path) -> dict[str, Any]: ...
    def load_state(self, args: Any, seed: int, data: dict, checkpoint: dict) -> Any: ...
    def export_policy(self, env: Any, state: Any, observations: Any) -> dict[str, Any]: ...

    # The networks
    def select_seeded_actions(
        self, args: Any, state: Any, observations: Any, seed: Any, step: int, explore: bool
    ) -> Any: ...
    def evaluate_policy(
        self, args: Any, state: Any, seed: int, envs: list, score: Callable, episode_count: int, signals: list
    ) -> dict[str, Any]: ...
    def compute_q_values(self, args: Any, critic: dict, observations: Any, actions: Any) -> Any: ...
    def compute_diagnostics(self, args: Any, params: dict, batch: dict) -> dict[str, float]: ...


def require_interface(script: Script) -> None:
    missing = sorted(name for name in get_protocol_members(ScriptInterface) if not hasattr(script.module, name))
    require(
        not missing,
        f"--script {script.path} does not define {', '.join(missing)}. "
        "If it is a copy from an earlier release, apply its edits to the current script.",
    )


@contextlib.contextmanager
def convert_run_errors(module: ScriptInterface) -> Iterator[None]:
    """Re-raise `module.RunError` as UsageError, so that callers catch one type for all scripts."""
    try:
        yield
    except module.RunError as error:
        raise UsageError(str(error)) from error
