"""apply: give the running cluster a new file."""

import os

from roost.bus.home import ADDRESS, Home
from roost_cli.control import applications
from roost_cli.control.client import Client
from roost_cli.inputs import cluster_file
from roost_cli.inputs.source import Source
from roost_cli.local import preflight, stored
from roost_cli.output import status_page
from roost_cli.output.display import note, show, text
from roost_cli.output.messages import print_json


def apply(source: Source, *, json: bool) -> None:
    loaded = cluster_file.load_to_run(source)
    spec, client = loaded.cluster().spec, Client.find()
    home = Home.current()
    # Anywhere else, the provider's credentials and the head's network are out of reach.
    if stored.exists(home) and home.stored(ADDRESS) == client.address:
        host = client.address.rpartition(":")[0].strip("[]")
        preflight.clear_to_apply(home, spec, host, status_page.workers(client.status()))
    client.apply(spec.to_proto())
    deployed = applications.deploy(loaded, source.file, client, os.environ)
    status = client.status()
    if status.provider != spec.provider:
        note(f"the nodes stay local processes: only `roost up` starts to use {spec.provider}")
    if json:
        findings = [found.to_json() for found in loaded.findings]
        extras = {"findings": findings, "serve": deployed and deployed._asdict()}
        print_json(status_page.as_json(status, client.address) | extras)
    else:
        show(text(f"Applied {loaded.file}."), status_page.headline(status, client.address))
        show("", status_page.node_types_table(status))
        if deployed:
            show("", *map(text, deployed.lines()))
