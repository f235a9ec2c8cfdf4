"""pOps' training and inference files."""

import json
from pathlib import Path

import pytest
import torch
from operator_helpers import cli, decoder, kandinsky, layout, peer_prior, plain
from runs_helpers import info

import modelyard
from modelyard import api
from modelyard.errors import InputError

SAMPLES = Path(__file__).with_name("samples") / "pops"
REAL = Path(__file__).parents[3] / "shared/configs/pops"
pytestmark = pytest.mark.usefixtures("here")


def written(**fields):
    Path("pops.yaml").write_text("\n".join(f"{k}: {json.dumps(v)}" for k, v in fields.items()))
    return "pops.yaml"


def converts(path, capsys):
    assert cli("check", path, "--no-data", "--json") == 0
    checked = json.loads(capsys.readouterr().out)
    assert checked["dialect"] == "pops" and cli("convert", f"--config_path={path}") == 0
    Path("native.yaml").write_text(capsys.readouterr().out)
    assert (
        api.open_config(["native.yaml"], [], None)[0].model_dump(mode="json") == checked["config"]
    )


@pytest.mark.skipif(not REAL.is_dir(), reason="pOps' own files are not beside the checkout")
def test_the_real_files_convert(capsys):
    for path in REAL.glob("*/*.yaml"):
        converts(path, capsys)


@pytest.mark.parametrize("name", ["texturing", "union", "instruct", "clothes"])
def test_training_files_convert_and_run(name, capsys):
    converts(path := SAMPLES / f"train/{name}.yaml", capsys)
    data, pictures = layout(name.replace("ing", "e"), "data", 3), plain("pictures", 2)
    flags = [f"--dataset_path={data}", f"--pretrained_prior_path={kandinsky()}", "--img_size", 32]
    flags += [f"--val_dataset_path={pictures}", f"--textures_dir={pictures}", "--n_val_images=1"]
    flags += ["--max_train_steps=2", "--train_batch_size=2", "--use_ema=True"]
    assert cli("train", "--config_path", path, *flags, "task.sampling.steps=2") == 0
    run = f"runs/{name}"
    assert info(run)["last_step"] == 2 and "nearest target" in Path(run, "report.html").read_text()


@pytest.mark.parametrize("name", ["texturing", "scene", "instruct"])
def test_inference_files_convert_and_run(name, capsys):
    converts(path := SAMPLES / f"infer/{name}.yaml", capsys)
    learned = {k: v for k, v in peer_prior(7).state_dict().items() if not k.startswith("clip_")}
    Path(f"published/models/{name}").mkdir(parents=True)
    torch.save(learned, f"published/models/{name}/learned_prior.pth")
    for folder in ("objects", "textures", "backgrounds"):
        plain(f"pictures/{folder}", 1)
    flags = ["--prior_repo=published", f"--kandinsky_prior_repo={kandinsky()}", "--unet_seeds=[5]"]
    flags += [f"--kandinsky_decoder_repo={decoder()}", "decoders.0.size=8", "decoders.0.steps=1"]
    assert cli("predict", f"--config_path={path}", *flags, "steps=2") == 0
    out, count = Path(f"results/{name}"), 3 if name == "instruct" else 1
    assert [len([*out.glob(f"*.{end}")]) for end in ("jpg", "pth", "png")] == [
        count,
        2 * count,
        2 * count,
    ]
    assert len([*out.glob("*_s_42_cfg_2.0_img_emb.pth")]) == count


def test_every_training_field_is_honoured_or_noted(caplog, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    path = written(
        **{
            "mode": "scene",
            "dataset_path": ["x", "y"],
            "val_dataset_path": "v",
            "textures_dir": "t",
        },
        **{
            "backgrounds_dir": "b",
            "randoms_dir": "r",
            "output_dir": "o",
            "img_size": 64,
            "seed": 3,
        },
        **{"train_batch_size": 3, "gradient_accumulation_steps": 5, "num_workers": 1, "lr": 2e-5},
        **{"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_weight_decay": 0.1, "adam_epsilon": 1e-6},
        **{"use_8bit_adam": True, "allow_tf32": True, "max_train_steps": 90, "max_grad_norm": 2},
        **{
            "mixed_precision": "bf16",
            "log_image_frequency": 1,
            "log_validation": 7,
            "use_ema": True,
        },
        **{
            "n_val_images": 2,
            "checkpointing_steps": 9,
            "resume_from_path": "w.pth",
            "device": "cuda:0",
        },
        **{
            "resume_from_step": 20,
            "pretrained_prior_path": "o/p",
            "pretrained_image_encoder": "o/i",
        },
        **{"image_processor_path": "o/r", "text_encoder_path": "o/t", "tokenizer_path": "o/k"},
        **{
            "training_mode": "4_layers",
            "lora_rank": None,
            "clip_strength": 5,
            "report_to": "wandb",
        },
        **{
            "use_clip_loss": False,
            "lr_scheduler": "cosine",
            "scheduler_path": "s",
            "cache_root": "c",
        },
    )
    config = modelyard.load_config(path)
    task, train, optimizer = config.task, config.train, config.optimizer
    places = (
        *task.data.train,
        task.data.backgrounds,
        task.data.randoms,
        task.previews.a,
        task.previews.b,
    )
    assert "".join(Path(each).name for each in places) == "xybrvt"
    assert [value for _, value in task.encoder] == ["o/i", "o/r", "o/t", "o/k"]
    assert (task.model.name, Path(task.model.weights).name, task.tune) == (
        "o/p",
        "w.pth",
        "first:4",
    )
    assert (train.steps, train.batch_size, train.micro_batch_size, train.ema.decay) == (
        70,
        30,
        3,
        0.9999,
    )
    assert (optimizer.type, optimizer.lr, optimizer.betas) == ("adamw_8bit", 2e-5, (0.8, 0.9))
    assert (optimizer.eps, optimizer.weight_decay, optimizer.clip_norm) == (1e-6, 0.1, 2)
    assert (config.runtime.precision, config.runtime.tf32, config.runtime.workers) == (
        "bf16",
        True,
        1,
    )
    assert (config.seed, config.evaluation.every, config.checkpoint.every) == (3, 7, 9)
    assert (config.schedule.type, config.tracking.to) == ("cosine", ())
    for key in ("clip_strength", "report_to", "use_clip_loss", "device"):
        assert key in caplog.text
    other = modelyard.load_config(path, ["--device=cuda:3", "--log_image_frequency=40"])
    assert (other.runtime.device, other.task.previews.every) == ("cuda:3", 40)
    assert modelyard.load_config(path, ["--lora_rank=4"]).task.tune == "lora:4"


def test_defaults_are_pops_own():
    config = api.open_config([], ["--mode=union"], None)[0]
    assert (config.train.steps, config.train.batch_size, config.optimizer.lr) == (10**6, 1, 1e-5)
    assert (config.schedule.type, config.schedule.warmup) == ("constant", 0)
    assert (config.optimizer.weight_decay, config.optimizer.clip_norm) == (0, 1)


def test_inference_filters_drops_and_decoders():
    torch.save(peer_prior(7).state_dict(), "learned.pth")
    plain("things", 4)
    fields = {
        "prior_path": "learned.pth",
        "kandinsky_prior_repo": str(kandinsky()),
        "dir_a": "things",
    }
    fields |= {"name_filter_a": ["_x_", "_z_"], "file_exts_a": [".jpg"], "input_a_name": "thing"}
    fields |= {"dir_b": "unused", "drop_condition_b": True, "prior_seeds": [1], "vis_mean": True}
    path = written(**fields, output_dir_name="out", use_ipadapter=True, use_depth=True)
    decoders = api.open_config([path], [], None)[0].decoders
    assert [(bool(d.ip_adapter), bool(d.controlnet)) for d in decoders] == [(0, 0), (1, 0), (1, 1)]
    assert cli("predict", path, "decoders=[]", "gallery=things", "steps=2") == 0
    assert sorted(each.stem for each in Path("out").glob("*.jpg")) == ["tea_pot_x_0", "tea_pot_z_2"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max_train_step=3", "Did you mean max_train_steps"),
        ("--training_mode=half", "full or a form such as 4_layers"),
        ("--mode=paint", "mode: expected 'texture'"),
        ("--lr=fast", "lr: expected a valid number"),
    ],
)
def test_bad_fields_are_named(flag, message):
    with pytest.raises(InputError, match=message):
        modelyard.load_config(written(mode="texture", dataset_path="x"), [flag])
