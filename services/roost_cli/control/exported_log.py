"""Answers `status`, `why`, `history` and `cost` from a file of `roost export`, for --log."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from roost.core.model.errors import InvariantError, Refused
from roost.history import log_source, story
from roost.history.cost import CostReader
from roost.history.export_file import ExportFile
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import (
    GetHistoryRequest,
    GetHistoryResponse,
    GetStatusRequest,
    GetStatusResponse,
    WhyRequest,
    WhyResponse,
)
from roost.v1.cost_pb2 import GetCostRequest, GetCostResponse
from roost.v1.history_pb2 import Time

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class ExportedLog:
    """An export that answers as `ControlClient` does, with the code that the GCS runs."""

    def __init__(self, path: Path) -> None:
        self._file = ExportFile(path)
        self.address = str(path)
        # Times without a date count back from here.
        self.end = datetime.fromtimestamp(self._file.last_ms / 1000)

    def status(self, at: Time | None = None) -> GetStatusResponse:
        return self._ask(log_source.status, GetStatusRequest(at=at))

    def why(self, id: str = "", at: Time | None = None) -> WhyResponse:
        return self._ask(log_source.why, WhyRequest(id=id, at=at))

    def history(self, request: GetHistoryRequest) -> GetHistoryResponse:
        return self._ask(story.history, request)

    def cost(self, request: GetCostRequest) -> GetCostResponse:
        return self._ask(CostReader().answer, request)

    def _ask(self, answer: Callable[[ExportFile, Request], Reply], request: Request) -> Reply:
        try:
            return answer(self._file, request)
        except Refused as error:
            raise ClusterError(str(error)) from None
        except InvariantError as error:
            problem = f"this Roost cannot follow {self._file.path}, which may be from a newer one"
            raise ClusterError(f"{problem}: {error}") from None
