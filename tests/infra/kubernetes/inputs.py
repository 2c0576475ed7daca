"""What a kubelet makes of a pod's spec for its containers: variables and volumes."""

import base64
import math
import re
import uuid
from pathlib import Path

from roost.config.quantity import parse_quantity


class Missing(Exception):
    """A Secret, ConfigMap or key that a container needs does not exist, so the container waits."""


def expand(text, variables):
    """Expand variables as Kubernetes does: a known `$(NAME)` is replaced, and `$$` is a dollar."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


def environment(api, pod, container):
    variables = {}
    for source in container.get("envFrom", ()):
        kind, reference = _referred(source, "secretRef", "configMapRef")
        for key, value in _data(api, kind, reference).items():
            variables[source.get("prefix", "") + key] = value.decode()
    for entry in container.get("env", ()):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := _value_from(api, pod, container, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


def _value_from(api, pod, container, source):
    if "fieldRef" in source:
        return _field(pod, source["fieldRef"]["fieldPath"])
    if reference := source.get("resourceFieldRef"):
        section, _, name = reference["resource"].partition(".")
        amount = container["resources"].get(section, {}).get(name, "0")
        divisor = parse_quantity(reference["divisor"], "divisor") or 1
        return str(math.ceil(parse_quantity(amount, name) / divisor))
    kind, reference = _referred(source, "secretKeyRef", "configMapKeyRef")
    if (value := _data(api, kind, reference).get(reference["key"])) is not None:
        return value.decode()
    if reference.get("optional"):
        return None
    raise Missing(f"couldn't find key {reference['key']} in {kind} {reference['name']}")


def _referred(source, secret, config_map):
    return ("Secret", source[secret]) if secret in source else ("ConfigMap", source[config_map])


def _field(pod, path):
    path, _, key = path.removesuffix("']").partition("['")
    section, name = path.split(".")
    return pod[section].get(name, {}).get(key, "") if key else pod[section][name]


def _data(api, kind, reference):
    name = reference.get("name") or reference["secretName"]
    if (found := api.get(kind, name)) is None:
        if reference.get("optional"):
            return {}
        raise Missing(f'{kind.lower()} "{name}" not found')
    data = found.get("data", {})
    encoded = data if kind == "Secret" else found.get("binaryData", {})
    text = {key: value.encode() for key, value in data.items()}
    return text | {key: base64.b64decode(value) for key, value in encoded.items()}


class Volume:
    """One volume of a pod, as a folder on this machine. An unknown kind is an empty folder."""

    def __init__(self, api, pod, spec, pod_folder, claims_folder):
        self._api, self._pod, self._files, self._token = api, pod, None, None
        single = [spec] if spec.keys() & {"secret", "configMap", "downwardAPI"} else []
        self._sources = spec.get("projected", {}).get("sources", single)
        self.read_only = bool(self._sources)
        self.path = pod_folder / "volumes" / spec["name"]
        if claim := spec.get("persistentVolumeClaim"):
            self.path = claims_folder / claim["claimName"]
        if "hostPath" in spec:
            self.path = Path(spec["hostPath"]["path"])
        else:
            self.path.mkdir(parents=True, exist_ok=True)

    def refresh(self):
        files = {}
        for source in self._sources:
            files |= self._read(source)
        if self._sources and files != self._files:
            self._swap_in(files)
            self._files = files

    def _read(self, source):
        if token := source.get("serviceAccountToken"):
            self._token = self._token or self._api.token_of(self._pod["spec"]["serviceAccountName"])
            return {token["path"]: self._token.encode()}
        if fields := source.get("downwardAPI"):
            paths = {item["path"]: item["fieldRef"]["fieldPath"] for item in fields["items"]}
            return {file: str(_field(self._pod, path)).encode() for file, path in paths.items()}
        kind, reference = _referred(source, "secret", "configMap")
        data = _data(self._api, kind, reference)
        items = reference.get("items") or [{"key": key, "path": key} for key in data]
        if (absent := {i["key"] for i in items} - data.keys()) and not reference.get("optional"):
            raise Missing(f"references non-existent {kind} key: {min(absent)}")
        return {item["path"]: data[item["key"]] for item in items if item["key"] in data}

    def _swap_in(self, files):
        """Replace the files all at once, as a kubelet does: each is a link through `..data`."""
        version = f"..{uuid.uuid4().hex}"
        (self.path / version).mkdir()
        for name, content in files.items():
            (self.path / version / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / version / name).write_bytes(content)
        (self.path / "..next").symlink_to(version)
        (self.path / "..next").replace(self.path / "..data")
        for entry in (self.path / version).iterdir():
            if not (self.path / entry.name).is_symlink():
                (self.path / entry.name).symlink_to(f"..data/{entry.name}")
