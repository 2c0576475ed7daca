"""Declares the commands that each run one service: `gcs`, `raylet`, `autoscaler`, `dashboard`.

The docstrings here are the commands' help. `commands.foreground` does their work.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from roost.core.model.errors import InvalidInput
from roost.state_dir.folder import LOOPBACK
from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import (
    Host,
    Json,
    Local,
    Pick,
    Port,
    Prices,
    Queues,
    checked_host,
    cluster_option,
)
from roost_cli.inputs.source import optional_source

app = typer.Typer()


@app.command(cls=PlainHelp)
def gcs(
    file: Annotated[Path | None, cluster_option("The node types of a new cluster.")] = None,
    local: Local = False,
    prices: Prices = None,
    queues: Queues = None,
    pick: Pick = None,
    host: Host = LOOPBACK,
    port: Port = 0,
) -> None:
    """Run a GCS, which decides what runs where.

    It needs ROOST_REDIS_URL and ROOST_TOKEN. A second one waits as a standby.
    """
    from roost_cli.commands import foreground

    if local and file is None:
        raise InvalidInput("--local needs --cluster FILE")
    foreground.gcs(optional_source(file, prices, pick, queues), local, host=host, port=port)


@app.command(cls=PlainHelp)
def raylet(
    address: Annotated[
        str | None, Option(metavar="HEAD", help="Join the cluster whose head is at HOST:PORT.")
    ] = None,
    head: Annotated[bool, Option("--head", help="Be the head, which commands talk to.")] = False,
    file: Annotated[
        Path | None, cluster_option("Offer just what this file declares for the node's type.")
    ] = None,
    pick: Pick = None,
    node_type: Annotated[str | None, Option(metavar="TYPE", help="The node's type.")] = None,
    num_cpus: Annotated[
        str | None, Option(metavar="N", help="CPUs, in place of those found.")
    ] = None,
    num_gpus: Annotated[
        str | None, Option(metavar="N", help="GPUs, in place of those found.")
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory, in bytes or as in 64Gi.")
    ] = None,
    resources: Annotated[
        str | None, Option(metavar="JSON", help='Other resources, as in {"licence": 2}.')
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="JSON", help='Labels, as in {"zone": "a"}.')
    ] = None,
    no_detect: Annotated[
        bool, Option("--no-detect", help="Offer only what the options give.")
    ] = False,
    object_store_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory for objects; the rest goes to disk.")
    ] = None,
    spill_dir: Annotated[
        str | None, Option(metavar="FOLDER", help="Where objects go on disk.")
    ] = None,
    preemption_grace: Annotated[
        str | None, Option(metavar="SECONDS", help="How long it may take to leave after SIGTERM.")
    ] = None,
    host: Annotated[
        str,
        Option(
            metavar="HOST",
            callback=checked_host,
            help="Where other nodes reach it; auto finds that from --address.",
        ),
    ] = LOOPBACK,
    port: Port = 0,
) -> None:
    """Run a raylet, which makes this machine a node.

    It needs ROOST_TOKEN, and either --address or ROOST_REDIS_URL.
    """
    from roost_cli.commands import foreground

    offer = {"num_cpus": num_cpus, "num_gpus": num_gpus, "resources": resources, "labels": labels}
    place = {"address": address, "host": host, "port": port, "preemption_grace": preemption_grace}
    store = {"object_store_memory": object_store_memory, "spill_dir": spill_dir}
    source = optional_source(file, None, pick)
    foreground.raylet(
        source, node_type, head, memory, no_detect=no_detect, **offer, **place, **store
    )


@app.command(cls=PlainHelp)
def autoscaler(
    host: Host = LOOPBACK,
    port: Port = 0,
    stop_instances: Annotated[
        bool, Option("--stop-instances", help="End the stored cluster's instances, and exit.")
    ] = False,
) -> None:
    """Run the autoscaler, which launches and ends nodes.

    It needs ROOST_REDIS_URL and ROOST_TOKEN, and takes the node types from the GCS.
    """
    from roost_cli.commands import foreground

    foreground.autoscaler(host=host, port=port, stop_instances=stop_instances)


@app.command(cls=PlainHelp)
def dashboard(
    link: Annotated[
        bool, Option("--link", help="Print the link that signs in to one that runs, and exit.")
    ] = False,
    address: Annotated[
        str | None, Option(metavar="HEAD", help="Show the cluster whose head is at HOST:PORT.")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Show a running Ray cluster instead, at its HOST:6379."),
    ] = None,
    cluster: Annotated[
        Path | None, cluster_option("With --ray: its cluster file, for node types and caps.")
    ] = None,
    pick: Pick = None,
    host: Host = LOOPBACK,
    port: Port = 0,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="Where browsers reach it, if through a proxy."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Answer to this name too; may be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a dashboard, or print the link to one.

    It serves a read-only page, /metrics and Ray's Jobs API. `roost up` starts one by itself.
    """
    source = optional_source(cluster, None, pick)
    if ray is not None and address is not None:
        raise InvalidInput("--address names a Roost cluster and --ray a Ray cluster: give one")
    if source is not None and ray is None:
        raise InvalidInput("--cluster needs --ray ADDRESS: a Roost cluster knows its own file")
    if link and source is not None:
        raise InvalidInput("--link starts no dashboard, so drop --cluster")
    if link and (host != LOOPBACK or port or allow_host):
        raise InvalidInput("--link starts no dashboard, so drop --host, --port and --allow-host")
    if json and not link:
        raise InvalidInput("--json goes with --link")
    if link:
        from roost_cli.commands import dashboard_link

        if ray is None:
            dashboard_link.link(address, url, json=json)
        else:
            dashboard_link.ray_link(ray, url, json=json)
    else:
        from roost_cli.commands import foreground

        if ray is None:
            foreground.dashboard(allow_host or [], address=address, host=host, port=port, url=url)
        else:
            foreground.ray_dashboard(
                source, allow_host or [], ray=ray, host=host, port=port, url=url
            )
