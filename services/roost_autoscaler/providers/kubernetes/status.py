"""Reads a pod's status, and describes its failures in Kubernetes' own terms. It makes no calls."""

import re

from roost.system.failure_summary import summarize_failure
from roost_autoscaler.providers.kubernetes.names import CONTAINER_ANNOTATION, Json, annotation

# The fix for each reason that a container cannot start. The kubelet would retry these for ever,
# while the pod counts towards its group's maximum.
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
# The kubelet gives one code to every failed pull, so only its text shows that a retry may work.
_TRANSIENT_PULL_ERROR = re.compile(
    r"QPS exceeded|too ?many ?requests|rate ?(?:limit|exceeded)|time(?:d )?out|deadline exceeded"
    r"|connection reset|unexpected EOF|\b50[0234] [A-Z]",
    re.IGNORECASE,
)


def describe(entry: Json) -> str:
    """Return the reason and message of a condition, an event or a container's state."""
    message = " ".join(str(entry.get("message") or "").split()).rstrip(".")
    return ": ".join(filter(None, (entry.get("reason"), message)))


def condition(obj: Json, type: str, status: str) -> Json:
    """Return an object's condition of this type and status, or {} if it has none."""
    conditions: list[Json] = obj.get("status", {}).get("conditions") or []
    for each in conditions:
        if each.get("type") == type and each.get("status") == status:
            return each
    return {}


def is_bound(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName"))


def is_terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_pending(pod: Json) -> bool:
    return _phase(pod) == "Pending" and not is_terminating(pod)


def is_finished(pod: Json) -> bool:
    return _phase(pod) in ("Succeeded", "Failed")


def disruption(pod: Json) -> str:
    """Return why Kubernetes has ended a pod that would have kept running, or "" if it has not."""
    status = pod.get("status", {})
    if _phase(pod) == "Failed" and status.get("reason"):
        return describe(status)
    if target := condition(pod, "DisruptionTarget", "True"):
        return describe(target)
    if _raylet_state(pod).get("terminated", {}).get("reason") == "OOMKilled":
        return "OOMKilled: it ran out of memory. Raise the group's memory limit"
    return ""


def failure(pod: Json) -> str:
    """Return why a pod's raylet has ended or cannot start, or "" if neither is so.

    It is also "" while a raylet drains before an eviction.
    """
    # A sidecar keeps the pod running after its raylet has ended.
    ended = _raylet_state(pod).get("terminated")
    if ended or is_finished(pod):
        if disrupted := disruption(pod):
            return disrupted
        if ended:
            return _exit_message(annotation(pod, CONTAINER_ANNOTATION), ended)
        for container in _containers(pod):
            end = container.get("state", {}).get("terminated")
            if end and end.get("exitCode"):
                return _exit_message(container["name"], end)
        return f"its phase is {_phase(pod)}"
    if _phase(pod) != "Pending":
        return ""
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if (fix := _CANNOT_START.get(waiting.get("reason"))) and not _pull_may_yet_work(waiting):
            return f"{describe(waiting)}. {fix}"
    return ""


def pull_trouble(pod: Json) -> str:
    """Describe a failed image pull that the kubelet is left to retry, or return ""."""
    states = (each.get("state", {}).get("waiting", {}) for each in _containers(pod))
    return next((describe(waiting) for waiting in states if _pull_may_yet_work(waiting)), "")


def _pull_may_yet_work(waiting: Json) -> bool:
    reason, message = waiting.get("reason"), str(waiting.get("message") or "")
    if reason == _PULL_BACKS_OFF and _PULL_FAILED not in message:
        # Older kubelets give no cause here. The next try does, and is judged then.
        return True
    # What is in quotes is the image's name or a URL, which may hold any word.
    cause = re.sub(r'"[^"]*"', "", message)
    return reason in (_PULL_FAILED, _PULL_BACKS_OFF) and bool(_TRANSIENT_PULL_ERROR.search(cause))


def _exit_message(container: str, end: Json) -> str:
    """Describe a container's exit. The message in `end` is the end of the container's log."""
    text = f"container {container} exited with status {end.get('exitCode')}"
    if (reason := end.get("reason")) not in (None, "Error", "Completed"):
        text += f" ({reason})"
    if summary := summarize_failure(str(end.get("message") or "")):
        text += f": {summary}"
    return text


def _phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _raylet_state(pod: Json) -> Json:
    name = annotation(pod, CONTAINER_ANNOTATION)
    return next((each.get("state", {}) for each in _containers(pod) if each["name"] == name), {})
