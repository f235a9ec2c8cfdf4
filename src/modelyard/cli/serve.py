"""The command that serves a trained model over HTTP."""

import os
from pathlib import Path
from typing import Any

import click

from modelyard.cli.group import (
    PATH,
    checkpoint_option,
    command,
    device_option,
    given,
    precision_option,
    trust_option,
    unknown_rate_option,
    weights_option,
)
from modelyard.errors import import_extra
from modelyard.serve.limits import MEGA, Limits

_KEY_VARIABLE = "MODELYARD_API_KEY"


def _limit(flag: str, default: int, help: str, most: int | None = None) -> Any:
    kind = click.IntRange(1, most)
    return click.option(flag, type=kind, metavar="N", default=default, show_default=True, help=help)


@command()
@click.argument("model", type=PATH, metavar="RUN|EXPORT")
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    help="0.0.0.0 lets other machines connect.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--api-key",
    metavar="KEY",
    help=f"Require this key. Prefer the variable {_KEY_VARIABLE}, which `ps` does not show.",
)
@_limit("--max-body-mb", Limits.body_bytes // MEGA, "The largest request.")
@_limit("--max-megapixels", Limits.pixels // MEGA, "The largest image.", 256)
@_limit("--max-queue", Limits.queue, "How many requests, or files of forms, may be unanswered.")
@unknown_rate_option
@click.option("--prompt", metavar="TEXT", help="vlm: the question, unless a request gives one.")
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    help="vlm: the longest answer, unless a request sets it.",
)
@precision_option
@device_option
@checkpoint_option
@weights_option
@trust_option
def serve(
    model: Path,
    host: str,
    port: int,
    api_key: str | None,
    max_body_mb: int,
    max_megapixels: int,
    max_queue: int,
    **options: Any,
) -> None:
    """Answer HTTP requests with a trained model.

    POST /predict takes an image as the body, or files as a form. A vlm also has OpenAI's
    /v1/chat/completions.
    """
    # Not click's `envvar`, for which an empty variable means no key, and so an open server.
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not (key := key.strip()):
        raise click.UsageError(f"The API key is empty. Check --api-key or {_KEY_VARIABLE}.")
    for module in ("fastapi", "uvicorn", "python_multipart"):
        import_extra(module, "serve", "modelyard serve")
    from modelyard.serve import server

    limits = Limits(max_body_mb * MEGA, max_megapixels * MEGA, max_queue)
    server.serve(model, host, port, key, limits, **given(options))
