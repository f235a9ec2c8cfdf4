"""TRL's tokens, losses and gradients for those of original_cases.py's cases that it can run.

values_trl.py OUT.json    In the folder of the cases; see benchmarks/vlm_values.py.
"""

import json
import sys
from pathlib import Path

import original_cases as cases
import peft
import transformers as hf
import trl
from datasets import Dataset
from PIL import Image
from trl.experimental import cpo

CASES = ["pt_unpacked", "sft", "accumulated", "images", "dft", "full", "rm"]
CASES += ["dpo", "dpo_full", "dpo_images", "hinge", "ipo", "simpo", "kto"]
SAME_KEYS = """
    per_device_train_batch_size gradient_accumulation_steps max_steps optim learning_rate
    lr_scheduler_type max_grad_norm logging_steps save_strategy report_to use_cpu
"""


def converted(record):
    """A record of one turn, in TRL's layouts."""
    if "text" in record:
        return record
    asked, *reply = record["conversations"]
    row = {"prompt": [{"role": "user", "content": asked["value"].removeprefix("<image>")}]}
    sides = {"completion": reply[0]} if reply else {k: record[k] for k in ("chosen", "rejected")}
    row |= {side: [{"role": "assistant", "content": said["value"]}] for side, said in sides.items()}
    if "images" in record:
        row["images"] = [Image.open(f"data/{name}") for name in record["images"]]
    return row | ({"label": record["label"]} if "label" in record else {})


def method(keys):
    """The trainer, its config class, and the settings that are its own."""
    loss, beta = keys.get("pref_loss", "sigmoid"), {"beta": keys.get("pref_beta", 0.1)}
    if keys["stage"] == "rm":
        return trl.RewardTrainer, trl.RewardConfig, {}
    if keys["stage"] == "kto":
        good, bad = keys["kto_chosen_weight"], keys["kto_rejected_weight"]
        weights = {"desirable_weight": good, "undesirable_weight": bad}
        return trl.KTOTrainer, trl.KTOConfig, beta | weights
    if keys["stage"] != "dpo":
        return trl.SFTTrainer, trl.SFTConfig, {"loss_type": "dft"} if "use_dft_loss" in keys else {}
    if loss == "simpo":
        own = {"loss_type": loss, "cpo_alpha": 0, "simpo_gamma": keys["simpo_gamma"]}
        return cpo.CPOTrainer, cpo.CPOConfig, beta | own
    return trl.DPOTrainer, trl.DPOConfig, beta | {"loss_type": [loss]}


def open_model(keys):
    name, options = keys["model_name_or_path"], {}
    kind = hf.AutoModelForImageTextToText if "vl" in name else hf.AutoModelForCausalLM
    if keys["stage"] == "rm":
        kind, options = hf.AutoModelForSequenceClassification, {"num_labels": 1}
    processor = hf.AutoProcessor.from_pretrained(name)
    if keys.get("pref_loss") == "simpo":  # It would add both to what the template writes.
        processor.bos_token, processor.eos_token = None, processor.tokenize("\n")[0]
    return kind.from_pretrained(name, **options), processor


def data_set(keys, seed):
    rows = list(map(converted, cases.records()[keys["dataset"]]))
    if keys["stage"] == "kto":  # Undo its shuffle, so that each record has the same neighbour.
        order = list(Dataset.from_dict({"n": range(len(rows))}).shuffle(seed=seed)["n"])
        rows = [rows[order.index(number)] for number in range(len(rows))]
    return Dataset.from_list(rows)


def adapters(keys):
    if keys.get("finetuning_type") == "full":
        return None
    return peft.LoraConfig(
        r=keys["lora_rank"],
        lora_alpha=2 * keys["lora_rank"],
        target_modules=r".*layers\.\d+\.\w+\.\w+_proj",
        modules_to_save=["score"] if keys["stage"] == "rm" else None,
    )


def texts(trainer):
    """What the trainer's collator makes of each record. Rewards have no labels."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        for side in ("chosen_", "rejected_") if "chosen_labels" in batch else ("",):
            ids, labels = batch[f"{side}input_ids"], batch.get(f"{side}labels")
            learnt = batch.get("completion_mask", ids * 0) if labels is None else labels >= 0
            yield from map(cases.marked, [tokenizer] * len(ids), ids, learnt)


def run(case):
    keys = json.loads(Path(f"{case}.yaml").read_text())
    kind, config, own = method(keys)
    shared = {key: keys[key] for key in SAME_KEYS.split() if key in keys}
    model, processor = open_model(keys)
    arguments = config(f"trl/{case}", bf16=False, **shared, **own)
    trainer = kind(
        model=model,
        args=arguments,
        train_dataset=data_set(keys, arguments.seed),
        processing_class=processor,
        peft_config=adapters(keys),
    )
    cases.start_alike(trainer.model)
    with cases.gradients(lambda: trainer.model) as gradients:
        trainer.train()
    losses = [float(f"{row['loss']:.7g}") for row in trainer.state.log_history if "loss" in row]
    return {"losses": losses, "gradients": gradients, "texts": list(texts(trainer))}


if __name__ == "__main__":
    cases.save(sys.argv[1], {case: run(case) for case in CASES})
