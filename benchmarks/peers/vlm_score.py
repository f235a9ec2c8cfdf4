"""Validation loss and answers of a model and of adapters, all by plain transformers.

vlm_score.py MODEL RECORDS NAME=FOLDER...    Each folder is a peft adapter.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import peft
import torch
from vlm_trainer import encode, open_model, padded


def with_adapters(model, folders):
    for name, folder in folders.items():
        if isinstance(model, peft.PeftModel):
            model.load_adapter(folder, name)
        else:
            model = peft.PeftModel.from_pretrained(model, folder, name)
    return model.eval()


def remember_images(core):
    """No adapter touches the tower, so all share its output."""
    original, seen = core.get_image_features, {}

    def features(pixel_values, *arguments, **options):
        if (key := pixel_values.numpy().tobytes()) not in seen:
            seen[key] = original(pixel_values, return_dict=True)
        return seen[key]

    core.get_image_features = features


@torch.no_grad()
def score(model, processor, records):
    total, labels, answers = 0, 0, []
    for record in records:
        batch = padded([encode(processor, record)])
        count = int((batch["labels"] >= 0).sum())
        total, labels = total + float(model(**batch).loss) * count, labels + count
        asked = padded([encode(processor, record, prompt=True)])
        length = asked.pop("labels").shape[1]
        output = model.generate(**asked, max_new_tokens=10, do_sample=False)[0, length:]
        answers.append(processor.decode(output, skip_special_tokens=True))
    return {"loss": round(total / labels, 3), "answers": answers}


if __name__ == "__main__":
    (model, processor), records = open_model(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    remember_images(model.model)
    folders = dict(each.split("=", 1) for each in sys.argv[3:])
    model, scores = with_adapters(model, folders), {}
    for name in ["before", *folders]:
        if name in folders:
            model.set_adapter(name)
        with nullcontext() if name in folders else model.disable_adapter():
            scores[name] = score(model, processor, records)
    print(json.dumps(scores))
