"""Audits labelled data, without a run."""

import os
from collections.abc import Mapping
from typing import Any

from modelyard.api.configs import config_or_data, is_config, load_config
from modelyard.arguments import Overrides, StrPath, as_path, as_texts, checked, overrides_for
from modelyard.config.signed import unsigned
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.errors import InputError
from modelyard.tasks import registry

_AUDITED = 200
"""The audit's page shows so many findings of each kind."""
_AUDIT_ADVICE = (
    "These are suspects, not verdicts. Correct the wrong labels in your data. To leave images out "
    "instead, keep only their rows in audit.csv, and train with task.data.exclude set to that file."
)


def audit(data: Any, to: StrPath, overrides: Overrides = ()) -> None:
    """Look for wrong labels, near-duplicates and outliers, without changing the data.

    - `data`: a classifier's config, or labelled images in a form that `train` takes.
    - `to`: a new folder, which gets `audit.csv` and `report.html`.
    - `overrides`: changes to the config's keys.
    """
    source, given = config_or_data(data, "audit")
    objects, to, overrides = checked(given), as_path(to, "to"), as_texts(overrides)
    config = load_config(source, overrides + overrides_for(objects, overrides))
    if "audit" not in type(config.task).model_fields:
        raise InputError(f"The audit is for classifiers, and this task is {config.task.type}.")
    if config.task.audit is False or config.train.time:
        raise InputError("The audit takes neither task.audit=false nor train.time. Remove it.")
    if config.privacy:
        raise InputError(
            "privacy: an audit names training images. To accept that, add privacy=null."
        )
    require_empty(to)
    config = config.replace(task=config.task.replace(audit=True))
    location = None if isinstance(source, Mapping) else os.fspath(source)
    if objects.data or (location and not is_config(location)):
        config = config.fill({"task.tune": "head"})
    from modelyard.engine import trainer
    from modelyard.runs.files import write_text
    from modelyard.runs.report.standalone import findings_page

    with objects.active(), new_folder(to) as folder:
        done = trainer.prepare(registry.task_class(config.task.type), config, folder)
        title = unsigned(location or "data")
        page = findings_page("audit", title, done._audit_panels(_AUDITED), advice=_AUDIT_ADVICE)
        write_text(folder / "report.html", page)
