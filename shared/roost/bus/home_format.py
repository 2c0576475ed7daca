"""The version of the files that a cluster keeps in its home. docs/stored-data.md lists them."""

from roost.bus.errors import ClusterError
from roost.bus.home import Home, Setting

HOME_FORMAT = 1
FORMAT = Setting("", "format")


def store_home_format(home: Home) -> None:
    home.store(FORMAT, str(HOME_FORMAT))


def check_home_format(home: Home) -> None:
    """An older Roost could take a newer one's instances for gone, or delete its state."""
    found = home.stored(FORMAT) or "1"
    if not found.isdecimal():
        raise ClusterError(f"{home.path / FORMAT.file} is damaged: it should hold a number")
    if int(found) > HOME_FORMAT:
        raise ClusterError(
            f"{home.path} is from a newer Roost (it has format {found}, and this reads up to "
            f"{HOME_FORMAT}): upgrade Roost to use it"
        )
