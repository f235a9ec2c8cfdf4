"""Bases, processor settings and adapters from elsewhere, which must fit or be refused."""

import peft
import pytest
import torch
from vlm_helpers import built, chat, losses, mixed, opened, picture, stock, tiny

from modelyard.errors import InputError
from modelyard.tasks.vlm.records.record import Media

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("projector", [True, False])
def test_smaller_tiles_get_fewer_tokens(projector):
    options = {"max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    model = {"name": tiny("idefics3"), "processor_options": options}
    task = {"model": model, "lora": None, "freeze": {"projector": projector}}
    vlm = built("idefics3", mixed("idefics3")[2:3], **task)
    assert vlm.vlm_model.base.processor.image_seq_len == 1
    assert losses(vlm)["loss"][0].isfinite()


def test_tiles_are_counted_as_they_are_cut_when_the_size_is_no_multiple_of_them():
    model = {"name": tiny("idefics3"), "processor_options": {"size": {"longest_edge": 48}}}
    media_processor = opened("idefics3", [chat("a", "b")], model=model).encoder.media_processor
    for height in (40, 60):
        image = Media(picture(f"{height}.png", 96, height))
        ids = media_processor.process([media_processor.load("image", image)])["input_ids"][0]
        assert media_processor.expansion(
            "image", image
        ) == media_processor.processor.tokenizer.decode(ids)


def adapter(change=False, **options):
    model = peft.get_peft_model(stock(tiny("qwen2"))[0], peft.LoraConfig(r=2, **options))
    if change:
        torch.nn.init.zeros_(model.get_input_embeddings().weight)
    model.save_pretrained("adapter", save_embedding_layers=True)
    return {"adapter": "adapter"}


def test_an_adapter_that_also_changes_its_base_is_refused():
    with pytest.raises(InputError, match="holds more than LoRA"):
        built("qwen2", [chat("a", "b")], lora=adapter(bias="all"))


@pytest.mark.parametrize("change", [False, True])
def test_an_adapter_that_replaces_weights_of_its_base_is_reported(change, caplog):
    built("qwen2", [chat("a", "b")], lora=adapter(change))
    assert ("replaces weights of the base" in caplog.text) == change


def test_workers_can_find_cached_images_after_a_first_batch_of_text_alone():
    vlm = built("idefics3", [chat("a", "b")])
    losses(vlm)
    assert vlm.media_loader.features
