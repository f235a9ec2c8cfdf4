"""Answers as JSON, and errors in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """The same text as `predict --json` prints."""
    return Response(json.dumps(value) + "\n", status, headers, "application/json")


class HttpError(Exception):
    """Ends a request with a status, and a message for the client."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self._status, self._headers = status, headers

    def response(self) -> Response:
        return as_json(self.body, self._status, self._headers)


def drop_traceback(error: BaseException | None) -> None:
    """Its frames hold a request's bytes and pixels, in cycles that are collected only rarely."""
    while error:
        error.__traceback__, error = None, error.__cause__ or error.__context__


def server_fault() -> HttpError:
    """The cause goes to the log only, since it may name the server's files."""
    return HttpError(500, "The server failed on this request. Its log has the cause.")
