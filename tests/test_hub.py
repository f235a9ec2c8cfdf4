"""All tasks fetch models one way, and say the same when that fails. Nothing is downloaded."""

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

import modelyard
from modelyard import hub

pytestmark = pytest.mark.usefixtures("here")
TASKS = [
    {"type": "classify", "data": "synthetic", "model": "someone/model"},
    {"type": "vlm", "data": "a.jsonl", "model": "someone/model"},
]


@pytest.mark.parametrize(
    ("kind", "message"),
    [(GatedRepoError, "Accept its licence .* log in"), (RepositoryNotFoundError, "no such model")],
)
def test_a_refusal_of_the_hub_is_explained(kind, message, monkeypatch):
    def refuse(name, **options):
        if options.get("local_files_only"):
            raise FileNotFoundError
        raise kind.__new__(kind, "401 Client Error")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    for task in TASKS:
        with pytest.raises(modelyard.InputError, match=message):
            modelyard.train({"task": task}, "run")
    with pytest.raises(modelyard.InputError, match=message):
        hub.find("someone/model", "prior")


def test_an_earlier_download_is_used_without_asking(monkeypatch, here):
    def download(name, local_files_only=False, **options):
        assert local_files_only
        return here

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name in ("config.json", "model.safetensors"):
        (here / name).touch()
    assert hub.find("someone/model", "prior").folder == here
    assert hub.fetch_file("someone/model", "config.json") == here / "config.json"


def test_a_run_that_is_named_as_an_adapter_points_to_init_from(here):
    from modelyard.tasks.vlm.adapter_files import SavedAdapter

    for name in ("run.json", "config.yaml"):
        (here / name).touch()
    with pytest.raises(modelyard.InputError, match=f"is a run.*init_from={here}"):
        SavedAdapter(str(here), quantized_base=False)
