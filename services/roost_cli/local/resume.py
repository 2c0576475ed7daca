"""Checks that a cluster file can resume a stopped cluster, for `roost up` and for compose."""

from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.spec import ClusterSpec
from roost.state_dir.first_spec import first_spec
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError


def check_resumes(state_dir: StateDir, spec: ClusterSpec, delete_with: str) -> None:
    """Raise unless `spec` describes the stored cluster, with changes that the GCS would accept.

    Starting another cluster in its place would lose its log, and any instances that it has.
    `delete_with` is the command that the error suggests for deleting the stored cluster.
    """
    from roost.core.decide.calls import changed_spec

    earlier = first_spec(state_dir)
    or_afresh = f"or delete the cluster first, with `{delete_with}`"
    if (earlier.name, earlier.provider) != (spec.name, spec.provider):
        raise ClusterError(
            f"{state_dir.path} holds the stopped cluster {earlier.name} "
            f"(provider {earlier.provider}), "
            f"and the file describes {spec.name} (provider {spec.provider}): resume it with its "
            f"own file, {or_afresh}"
        )
    # The GCS would refuse the file only once it runs, and stopping then would fail what had begun.
    try:
        changed_spec(earlier, spec)
    except (Refused, InvalidInput) as refusal:
        raise InvalidInput(
            f"cannot resume the cluster {earlier.name}: {refusal}. Undo that change, {or_afresh}"
        ) from None
