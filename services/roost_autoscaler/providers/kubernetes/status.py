"""What a pod's status says, in Kubernetes' own words."""

import re

from roost.system.failure_summary import last_words
from roost_autoscaler.providers.kubernetes.names import CONTAINER_ANNOTATION, Json, annotation

# The kubelet would try these again for ever, while the pod holds its place.
_CANNOT_START = {
    **dict.fromkeys(
        ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"),
        "Check the image's name and the pod's imagePullSecrets",
    ),
    **dict.fromkeys(
        ("CreateContainerConfigError", "CreateContainerError", "RunContainerError"),
        "Correct the group's pod template, or create what it refers to",
    ),
}
_PULL_FAILED, _PULL_BACKS_OFF = "ErrImagePull", "ImagePullBackOff"
# The kubelet gives one code to every failed pull, so only its words show that a retry may work.
_PASSING_PULL_ERROR = re.compile(
    r"QPS exceeded|too ?many ?requests|rate ?(?:limit|exceeded)|time(?:d )?out|deadline exceeded"
    r"|connection reset|unexpected EOF|\b50[0234] [A-Z]",
    re.IGNORECASE,
)


def words_of(said: Json) -> str:
    """Of a condition, an event or a container's state."""
    message = " ".join(str(said.get("message") or "").split()).rstrip(".")
    return ": ".join(filter(None, (said.get("reason"), message)))


def condition(thing: Json, type: str, status: str) -> Json:
    """Empty unless it has that condition, with that status."""
    conditions = thing.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c.get("type"), c.get("status")) == (type, status)), {})


def is_bound(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName"))


def is_terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_pending(pod: Json) -> bool:
    return _phase(pod) == "Pending" and not is_terminating(pod)


def is_finished(pod: Json) -> bool:
    return _phase(pod) in ("Succeeded", "Failed")


def disruption(pod: Json) -> str:
    """Why Kubernetes has ended a pod that would have run on, if it has."""
    status = pod.get("status", {})
    if _phase(pod) == "Failed" and status.get("reason"):
        return words_of(status)
    if target := condition(pod, "DisruptionTarget", "True"):
        return words_of(target)
    if _raylet_state(pod).get("terminated", {}).get("reason") == "OOMKilled":
        return "OOMKilled: it ran out of memory. Raise the group's memory limit"
    return ""


def failure(pod: Json) -> str:
    """Why its raylet has ended or cannot start. Empty while a raylet drains before an eviction."""
    # A sidecar keeps the pod running after its raylet has ended.
    ended = _raylet_state(pod).get("terminated")
    if ended or is_finished(pod):
        failed = (
            _exit(each["name"], end)
            for each in _containers(pod)
            if (end := each.get("state", {}).get("terminated")) and end.get("exitCode")
        )
        cause = _exit(annotation(pod, CONTAINER_ANNOTATION), ended) if ended else next(failed, "")
        return disruption(pod) or cause or f"its phase is {_phase(pod)}"
    for container in _containers(pod) if _phase(pod) == "Pending" else ():
        waiting = container.get("state", {}).get("waiting", {})
        if (fix := _CANNOT_START.get(waiting.get("reason"))) and not _pull_may_yet_work(waiting):
            return f"{words_of(waiting)}. {fix}"
    return ""


def pull_trouble(pod: Json) -> str:
    """The words of a failed image pull that the kubelet is left to try again, if there is one."""
    states = (each.get("state", {}).get("waiting", {}) for each in _containers(pod))
    return next((words_of(waiting) for waiting in states if _pull_may_yet_work(waiting)), "")


def _pull_may_yet_work(waiting: Json) -> bool:
    reason, message = waiting.get("reason"), str(waiting.get("message") or "")
    if reason == _PULL_BACKS_OFF and _PULL_FAILED not in message:
        # Older kubelets give no cause here. The next try does, and is judged then.
        return True
    # What is in quotes is the image's name or a URL, which may hold any word.
    cause = re.sub(r'"[^"]*"', "", message)
    return reason in (_PULL_FAILED, _PULL_BACKS_OFF) and bool(_PASSING_PULL_ERROR.search(cause))


def _exit(container: str, end: Json) -> str:
    """The message is the end of the container's log."""
    words = f"container {container} exited with status {end.get('exitCode')}"
    if (reason := end.get("reason")) not in (None, "Error", "Completed"):
        words += f" ({reason})"
    if said := last_words(str(end.get("message") or "")):
        words += f": {said}"
    return words


def _phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _raylet_state(pod: Json) -> Json:
    name = annotation(pod, CONTAINER_ANNOTATION)
    return next((each.get("state", {}) for each in _containers(pod) if each["name"] == name), {})
