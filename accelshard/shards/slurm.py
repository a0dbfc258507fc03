"""Tells Slurm's tasks when each of them is about to run the whole suite."""

from __future__ import annotations

from accelshard.base.errors import say

# By the variable that counts the tasks, the one that numbers them. SLURM_NTASKS is also set for a
# batch script, which runs once.
_TASKS = {"SLURM_STEP_NUM_TASKS": "SLURM_PROCID", "SLURM_ARRAY_TASK_COUNT": "SLURM_ARRAY_TASK_ID"}


def warn_of_unsharded_tasks(environ: dict[str, str]) -> None:
    """Warn, and do not fail, since some suites are meant to run on every rank."""
    for count, index in _TASKS.items():
        if (tasks := environ.get(count, "")).isdecimal() and int(tasks) > 1:
            say(
                f"warning: each of Slurm's {tasks} tasks will run every case; to split them, "
                f"give accelshard --shard ${index}/${count}, from a shell inside the task"
            )
            return
