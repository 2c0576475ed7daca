"""Where a cluster has launched instances, for a provider whose environment decides that.

With another account or engine in its environment, `roost down` would find no instance, and take
that for success. So the state directory has a file for each place, until a stop has looked there.
"""

import contextlib
import json
from pathlib import Path
from zlib import crc32

from roost_autoscaler.providers.interface import ProviderContext, ProviderError

_PREFIX = "launched-in-"


class Places:
    """A place is known by its words, as in "AWS account 123456789012". They are stored."""

    def __init__(self, site: ProviderContext) -> None:
        self._site = site

    def note(self, place: str) -> None:
        """A state directory that cannot be written stops no launch."""
        with contextlib.suppress(OSError):
            if not (file := self._file(place)).exists():
                self._site.state_dir.write(file.name, self._content(place))

    def noted(self) -> list[str]:
        places = []
        for file in self._site.state_dir.path.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                cluster_id, place = json.loads(file.read_bytes())
                if cluster_id == self._site.cluster_id:
                    places.append(place)
        return sorted(places)

    def check_off(self, place: str, fix: str) -> None:
        """No instance is left in this place. Raises if another may have some."""
        with contextlib.suppress(OSError):
            self._file(place).unlink()
        if others := [each for each in self.noted() if each != place]:
            raise self.unseen(others[0], f"this looked in {place}. {fix}")

    def unseen(self, place: str, cause: str) -> ProviderError:
        return ProviderError(
            f"the cluster launched instances in {place}, and {cause}. "
            f"If you know that none is left there, remove {self._file(place)}"
        )

    def _file(self, place: str) -> Path:
        return self._site.state_dir.path / f"{_PREFIX}{crc32(self._content(place)):08x}"

    def _content(self, place: str) -> bytes:
        return json.dumps([self._site.cluster_id, place]).encode()
