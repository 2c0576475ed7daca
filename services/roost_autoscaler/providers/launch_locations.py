"""Records where a cluster has launched instances, such as which AWS account or Docker engine.

The Docker and EC2 providers take that from their environment. With another account or engine there,
`roost down` would find no instance and report success. So the state directory keeps a file for each
location, until a stop has looked in that location.
"""

import contextlib
import json
from pathlib import Path
from zlib import crc32

from roost_autoscaler.providers.interface import ProviderContext, ProviderError

_PREFIX = "launched-in-"


class LaunchLocations:
    """The locations in which one cluster may still have instances.

    A location is identified by its description, as in "AWS account 123456789012". That text is
    stored, so changing it would orphan the files of running clusters.
    """

    def __init__(self, context: ProviderContext) -> None:
        self._context = context

    def record(self, location: str) -> None:
        """Record a location. Failure to write is ignored, so that it stops no launch."""
        with contextlib.suppress(OSError):
            if not (file := self._file(location)).exists():
                self._context.state_dir.write(file.name, self._content(location))

    def recorded(self) -> list[str]:
        """Return this cluster's recorded locations."""
        locations = []
        for file in self._context.state_dir.path.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                cluster_id, location = json.loads(file.read_bytes())
                if cluster_id == self._context.cluster_id:
                    locations.append(location)
        return sorted(locations)

    def clear(self, location: str, fix: str) -> None:
        """Forget a location that has no instances left. Raise if any other is still recorded."""
        with contextlib.suppress(OSError):
            self._file(location).unlink()
        if others := [each for each in self.recorded() if each != location]:
            raise self.unchecked_error(others[0], f"this looked in {location}. {fix}")

    def unchecked_error(self, location: str, problem: str) -> ProviderError:
        """Return the error for a recorded location in which a stop could not look."""
        return ProviderError(
            f"the cluster launched instances in {location}, and {problem}. "
            f"If you know that none is left there, remove {self._file(location)}"
        )

    def _file(self, location: str) -> Path:
        return self._context.state_dir.path / f"{_PREFIX}{crc32(self._content(location)):08x}"

    def _content(self, location: str) -> bytes:
        return json.dumps([self._context.cluster_id, location]).encode()
