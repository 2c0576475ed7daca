"""From what a plain deployment returns to a response."""

import json
import sys
from collections.abc import AsyncGenerator, Generator
from typing import Any

from starlette.responses import Response, StreamingResponse


def response_of(result: Any) -> Response:
    if isinstance(result, Response):
        return result
    if isinstance(result, Generator | AsyncGenerator):
        return StreamingResponse(result)
    if result is None or isinstance(result, bytes):
        return Response(result, headers={"content-type": "text/plain"})
    if isinstance(result, str):
        return Response(result, media_type="text/plain")
    try:
        text = json.dumps(result, separators=(",", ":"), default=_plain)
    except TypeError:
        # A key that JSON does not take never reaches `default`.
        text = json.dumps(_by_fastapi(result), separators=(",", ":"))
    return Response(text, media_type="application/json")


def _plain(value: Any) -> Any:
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and hasattr(value, "columns"):
        return value.to_dict(orient="records")
    if package in ("numpy", "pandas") and hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, Exception) else _by_fastapi(value)


def _by_fastapi(value: object) -> Any:
    """Models, dataclasses, dates, sets and the like."""
    try:
        from fastapi.encoders import jsonable_encoder
    except ImportError:
        raise TypeError(
            f"a {type(value).__name__} becomes JSON only with FastAPI: install roost[serve]"
        ) from None
    arrays = (numpy.ndarray, numpy.generic) if (numpy := sys.modules.get("numpy")) else ()
    return jsonable_encoder(value, custom_encoder=dict.fromkeys((Exception, *arrays), _plain))
