"""Turns what a deployment without `ingress` returns into an HTTP response."""

import json
import sys
from collections.abc import AsyncGenerator, Generator
from typing import Any

from starlette.responses import Response, StreamingResponse


def response_of(result: Any) -> Response:
    """Return a generator as a stream, text and bytes as they are, and other values as JSON."""
    if isinstance(result, Response):
        return result
    if isinstance(result, Generator | AsyncGenerator):
        return StreamingResponse(result)
    if result is None or isinstance(result, bytes):
        return Response(result, headers={"content-type": "text/plain"})
    if isinstance(result, str):
        return Response(result, media_type="text/plain")
    try:
        text = json.dumps(result, separators=(",", ":"), default=_to_jsonable)
    except TypeError:
        # A key that JSON does not take never reaches `default`.
        text = json.dumps(_encode_with_fastapi(result), separators=(",", ":"))
    return Response(text, media_type="application/json")


def _to_jsonable(value: Any) -> Any:
    """Convert a value that `json` does not know. It imports neither NumPy nor pandas."""
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and hasattr(value, "columns"):
        return value.to_dict(orient="records")
    if package in ("numpy", "pandas") and hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, Exception) else _encode_with_fastapi(value)


def _encode_with_fastapi(value: object) -> Any:
    """Convert models, dataclasses, dates, sets and the like, with FastAPI's encoder."""
    try:
        from fastapi.encoders import jsonable_encoder
    except ImportError:
        raise TypeError(
            f"a {type(value).__name__} becomes JSON only with FastAPI: install fastapi"
        ) from None
    arrays = (numpy.ndarray, numpy.generic) if (numpy := sys.modules.get("numpy")) else ()
    return jsonable_encoder(value, custom_encoder=dict.fromkeys((Exception, *arrays), _to_jsonable))
