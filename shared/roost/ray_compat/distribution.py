"""The metadata of the distribution `ray`, for where Ray's wheel is not installed."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from roost.ray_compat.ray_module import STAND_IN_FOLDER
from roost.ray_compat.wheel import API_VERSION

METADATA = f"Metadata-Version: 2.1\nName: ray\nVersion: {API_VERSION}\n"


class StandInDistribution(Distribution):
    """A distribution with a name and a version, which packages check before they import Ray."""

    def read_text(self, filename: str) -> str | None:
        return METADATA if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(STAND_IN_FOLDER, path)
