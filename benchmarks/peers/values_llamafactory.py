"""LLaMA-Factory's tokens, losses and gradients for the cases of tests/helpers/original_cases.py.

values_llamafactory.py OUT.json    In the folder of the cases; see benchmarks/vlm_values.py.
"""

import json
import sys
from pathlib import Path

import original_cases as cases
import torch
import transformers as hf
from llamafactory.train.tuner import run_exp


class Observer(hf.TrainerCallback):
    def __init__(self):
        self.model, self.texts, self.losses = None, [], []

    def on_train_begin(self, *_, model, processing_class, train_dataloader, **__):
        self.model = model
        cases.start_alike(model)
        if hasattr(model, "v_head"):
            model.v_head.dropout = torch.nn.Identity()  # It would drop a tenth, at random.
        for row in train_dataloader.dataset:
            for side in ("chosen_", "rejected_") if "chosen_labels" in row else ("",):
                ids = row[f"{side}input_ids"]
                learnt = [label >= 0 for label in row.get(f"{side}labels", ids)]
                self.texts.append(cases.marked(processing_class, ids, learnt))

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            self.losses.append(float(f"{logs['loss']:.7g}"))


def run(case):
    observer, keys = Observer(), json.loads(Path(f"{case}.yaml").read_text())
    with cases.gradients(lambda: observer.model) as gradients:
        run_exp(keys | {"output_dir": f"llamafactory/{case}"}, [observer])
    return {"losses": observer.losses, "gradients": gradients, "texts": observer.texts}


if __name__ == "__main__":
    cases.save(sys.argv[1], {case: run(case) for case in cases.CASES})
