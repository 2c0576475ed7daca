"""status and why."""

from roost_cli import views
from roost_cli.client import Client
from roost_cli.display import show, text
from roost_cli.messages import print_json, to_json


def status(*, everything: bool, json: bool) -> None:
    client = Client.find()
    current = client.status()
    if json:
        print_json(views.status_json(current, client.address))
    else:
        show(*views.status_page(current, client.address, everything))


def why(id: str, *, json: bool) -> None:
    waiting = Client.find().why(id)
    if json:
        print_json({"waiting": [to_json(entry) for entry in waiting]})
    elif id and not waiting:
        show(text(f"{id} is not waiting."))
    else:
        show(views.waiting_list(waiting))
