import pytest
import torch

from modelyard.engine.device.hardware import choose_device
from modelyard.errors import InputError


@pytest.mark.parametrize(
    ("wanted", "rank", "index"),
    [
        ("cuda", None, 1),
        ("cuda", "2", 2),
        ("cuda:0", None, 0),
        ("cuda:2", "1", 3),
        ("cuda:4", None, None),
    ],
)
def test_a_gpu_is_chosen_by_its_number_and_the_rank(wanted, rank, index, monkeypatch):
    chosen = []
    answers = {"is_available": True, "device_count": 4, "current_device": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    if index is None:
        with pytest.raises(InputError, match="The last GPU here is cuda:3"):
            choose_device(wanted)
    else:
        assert choose_device(wanted) == torch.device("cuda", index) and chosen == [index]
