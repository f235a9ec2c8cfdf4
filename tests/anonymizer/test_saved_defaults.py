"""A folder outlives the release that made it.

A failure here is a fault of the code: the stored folders are never changed or made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from cover_helpers import anonymize, find_red, load, save, scene

from modelyard.anonymizer import settings
from modelyard.anonymizer.config import AnonymizeJob, BodiesConfig, Fill, Margin, Score
from modelyard.config.section import Section
from modelyard.tasks import registry

COMMANDS = [
    pytest.param(path.parent, line.split()[2:], id=f"{path.parent.name}-{line.split()[4]}")
    for path in sorted(Path(__file__).parents[1].glob("stored/anonymized/*/commands.txt"))
    for line in path.read_text().splitlines()
]


class LaterBodies(BodiesConfig):
    threshold: Score = 0.5
    margin: Margin = 0.3


class LaterJob(AnonymizeJob):
    """A later release's, with other defaults and a new key."""

    bodies: LaterBodies = LaterBodies()
    fill: Fill = "black"
    plates: bool = True


@pytest.fixture
def upgrade(monkeypatch):
    def upgrade():
        monkeypatch.setattr(registry, "job_class", lambda name: LaterJob)
        monkeypatch.setitem(settings.ADDED_KEYS, "plates", False)

    return upgrade


def outputs():
    """Each file's bytes, and for the images and videos the time at which they were written."""

    def content(path):
        if b'"made_from"' in (data := path.read_bytes()):  # A record may move to a later format.
            return [json.loads(data)[key] for key in ("name", "made_from", "output", "people")]
        return data

    return {
        path: (content(path), path.suffix == ".json" or path.stat().st_mtime_ns)
        for path in Path().rglob("*.*")
        if path.is_file() and path.suffix != ".html"
    }


@pytest.mark.parametrize("later", [False, True], ids=["today", "later"])
@pytest.mark.parametrize(("stored", "arguments"), COMMANDS)
def test_a_releases_command_finds_its_folder_done(
    stored, arguments, later, here, upgrade, monkeypatch, capsys
):
    # The path of a detections file is among the settings, so it must be the same in a copy.
    if "--detections" in arguments and not Path("/proc/self/cwd").exists():
        pytest.skip("needs Linux's /proc/self/cwd")
    shutil.copytree(stored, here, dirs_exist_ok=True)
    shown, before = find_red(monkeypatch), outputs()
    if later:
        upgrade()
    for _ in range(2):
        assert anonymize(*arguments) == 0
        assert "done already" in capsys.readouterr().err
        assert (outputs(), shown) == (before, [])
    folder = Path(arguments[arguments.index("--to") + 1])
    records = [json.loads(path.read_bytes()) for path in folder.glob(".anonymize/*.json")]
    assert all(record["source"] for record in records if "made_from" in record)
    assert anonymize(*arguments, "bodies.margin=0.5") == 0
    assert "replacing" in capsys.readouterr().err
    assert outputs() != before


def test_a_folder_keeps_the_defaults_that_it_began_with(here, upgrade, monkeypatch, capsys):
    def mask(to, *more):
        shown.clear()
        assert anonymize("in", "--to", to, "method=mask", *more) == 0
        return len(shown), load(f"{to}/b.png")[20, 18, 0]

    shown = find_red(monkeypatch)
    save("in/b.png", scene())
    assert mask("old") == (1, 127)
    upgrade()
    save("in/a.png", scene(seed=1))
    assert mask("old") == (1, 127)
    assert load("old/a.png")[20, 18, 0] == 127
    assert "fill: grey (now black)" in capsys.readouterr().err
    assert mask("old", "plates=true") == (2, 127)
    assert mask("old", "fill=black") == (2, 0)
    assert [mask("new", "plates=false") for _ in range(2)] == [(2, 0), (0, 0)]
    monkeypatch.setattr(registry, "job_class", lambda name: AnonymizeJob)
    monkeypatch.delitem(settings.ADDED_KEYS, "plates")
    assert mask("new") == (0, 0)


def test_every_key_that_shapes_an_output_is_in_the_fingerprint():
    """A new key goes into ADDED_KEYS, with the value that keeps existing folders as they are."""
    job = AnonymizeJob()
    tops = job.model_dump(exclude={"input", "output", "device", "corrections", "review"})
    keys = {
        f"{name}.{key}" if key else name
        for name, value in tops.items()
        for key in (value if isinstance(getattr(job, name), Section) else [""])
    }
    assert keys == {".".join(key.split(".")[:2]) for key in settings.values_of(job)}


@pytest.mark.parametrize("typed", [{}, {"margin": 0}, {"margin": 0.1}])
def test_a_deepprivacy2_config_changes_no_folder_of_the_first_release(typed):
    first = {"target": "faces", "runs": ["run"], "faces": typed}
    described = {"generator": {"faces": {"size": (256, 256), "crop": "fdf256", "clamp": 256}}}
    before, now = (AnonymizeJob(**each) for each in (first, first | described))
    old = [settings.fingerprint(settings.with_defaults(job, {})) for job in (before, now)]
    assert old[0] == old[1]
    new = settings.with_defaults(now, settings.values_of(AnonymizeJob()))
    assert (new.generator.faces.crop, new.faces.margin) == ("fdf256", typed.get("margin", 0))
    masked = settings.with_defaults(
        AnonymizeJob(**described, faces=typed), settings.values_of(AnonymizeJob())
    )
    assert masked.faces.margin == typed.get("margin", AnonymizeJob().faces.margin)
