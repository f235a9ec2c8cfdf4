"""The audit command."""

from pathlib import Path

import click

from modelyard.cli import output
from modelyard.cli.group import (
    command,
    device_option,
    new_folder_option,
    overrides_argument,
    with_device,
)


@command()
@click.argument("data", metavar="DATA|CONFIG")
@overrides_argument
@new_folder_option
@device_option
def audit(data: str, overrides: tuple[str, ...], to: Path, device: str | None) -> None:
    """Find wrong labels, near-duplicates and outliers.

    DATA is labelled images in any form that train takes, and stays as it is. DIR gets report.html
    and audit.csv. To leave images out, keep their rows, and train with task.data.exclude=FILE.
    """
    from modelyard import api

    api.audit(data, to, with_device(overrides, device))
    output.announce(to)
