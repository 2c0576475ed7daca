"""Tests which of Roost's internal paths a newly stored cluster has in its pickles.

Every later release must load each of them, so add one only on purpose.
"""

import base64
import contextlib
import pickle
import pickletools
import re

from roost import _pickled
from roost.ray_compat.public_modules import ALL_MODULES
from tests.integration.stored_data import stored_fixtures as fixtures

PUBLIC = ALL_MODULES
# Private names in public modules.
PRIVATE_PATHS = {
    "roost.exceptions._task_error",
    "roost.util.queue._QueueActor",
}
# The names in `roost._pickled`: first those that the fixtures' programs store.
STORED_NAMES = {
    *("actor_handle_v1", "object_ref_v1", "runtime_env_v1", "ingress_instance_v1"),
    *("BaseID", "Code", "DriverContext", "HandleInfo", "Input", "MethodInfo", "Parameters"),
    *("Reason", "Requirement", "Returns", "Shape", "UploadedPath", "Yields"),
    *("DeploymentId", "ReleaseName", "ReplicaName", "ServeBuilt", "ServeCode", "ServeController"),
    *("ServeImport", "ServeIngress", "ServePlan", "ServeProxy", "ServeRelease", "ServeReplica"),
    *("ServeSettings", "ServeTuning", "ray_module_v1"),
}
OTHER_NAMES = {
    *("DeployFailed", "FailureTuple", "ingress_class_v1", "ingress_v1"),
    *("ServeBatcher", "ServeMultiplexer"),
}


def paths_in_pickle(data):
    """Yield the module and name of each class and function, without importing any."""
    memo, pushed = [], []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            pushed.append(memo[argument])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                yield pushed[-2], pushed[-1]
            pushed.append(argument)


def paths_in_cluster(file):
    """Return Roost's paths in every pickle of a stored cluster, nested ones included."""
    found = set()
    for words in fixtures.read_cluster(file)["redis"]:
        for data in map(base64.b64decode, words):
            for start in re.finditer(pickle.PROTO + b"[\4\5]" + pickle.FRAME, data):
                # Other bytes may look like the start of a pickle.
                with contextlib.suppress(ValueError, IndexError):
                    found.update(paths_in_pickle(data[start.start() :]))
    return {
        (module, name.partition(".")[0])
        for module, name in found
        if module.partition(".")[0] in ("roost", "ray")
    }


def test_a_newly_stored_cluster_names_only_public_paths_and_the_listed_ones(tmp_path):
    found = set()
    for start in (fixtures.run_programs, fixtures.run_rayservice):
        fixtures.write_cluster(start, tmp_path / start.__name__)
        found |= paths_in_cluster(tmp_path / start.__name__)
    internal = {
        f"{module}.{name}" for module, name in found if module not in PUBLIC or name[0] == "_"
    }
    assert internal == PRIVATE_PATHS | {f"roost._pickled.{name}" for name in STORED_NAMES}


def test_no_name_is_added_to_those_of_stored_pickles_or_taken_from_them():
    listed = {name for names in _pickled._DEFINED_IN.values() for name in names}
    assert listed == STORED_NAMES | OTHER_NAMES
