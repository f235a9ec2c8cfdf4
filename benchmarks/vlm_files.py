"""How many of the originals' own training files can train, and what each of the rest lacks.

vlm_files.py LLAMAFACTORY/examples MINDSPEED/examples

A file loads if all its keys are accounted for and its translation is a valid config. No model is
opened, so what a file's model lacks is told from its name.
"""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import modelyard
from modelyard.dialects.mindspeed.scope import OWN_CODE

# By a line of the file. These load, but do not count.
LACKING = {
    rf"model_id: ({'|'.join(OWN_CODE)})\b": "its model needs its own code, which was never tried",
    r"model_name_or_path: .*MOSS-VL": "its model attends to images by cross-attention",
    r"model_name_or_path: .*-AQLM": "its model is quantised with AQLM",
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
    reasons = (why for line, why in LACKING.items() if re.search(line, path.read_text()))
    return next((("only loads", why) for why in reasons), ("trains", ""))


def count(trainer: str, folder: Path, mark: str, target: int) -> None:
    verdicts = []
    with chdir(folder.parent):  # as their commands are run
        for path in training_files(Path(folder.name), mark):
            verdict, reason = obstacle(path)
            verdicts.append(verdict)
            if reason:
                print(f"  {verdict}: {path.relative_to(folder.name)}: {reason}")
    total, loaded = len(verdicts), len(verdicts) - verdicts.count("refused")
    usable = verdicts.count("trains")
    print(f"{trainer}: of {total} files, {loaded} load, and {usable} can train (target: {target})")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.disable(logging.INFO)
    count("LLaMA-Factory", Path(sys.argv[1]).resolve(), r"^do_train: true", 35)
    count("MindSpeed-MM", Path(sys.argv[2]).resolve(), r"^training:", 15)
