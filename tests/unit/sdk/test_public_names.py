"""Tests that the public Python names are those in public_names.txt, and that the docs have each.

A line of that file is a promise: once released, it may gain an optional argument but never go.
After a deliberate addition, run with REWRITE=1 and read the diff.
"""

import dis
import enum
import importlib
import inspect
import os
import pickle
import pkgutil
import re
from pathlib import Path

import pytest

import roost
from roost import exceptions, protocol
from roost.config.runtime_env import CHECKS
from roost.ray_compat.public_modules import ALL_MODULES
from roost.sdk.api import options, serializers
from roost.sdk.driver import lifecycle
from roost.serve._deploying import settings
from roost.v1.control_plane_pb2 import DESCRIPTOR

LISTING = Path(__file__).with_name("public_names.txt")
DOCS = Path(__file__).parents[3] / "docs"
MODULES = ALL_MODULES
# Programs read the instances of their classes, and make none.
READ_ONLY_MODULES = ("roost.serve.context", "roost.serve.schema")
# No public module has these classes, but programs hold their instances.
RESULTS = {
    "init": lifecycle.DriverContext,
    "why": protocol.Reason,
    "inspect_serializability": serializers.FailureTuple,
}
# What the functions that take `**given` accept.
OPTIONS = {
    "tasks": options.TASK,
    "actors": options.ACTOR,
    "methods": options.METHOD,
    "runtime_env": CHECKS,
    "deployments": ["name", *settings._CHECKS],
}


def public(names):
    return sorted({name for name in names if not name.startswith("_")})


def signature(function):
    """Return a signature as text, without annotations, and with fixed names for `*` and `**`."""

    def plain(each):
        each = each.replace(annotation=each.empty)
        nameless = {each.VAR_POSITIONAL: "args", each.VAR_KEYWORD: "kwargs"}
        return each.replace(name=nameless.get(each.kind, each.name))

    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in given if each.name != "self"]))


def own_classes(cls):
    return [each for each in cls.__mro__ if each.__module__.startswith("roost")]


def members(cls):
    """Yield the names of a class's members, with the attributes that its constructor sets."""
    for each in own_classes(cls):
        yield from (*vars(each), *inspect.get_annotations(each))
        if inspect.isfunction(constructor := vars(each).get("__init__")):
            steps = dis.get_instructions(constructor)
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def describe_class(title, cls, constructible=True):
    constructor = cls.__init__
    constructible &= (
        inspect.isfunction(constructor)
        and not (constructor.__doc__ or "").startswith("Internal")
        and cls.__module__ not in READ_ONLY_MODULES
        and not issubclass(cls, enum.Enum)
    )
    bases = ", ".join(public(base.__name__ for base in cls.__mro__[1:] if is_promised(base)))
    yield f"  {title}{signature(constructor) if constructible else ''}{bases and ' < '}{bases}"
    for name in public(members(cls)):
        member = getattr(cls, name, None)
        yield f"    .{name}{signature(member) if inspect.isroutine(member) else ''}"


def is_promised(base):
    is_builtin = base.__module__ == "builtins" and base not in (object, BaseException, Exception)
    return is_builtin or base.__module__ in MODULES


def describe_module(module, seen):
    for name in public(dir(module)):
        value = getattr(module, name)
        if isinstance(value, str | bool):
            yield f"  {name} = {value!r}"
        elif inspect.ismodule(value) or not value.__module__.startswith("roost"):
            yield f"  {name}"
        elif value in seen:
            yield f"  {name} is {seen[value]}"
        else:
            seen[value] = f"{module.__name__}.{name}"
            is_class = inspect.isclass(value)
            yield from describe_class(name, value) if is_class else [f"  {name}{signature(value)}"]


def listing():
    seen = {}
    for name in MODULES:
        yield name
        yield from describe_module(importlib.import_module(name), seen)
    yield "results"
    for function, cls in RESULTS.items():
        yield from describe_class(function, cls, constructible=False)
    for kind, names in OPTIONS.items():
        yield f"options of {kind}"
        yield from (f"  {name}" for name in sorted(names))


def test_the_public_names_are_the_listed_ones():
    text = "\n".join(listing()) + "\n"
    if os.environ.get("REWRITE"):
        LISTING.write_text(text)
    assert text == LISTING.read_text()


def test_the_docs_have_every_listed_name():
    guides = ("guides/coming-from-ray", "guides/environments", "guides/serve")
    pages = ("reference/python-api", "reference/serve", *guides)
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    lines = [line for line in LISTING.read_text().splitlines() if line.startswith(" ")]
    # Values, bases and other paths are no names of their own.
    heads = [re.sub(r" (=|<|is) .*|=[^,)]+|\*+\w*", "", line) for line in lines]
    assert public(set(re.findall(r"\w+", " ".join(heads))) - documented) == []


def test_every_other_module_says_that_it_is_internal():
    found = pkgutil.iter_modules(roost.__path__, "roost.")
    packages = ["roost.autoscaler", "roost.serve", "roost.util"]
    others = {each.name for each in found} | {
        each.name
        for package in map(importlib.import_module, packages)
        for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    }
    others |= {f"roost_{name}" for name in ("autoscaler", "cli", "dashboard", "gcs", "raylet")}
    unmarked = [
        name
        for name in sorted(others - {*MODULES, "roost.v1"})
        if "._" not in name and not importlib.import_module(name).__doc__.startswith("Internal")
    ]
    assert unmarked == []


def test_the_docs_have_every_grpc_call():
    rows = re.findall(
        r"^\| `([A-Z][a-z]\w*)` \|", (DOCS / "reference/grpc-api.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(DESCRIPTOR.services_by_name["ControlPlane"].methods_by_name)


@pytest.mark.parametrize(
    ("error", "actor_id", "text"),
    [
        (exceptions.RayActorError("0a", "it is gone"), "0a", "it is gone"),
        (exceptions.ActorDiedError(), None, "the actor died"),
        (exceptions.ActorUnavailableError("it restarts", b"\x0a"), "0a", "it restarts"),
    ],
)
def test_an_actors_error_takes_rays_arguments_and_pickles(error, actor_id, text):
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (type(each), each.actor_id, str(each)) == (type(error), actor_id, text)


def test_an_id_is_made_from_its_bytes_as_in_ray():
    id = roost.PlacementGroupID.from_random()
    assert roost.PlacementGroupID(id.binary()) == roost.PlacementGroupID.from_hex(id.hex()) == id
    assert pickle.loads(pickle.dumps(id)) == id != roost.NodeID(id.binary())
