"""Reads a pod's status, and describes its failures in Kubernetes' own terms. It makes no calls."""

import re

from roost.internal.causes_pb2 import Cause
from roost.kit.script import failure_cause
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
_MAX_OUTPUT_CHARS = 600
_OOM_KILLED, _SIGKILL_EXIT_CODE = "OOMKilled", 137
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
    # A pod that is being deleted gets SIGKILL at the end of its grace period.
    if _ran_out_of_memory(_raylet_state(pod).get("terminated", {})) and not is_terminating(pod):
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
        for container in pod["status"].get("initContainerStatuses", ()):
            end = container.get("state", {}).get("terminated", {})
            if end.get("exitCode") and not _is_sidecar(pod, container["name"]):
                return _init_exit_message(container["name"], end)
        if ended:
            output = summarize_failure(str(ended.get("message") or ""))
            return _exit_message(
                f"container {annotation(pod, CONTAINER_ANNOTATION)}", ended, output
            )
        return f"its phase is {_phase(pod)}"
    if _phase(pod) != "Pending":
        return ""
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if (fix := _CANNOT_START.get(waiting.get("reason"))) and not _pull_may_yet_work(waiting):
            return f"{describe(waiting)}. {fix}"
    return ""


def bootstrap_failure(pod: Json) -> Cause | None:
    """Return why a pod could not get Roost, if that is why it has ended."""
    return failure_cause(str(_raylet_state(pod).get("terminated", {}).get("message") or ""))


def retried_failure(pod: Json) -> str:
    """Describe a failed pull or a crashed sidecar that the kubelet will try again, or return ""."""
    for container in _containers(pod):
        if _pull_may_yet_work(waiting := container.get("state", {}).get("waiting", {})):
            return describe(waiting)
        end = container.get("lastState", {}).get("terminated")
        if end and not container.get("started"):
            return _init_exit_message(container["name"], end)
    return ""


def _pull_may_yet_work(waiting: Json) -> bool:
    reason, message = waiting.get("reason"), str(waiting.get("message") or "")
    if reason == _PULL_BACKS_OFF and _PULL_FAILED not in message:
        # Older kubelets give no cause here. The next try does, and is judged then.
        return True
    # What is in quotes is the image's name or a URL, which may hold any word.
    cause = re.sub(r'"[^"]*"', "", message)
    return reason in (_PULL_FAILED, _PULL_BACKS_OFF) and bool(_TRANSIENT_PULL_ERROR.search(cause))


def _ran_out_of_memory(end: Json) -> bool:
    """True if a container ended because the kernel killed it for memory.

    The reason alone is not enough: a runtime gives it if any of the container's processes was ever
    killed so, such as a job on a worker that went on running.
    """
    return (end.get("reason"), end.get("exitCode")) == (_OOM_KILLED, _SIGKILL_EXIT_CODE)


def _is_sidecar(pod: Json, name: str) -> bool:
    """True for an init container that runs beside the others, and is stopped after them."""
    specs = pod["spec"].get("initContainers", ())
    return any(each["name"] == name and each.get("restartPolicy") == "Always" for each in specs)


def _init_exit_message(name: str, end: Json) -> str:
    """Describe an init container's exit. Its message is the end of a log of any form."""
    lines = filter(None, map(str.strip, str(end.get("message") or "").splitlines()))
    return _exit_message(f"init container {name}", end, " / ".join(lines)[-_MAX_OUTPUT_CHARS:])


def _exit_message(container: str, end: Json, output: str) -> str:
    text, reason = f"{container} exited with status {end.get('exitCode')}", end.get("reason")
    if _ran_out_of_memory(end) or reason not in (None, "Error", "Completed", _OOM_KILLED):
        text += f" ({reason})"
    return f"{text}: {output}" if output else text


def _phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _raylet_state(pod: Json) -> Json:
    name = annotation(pod, CONTAINER_ANNOTATION)
    return next((each.get("state", {}) for each in _containers(pod) if each["name"] == name), {})
