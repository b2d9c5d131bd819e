"""The scripts' task library: D4RL's and OGBench's tasks on current MuJoCo and Gymnasium, and dataset files.

Importing the package registers D4RL's names with Gymnasium. See docs/datasets.md.
"""

from d4rl_lite.env_config import get_full_name, get_time_limit
from d4rl_lite.errors import DatasetError
from d4rl_lite.formats.reading import get_dataset
from d4rl_lite.loading import load_task
from d4rl_lite.registry import TASKS, get_normalized_score, register_environments
from d4rl_lite.transitions.episodes import is_shuffled, qlearning_dataset

__all__ = [
    "TASKS",
    "DatasetError",
    "get_dataset",
    "get_full_name",
    "get_normalized_score",
    "get_time_limit",
    "is_shuffled",
    "load_task",
    "qlearning_dataset",
]

register_environments()
