"""Reads a RayService's serveConfigV2: what it deploys, and the replicas that it starts with."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import misspelt_keys, required, unused_keys
from roost.config.kuberay import MAX_ENTRIES, applications
from roost.config.kuberay.demands import ManifestDemand, units_of
from roost.config.kuberay.installs import environment_installs
from roost.config.label_selectors import read_fallbacks, read_selector, with_fallbacks
from roost.config.quantity import LEAST_LIKELY_BYTES
from roost.config.serve_config import ServeConfig
from roost.config.value import YamlValue
from roost.core.fit.resources import check_fits_group
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE
from roost.core.model.shapes import MAX_BUNDLES, Shape, Strategy, check_bundles
from roost.core.model.spec import MAX_WORKERS
from roost.core.model.workload import WorkloadGroups, WorkloadTasks

_CONFIG_KEYS = (
    *("applications", "target_capacity", "proxy_location", "http_options", "grpc_options"),
    *("controller_options", "logging_config", "tracing_config"),
)
_APPLICATION_KEYS = (
    *("name", "deployments", "runtime_env", "route_prefix", "import_path", "host", "port", "args"),
    *("autoscaling_policy", "logging_config", "external_scaler_enabled"),
)
_DEPLOYMENT_KEYS = (
    *("name", "num_replicas", "autoscaling_config", "ray_actor_options", "max_replicas_per_node"),
    *("placement_group_bundles", "placement_group_strategy"),
    "placement_group_bundle_label_selector",
    # These have no bearing on where replicas start.
    *("max_ongoing_requests", "max_concurrent_queries", "max_queued_requests", "user_config"),
    *("backpressure_config", "graceful_shutdown_wait_loop_s", "graceful_shutdown_timeout_s"),
    *("health_check_period_s", "health_check_timeout_s", "logging_config", "route_prefix"),
    *("request_router_config", "rolling_update_percentage", "max_surge_percent"),
)
_ACTOR_KEYS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector"),
    *("fallback_strategy", "runtime_env"),
)
_SCALING_KEYS = ("min_replicas", "max_replicas", "initial_replicas")
_APPLICATION_KEYS_WITHOUT_EFFECT = dict.fromkeys(
    ("num_replicas", "autoscaling_config", "ray_actor_options", "placement_group_bundles"),
    "Move it into an entry of the application's deployments.",
)
# Keys that bear on placement and that a plan ignores. Serve gets them, to use or refuse by name.
_UNPLANNED_DEPLOYMENT_KEYS = ("gang_scheduling_config", "deployment_actors")
_UNPLANNED_ACTOR_KEYS = ("object_store_memory",)
_NOT_PLANNED = "Roost plans without it: check by hand what it needs."
_DEPLOYMENT_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(_ACTOR_KEYS, "Move it under ray_actor_options."),
    **dict.fromkeys(_SCALING_KEYS, "Move it under autoscaling_config."),
    **dict.fromkeys(_UNPLANNED_DEPLOYMENT_KEYS, _NOT_PLANNED),
}
_ACTOR_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(_DEPLOYMENT_KEYS, "Move it up, beside ray_actor_options."),
    **dict.fromkeys(_UNPLANNED_ACTOR_KEYS, _NOT_PLANNED),
}
_REMOVE = "Remove it."
_LOGGING = {"logging_config": "Configure logging in the application's code."}
_CONFIG_IGNORED = {
    **dict.fromkeys(("controller_options", "tracing_config"), _REMOVE),
    "grpc_options": "Serve answers only HTTP here.",
    **_LOGGING,
}
_APPLICATION_IGNORED = {
    **dict.fromkeys(("autoscaling_policy", "external_scaler_enabled"), _REMOVE),
    **dict.fromkeys(("host", "port"), "Move it under http_options."),
    **_LOGGING,
}
_DEPLOYMENT_IGNORED = {
    **dict.fromkeys(("backpressure_config", "request_router_config"), _REMOVE),
    **dict.fromkeys(("rolling_update_percentage", "max_surge_percent"), _REMOVE),
    "max_concurrent_queries": "Rename it to max_ongoing_requests.",
    "route_prefix": "Move it up to the application.",
    **_LOGGING,
}
_ACCELERATOR_SHARE = ONE // 1000
_AUTO_MAX_REPLICAS = 100
_MAX_REPLICAS_PER_NODE = 100


def read_serve_config(
    config: YamlValue, for_plan: bool = True
) -> tuple[ServeConfig, list[ManifestDemand], list[Finding]]:
    """Read the YAML of a serveConfigV2 into its config, a demand per deployment, and findings.

    Without `for_plan`, there are no warnings about the plan or about how soon nodes are ready.
    """
    if (capacity := config["target_capacity"].number(default=100)) > 100:
        raise config["target_capacity"].error("target_capacity is a percentage, of at most 100")
    demands: dict[str, ManifestDemand] = {}
    findings = list(
        unused_keys(config, _CONFIG_KEYS, {"deployments": "Move it into an application."})
    )
    ignored_keys = list(applications.ignored_keys(config, _CONFIG_IGNORED))
    sections, deployed = config["applications"].items(MAX_ENTRIES), []
    for application in sections:
        prefix, overrides = application["name"].text("default"), {}
        findings += unused_keys(application, _APPLICATION_KEYS, _APPLICATION_KEYS_WITHOUT_EFFECT)
        findings += _plan_warnings(application, prefix) if for_plan else ()
        ignored_keys += applications.ignored_keys(application, _APPLICATION_IGNORED)
        for section in application["deployments"].items(MAX_ENTRIES):
            name = f"{prefix}/{required(section, 'name').text()}"
            deployment = _DeploymentReader(name, section, for_plan)
            demand = deployment.demand(capacity)
            overrides[section["name"].text()] = deployment.overrides()
            findings += deployment.findings
            ignored_keys += applications.ignored_keys(section, _DEPLOYMENT_IGNORED)
            if (first := demands.setdefault(name, demand)) is not demand:
                message = f"the deployment on line {first.location.line} is also called {name}"
                findings.append(error_finding(section, message, "Give it a name of its own."))
            if len(demands) > MAX_ENTRIES:
                raise section.error(f"there are more deployments than the limit of {MAX_ENTRIES:,}")
        deployed.append(applications.read_application(application, overrides))
    findings += applications.clash_warnings(sections, deployed)
    http_options = applications.http_options_of(config)
    serve = ServeConfig(deployed, http_options, float(capacity), ignored_keys)
    return serve, list(demands.values()), findings


def _plan_warnings(application: YamlValue, name: str) -> Iterator[Finding]:
    yield from environment_installs(application["runtime_env"], f"a replica of {name}")
    if not application["deployments"].items():
        yield warning(
            application,
            f"application {name} lists no deployments, so what it needs is known only to its "
            "code, and is left out of the plan",
            "List them under deployments, with the names and ray_actor_options that the code "
            "gives them, or give a workload file.",
        )


class _DeploymentReader:
    """Reads one entry of an application's `deployments`, and collects its `findings`."""

    def __init__(self, name: str, section: YamlValue, for_plan: bool) -> None:
        self._name = name
        self._section = section
        self._options = options = section["ray_actor_options"]
        self.findings = [
            *unused_keys(section, _DEPLOYMENT_KEYS, _DEPLOYMENT_KEYS_WITHOUT_EFFECT),
            *unused_keys(options, _ACTOR_KEYS, _ACTOR_KEYS_WITHOUT_EFFECT),
            *misspelt_keys(section["autoscaling_config"], _SCALING_KEYS),
        ]
        if for_plan:
            self.findings += environment_installs(options["runtime_env"], f"a replica of {name}")

    def demand(self, capacity: Decimal) -> ManifestDemand:
        """Return the replicas that the deployment starts with, at a target_capacity in percent."""
        replicas = scale_replicas(self._replicas(), capacity)
        actor, bundles = self._actor(), self._bundles()
        entry: WorkloadTasks | WorkloadGroups
        if bundles:
            self._check_bundles(actor, bundles)
            strategy = self._section["placement_group_strategy"]
            with strategy.locating_errors():
                entry = WorkloadGroups(
                    self._name, bundles, Strategy.parse(strategy.text(Strategy.PACK)), replicas
                )
        else:
            entry = WorkloadTasks(self._name, actor.limited(self._name, self._per_node()), replicas)
        stated = bool(bundles or self._options.content)
        return ManifestDemand(entry, self._section, f"a replica of {self._name}", stated)

    def overrides(self) -> dict[str, Any]:
        """Return the options that the file sets, in the form that `Deployment.options` takes.

        Amounts and counts are read as `demand` reads them, so that the plan is what gets deployed.
        """
        section = self._section
        keys = [key for key in _DEPLOYMENT_KEYS if key not in ("name", *_DEPLOYMENT_IGNORED)]
        keys += _UNPLANNED_DEPLOYMENT_KEYS
        given: dict[str, Any] = {key: section[key].plain() for key in keys if section[key].given}
        for key in given.keys() & {"num_replicas", "max_replicas_per_node"}:
            given[key] = "auto" if given[key] == "auto" else int(section[key].number())
        if scaling := given.pop("autoscaling_config", None):
            counts = section["autoscaling_config"].entries().items()
            scaling |= {k: int(v.number()) for k, v in counts if k in _SCALING_KEYS and v.given}
            given["autoscaling_config"] = {k: v for k, v in scaling.items() if v is not None}
        if given.pop("ray_actor_options", None):
            given["ray_actor_options"] = self._actor_options()
        if bundles := section["placement_group_bundles"].items():
            given["placement_group_bundles"] = list(map(_numbers, bundles))
            if selectors := section["placement_group_bundle_label_selector"].items():
                given["placement_group_bundle_label_selector"] = list(map(read_selector, selectors))
        return given

    def _actor_options(self) -> dict[str, Any]:
        readers = {
            **dict.fromkeys(("num_cpus", "num_gpus", "memory"), _number),
            **dict.fromkeys(_UNPLANNED_ACTOR_KEYS, YamlValue.plain),
            "resources": _numbers,
            "accelerator_type": YamlValue.text,
            "label_selector": read_selector,
            "fallback_strategy": lambda each: [{"label_selector": s} for s in read_fallbacks(each)],
            "runtime_env": applications.runtime_env_of,
        }
        options = self._options
        return {key: read(options[key]) for key, read in readers.items() if options[key].given}

    def _replicas(self) -> int:
        """Return how many replicas the deployment starts with at full capacity."""
        number, scaling = self._section["num_replicas"], self._section["autoscaling_config"]
        auto = number.content == "auto"
        if number.given and not auto:
            if scaling.content:
                fix = "Remove one of the two, or write num_replicas: auto."
                self._add_refusal(
                    number, "a number for num_replicas beside autoscaling_config", fix
                )
            return number.count(1, MAX_WORKERS)
        least = scaling["min_replicas"].count(1, MAX_WORKERS)
        most = scaling["max_replicas"].count(_AUTO_MAX_REPLICAS if auto else 1, MAX_WORKERS)
        initial = scaling["initial_replicas"].count(least, MAX_WORKERS)
        if least > most:
            what = f"min_replicas ({least}) above max_replicas ({most})"
            self._add_refusal(
                scaling["min_replicas"], what, f"Set max_replicas to at least {least}."
            )
        elif not least <= initial <= most:
            what = f"initial_replicas ({initial}) outside min_replicas and max_replicas"
            self._add_refusal(scaling["initial_replicas"], what, f"Keep it from {least} to {most}.")
        return min(max(initial, least), most)

    def _actor(self) -> Shape:
        """Return the shape of one replica's actor."""
        options = self._options
        amounts = self._amounts(options["resources"])
        amounts[CPU] = units_of(options["num_cpus"], default=1)
        if options["num_gpus"].given:
            amounts[GPU] = units_of(options["num_gpus"])
        if options["memory"].given:
            amounts[MEMORY] = self._memory(options["memory"])
        if model := options["accelerator_type"].text():
            amounts[f"accelerator_type:{model}"] = _ACCELERATOR_SHARE
        shape = _shape(amounts, options, options["label_selector"])
        return with_fallbacks(shape, options["fallback_strategy"])

    def _bundles(self) -> tuple[Shape, ...]:
        """Return the bundles of one replica's placement group, or none if it has no group."""
        section = self._section["placement_group_bundles"]
        labels = self._section["placement_group_bundle_label_selector"]
        if not (entries := section.items(MAX_BUNDLES)):
            return ()
        if not (selectors := labels.items()):
            # The replica itself runs in the first bundle, and its selector binds no other.
            anywhere = replace(labels, content=None)
            selectors = [self._options["label_selector"], *[anywhere] * (len(entries) - 1)]
        elif len(selectors) == 1:
            selectors *= len(entries)
        if len(selectors) != len(entries):
            raise labels.error(f"{labels.name} needs one selector, or one for each bundle")
        bundles = tuple(
            _shape(self._amounts(entry), entry, selector)
            for entry, selector in zip(entries, selectors, strict=True)
        )
        with section.locating_errors():
            check_bundles(bundles)
        return bundles

    def _check_bundles(self, actor: Shape, bundles: tuple[Shape, ...]) -> None:
        if (per_node := self._section["max_replicas_per_node"]).given:
            what = "max_replicas_per_node beside placement_group_bundles"
            self._add_refusal(per_node, what, "Remove one of the two.")
        if (fallbacks := self._options["fallback_strategy"]).items():
            what = "fallback_strategy beside placement_group_bundles"
            self._add_refusal(fallbacks, what, "Remove one of the two.")
        try:
            check_fits_group(actor, bundles, 0)
        except InvalidInput as error:
            # With no options here, the application's code may set ones that fit.
            finding = error_finding if self._options.content else warning
            location = self._section["placement_group_bundles"]
            fix = "Enlarge the first bundle, or ask for less under ray_actor_options."
            self.findings.append(finding(location, f"a replica of {self._name}: {error}", fix))

    def _per_node(self) -> int:
        """Return max_replicas_per_node, or 0 if there is none."""
        location = self._section["max_replicas_per_node"]
        if not (most := location.count(0, _MAX_REPLICAS_PER_NODE)) and location.given:
            raise location.error(f"{location.name} must be at least 1")
        return most

    def _amounts(self, section: YamlValue) -> dict[str, int]:
        return {
            name: self._memory(value) if name == MEMORY else units_of(value)
            for name, value in section.amounts().items()
        }

    def _memory(self, value: YamlValue) -> int:
        """Return an amount of memory in units. Serve takes only a plain number of bytes."""
        if 0 < (units := units_of(value)) < LEAST_LIKELY_BYTES * ONE:
            message = f"{self._name}: memory is only {value.content} bytes"
            self.findings.append(warning(value, message, "Write it in bytes: 1Gi is 1073741824."))
        return units

    def _add_refusal(self, location: YamlValue, what: str, fix: str) -> None:
        """Add an error about something in the deployment that Serve refuses."""
        self.findings.append(
            error_finding(location, f"{self._name} has {what}, which Serve refuses", fix)
        )


def _number(value: YamlValue) -> float:
    number = value.number()
    return int(number) if number == int(number) else float(number)


def _numbers(section: YamlValue) -> dict[str, float]:
    return {name: _number(value) for name, value in section.amounts().items()}


def _shape(amounts: dict[str, int], location: YamlValue, selector: YamlValue) -> Shape:
    requirements = read_selector(selector)
    with location.locating_errors():
        return Shape.of(amounts, requirements)


def scale_replicas(replicas: int, percent: Decimal) -> int:
    """Return `percent` of a count of replicas. A half rounds up, and only zero gives zero."""
    if not replicas or not percent:
        return 0
    return max(int((replicas * percent / 100).to_integral_value(ROUND_HALF_UP)), 1)
