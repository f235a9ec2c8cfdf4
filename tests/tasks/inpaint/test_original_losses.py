"""Logits, losses and gradients, against those that DeepPrivacy2's own code gave."""

import json
import re
from collections import OrderedDict

import pytest
import torch
from gan_reference import REFERENCE, needs_reference
from safetensors.torch import load_file

import modelyard
from modelyard.tasks.inpaint.model.augment import blur
from modelyard.tasks.inpaint.model.networks import Gan
from modelyard.tasks.inpaint.model.projected import hole_cells
from modelyard.tasks.inpaint.objective import Objective, hinge, masked_hinge

TINY = REFERENCE / "tiny"
pytestmark = needs_reference

CONFIG = """\
from tops.config import LazyCall as L
from dp2.discriminator import SG2Discriminator
from dp2.generator.stylegan_unet import StyleGANUnet
from dp2.loss import StyleGAN2Loss

data = dict(imsize=(36, 20))
"""
NAMES = {
    r"from_rgb\.conv(\d)": r"stem.\1", "from_rgb": "stem", "^layers": "blocks",
    r"output_layer\.conv": "mix", r"output_layer\.fc": "hidden", r"output_layer\.out": "score",
    "style_net": "mapping", "conv0|fc0": "first", "conv1|fc1": "second",
    "affine_beta": "shift", "affine": "scale",
    r"unet_block(\d)": lambda match: f"bridges.{int(match[1]) - 1}",
}  # fmt: skip


def renamed(tensors, prefix=""):
    found = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix) and not name.endswith(("resample_filter", "w_avg")):
            name = name.removeprefix(prefix)
            for old, new in NAMES.items():
                name = re.sub(old, new, name)
            found[name] = tensor
    return found


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, check_stride=False)


@pytest.fixture
def original(tmp_path):
    """Our objective for the reference's config and weights, its batch, and its results."""
    stated = json.loads((TINY / "training.json").read_text())
    calls = {"generator": "generator", "discriminator": "discriminator", "loss_fnc": "loss"}
    lines = [f"{k} = L({stated[v].pop('class')})(**{stated[v]})" for k, v in calls.items()]
    (path := tmp_path / "config.py").write_text(CONFIG + "\n".join(lines))
    expected = load_file(TINY / "training.safetensors") | stated["values"]
    with torch.serialization.safe_globals([(OrderedDict, "easydict.EasyDict")]):
        checkpoint = torch.load(TINY / "training.ckpt", weights_only=True)

    def make(*overrides):
        config = modelyard.load_config(path, overrides)
        model = Gan({"size": [36, 20], "embed_map": None, **config.task.model_dump()})
        for name, network in model.named_children():
            network.load_state_dict(renamed(checkpoint[name]))
        return Objective(config, model)

    batch = {"image": expected["img_uint8"], "mask": expected["mask"] > 0, "weight": torch.ones(8)}
    return make, batch | {"z": torch.stack([expected["z_d"], expected["z_g"]], 1)}, expected


def total(update, batch):
    return sum(
        loss / count * (term.weight[name] if isinstance(term.weight, dict) else term.weight)
        for term in update.terms
        for name, (loss, count) in term.loss(batch).items()
    )


def test_the_logits_need_the_originals_minibatch_groups(original):
    make, batch, expected = original

    def logits(model):
        return model.discriminator(model.inputs(batch), expected["img"], expected["fake_d"])[0]

    wanted = torch.cat([expected["logits_real"], expected["logits_fake_d"]], 1).T
    close(logits(make().model), wanted)
    neighbours = make("task.discriminator.strided_groups=false").model
    assert (logits(neighbours) - wanted).abs().max() > 1e-3


def test_a_step_has_the_originals_losses_and_gradients(original):
    make, batch, expected = original
    objective = make()
    close(total(objective.plan(1)[0], batch).item(), expected["d_step_without_r1"]["total"])
    steps = [("d_step_with_r1", "grad_d_with_r1."), ("g_step", "grad_g.")]
    for update, (step, prefix) in zip(objective.plan(0), steps, strict=True):
        parameters = dict(getattr(objective.model, update.optimizer).named_parameters())
        loss = total(update, batch)
        close(loss.item(), expected[step]["total"])
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        close(dict(zip(parameters, gradients, strict=True)), renamed(expected, prefix))


@pytest.mark.parametrize(
    ("switches", "name"),
    [([], ""), (["mask_out"], "_mask_out"), (["mask_out", "mask_out_scale"], "_mask_out_scale")],
)
def test_r1_has_the_originals_scale(original, switches, name):
    make, batch, expected = original
    objective = make(*(f"loss_fnc.r1_opts.{switch}=true" for switch in switches))
    penalties = [objective.r1(batch | {"weight": one})["r1"][0] for one in torch.eye(8)]
    close(torch.stack(penalties), expected[f"r1_per_sample{name}"])


def test_the_hinge_losses_and_the_blur_are_triagans():
    tensors = load_file(TINY / "triagan_losses.safetensors")
    values = json.loads((TINY / "triagan_losses.json").read_text())["values"]
    plain = masked = 0
    for backbone in range(2):
        heads = {
            kind: [tensors[f"logits_{kind}.{backbone}.{head}"] for head in range(4)]
            for kind in ("real", "fake")
        }
        real, fake = (torch.cat([x.flatten(1) for x in each], 1) for each in heads.values())
        hole = hole_cells(tensors["mask"] > 0, [x.shape[2:] for x in heads["real"]])
        plain += hinge(real, fake).mean().item()
        masked += masked_hinge(real, fake, hole, hole.sum(1).mean().item()).mean().item()
    close([plain, masked], [values["hinge"]["d_total"], values["masked-hinge"]["d_total"]])
    for sigma in (1, 4):
        close(blur(tensors["img"], sigma), tensors[f"blurred_sigma{sigma}"])
