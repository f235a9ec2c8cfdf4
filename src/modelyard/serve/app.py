"""The routes that every model has: /predict and /health."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from modelyard.errors import InputError
from modelyard.serve.gate import Budget, Gate
from modelyard.serve.responses import HttpError, as_json, drop_traceback, server_fault
from modelyard.serve.service import Service, Upload

_MOST_FIELDS = 16
_BYTES_ONLY = "Send each image itself, as in curl -F file=@photo.jpg. No path or URL is read."


def make_app(service: Service, key: str | None) -> FastAPI:
    # Without a schema there are no documentation pages, which load their scripts from a CDN.
    app, places = FastAPI(openapi_url=None, redirect_slashes=False), Budget(service.limits.queue)
    app.add_middleware(Gate, limits=service.limits, places=places, key=key)
    app.add_exception_handler(HTTPException, _pass_on)
    app.add_exception_handler(Exception, lambda *_: server_fault().response())

    @app.get("/health")
    async def health() -> Response:
        return as_json({"status": "ok", "queued": places.used})

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        held, given = request.state.held, request.query_params.multi_items()
        kind = request.headers.get("content-type", "").lower()
        if is_form := kind.startswith("multipart/form-data") and "boundary=" in kind:
            uploads, fields = await _form(request, service.limits.files)
        else:
            uploads, fields = [Upload(await request.body(), "<body>")], []
        options = _options([*given, *fields], service.parameters)
        if not uploads:
            raise HttpError(400, f"The form has no files. {_BYTES_ONLY}")
        places.take(len(uploads) - 1, held)
        results = await _results(service, uploads, options, held)
        return as_json(results if is_form else results[0])

    return app


async def _results(
    service: Service, uploads: Sequence[Upload], options: Mapping[str, str], held: ExitStack
) -> list[dict[str, Any]]:
    """A file that fails gets a row with its error. If all do, so does the request."""
    errors = []

    async def row(upload: Upload) -> dict[str, Any]:
        try:
            return await service.predict(upload, options, held)
        except (InputError, HttpError) as error:
            drop_traceback(error)
            errors.append(error)
            return {"input": upload.name, "error": str(error)}

    rows = await asyncio.gather(*map(row, uploads))
    if len(errors) == len(rows):
        raise errors[0]
    return rows


async def _form(request: Request, most: int) -> tuple[list[Upload], list[tuple[str, str]]]:
    """The files of a form, whatever their fields are called, and its texts."""
    uploads, texts = [], []
    async with request.form(max_files=most, max_fields=_MOST_FIELDS) as form:
        for field, value in form.multi_items():
            if isinstance(value, str):
                texts.append((field, value))
            else:
                uploads.append(Upload(await value.read(), value.filename or field))
    return uploads, texts


def _options(given: Sequence[tuple[str, str]], known: Sequence[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in given:
        if name not in known:
            message = f"This model takes no parameter {name!r:.60}. {_BYTES_ONLY}"
            raise HttpError(400, message, param=name[:60])
        if name in options:
            raise HttpError(400, f"{name} is given twice.", param=name)
        options[name] = value
    return options


async def _pass_on(request: Request, error: HTTPException) -> NoReturn:
    """The framework's own refusals go to the gate too, which gives all errors one shape."""
    message = error.detail
    if error.status_code in (404, 405):
        routes = (f"{min(route.methods)} {route.path}" for route in request.app.routes)
        message = f"{message}. This server has {', '.join(routes)}."
    raise HttpError(error.status_code, message, headers=error.headers)
