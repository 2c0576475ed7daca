"""Names the *subjects* by which logs are found. A raylet lists a log under them, for the GCS.

A log's own id is a subject too. That is the job's id for a command or a driver, and the node's for
a raylet.
"""

# A task's id is that of its submitter, and then a number with this many digits.
_TASK_NUMBER_DIGITS = 12


def workers_of(job_or_node_id: str) -> str:
    return f"workers:{job_or_node_id}"


def unechoed_workers_of(submitted_job_id: str) -> str:
    """Return the subject of the workers whose output the job's drivers do not print."""
    return f"unechoed:{submitted_job_id}"


def incarnations_of(actor_id: str) -> str:
    return f"actor:{actor_id}"


def workers_with_task(task_id: str) -> str:
    """Return the subject of the workers in which this task, or another of its submitter's, printed.

    A subject for each task would take more memory than a short task's output.
    """
    return f"tasks:{task_id[:-_TASK_NUMBER_DIGITS]}"
