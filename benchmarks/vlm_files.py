"""How many of the originals' own training files load, and why each of the rest does not.

vlm_files.py LLAMAFACTORY/examples MINDSPEED/examples

A file loads if all its keys are accounted for and its translation is a valid config. No model is
opened, so the files whose model needs more than modelyard's extras are counted apart.
"""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import modelyard
from modelyard.dialects.mindspeed.scope import OWN_CODE

# By a line of the file. These load, but no model of the kind has been trained here.
UNTRIED = {
    rf"model_id: ({'|'.join(OWN_CODE)})\b": "its model has only code of its own",
    r"model_name_or_path: .*MOSS-VL": "its model has only code of its own",
    r"model_name_or_path: .*-(AWQ|GPTQ|AQLM)": "its model needs that quantiser's library",
}


def training_files(folder: Path, mark: str) -> Iterator[Path]:
    for path in sorted(folder.rglob("*.yaml")):
        if re.search(mark, path.read_text(), re.MULTILINE):
            yield path


def obstacle(path: Path) -> tuple[str, str]:
    """The file's verdict, and its reason."""
    try:
        modelyard.load_config(path)
    except modelyard.InputError as error:
        return "refused", " ".join(str(error).replace(f"{path}:", "line ").split())
    reasons = (why for line, why in UNTRIED.items() if re.search(line, path.read_text()))
    return next((("untried", why) for why in reasons), ("loads", ""))


def count(trainer: str, folder: Path, mark: str, target: int) -> None:
    verdicts = []
    with chdir(folder.parent):  # as their commands are run
        for path in training_files(Path(folder.name), mark):
            verdict, reason = obstacle(path)
            verdicts.append(verdict)
            if reason:
                print(f"  {verdict}: {path.relative_to(folder.name)}: {reason}")
    loaded, untried = len(verdicts) - verdicts.count("refused"), verdicts.count("untried")
    print(
        f"{trainer}: {loaded} of {len(verdicts)} files load (target {target}), "
        f"{loaded - untried} of them with a kind of model that has been trained here"
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.disable(logging.INFO)
    count("LLaMA-Factory", Path(sys.argv[1]).resolve(), r"^do_train: true", 35)
    count("MindSpeed-MM", Path(sys.argv[2]).resolve(), r"^training:", 15)
