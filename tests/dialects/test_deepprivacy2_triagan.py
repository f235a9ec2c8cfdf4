"""TriA-GAN's training configs: its generator, its discriminator, and stages that grow."""

import json
import math
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from gan_helpers import fdh
from gan_reference import REFERENCE, needs_reference
from runs_helpers import info, weights

import modelyard
from modelyard import InputError
from modelyard.cli.main import modelyard as cli
from modelyard.tasks.inpaint.growing import starting_tensors
from modelyard.tasks.inpaint.model.networks import Gan

pytestmark = pytest.mark.usefixtures("here")
SAMPLES = Path(__file__).with_name("samples") / "deepprivacy2/configs/people"
PUBLISHED = REFERENCE / "published"


def test_a_stage_is_translated():
    config = modelyard.load_config(SAMPLES / "stage_32.py")
    generator, loss = config.task.generator, config.task.loss
    assert (generator.type, generator.width, generator.max_multiplier) == ("triagan", 2, 2)
    assert generator.keypoints == tuple(range(17)) and generator.limbs and generator.outline
    assert (loss.adversarial, loss.r1.weight, loss.drift) == ("masked_hinge", 0, 0)
    projected = config.task.discriminator.projected
    assert [(each.name, each.size) for each in projected.backbones] == [
        ("vit_base_patch16_224.dino", (96, 48)),
        ("resnet50_clip.openai", None),
    ]
    assert (projected.augment, projected.blur.images, projected.blur.sigma) == (("color",), 900, 2)
    assert config.init_from == str(Path("outputs/people/stage_16").absolute())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generator.dim_mults=[1,4,4]", "widths must double"),
        ("generator.norm_enc=false", "every block is normalised"),
        ("generator.style_net.w_dim=3", "differs from generator.w_dim"),
        ("generator.latent_space=W", "latent_space: unknown key"),
        ("discriminator.patch=false", "score patches"),
        ("discriminator.diffaug_policy=[translate]", "diffaug_policy: expected"),
        ("loss_fnc.loss_type=logistic", "loss_type: expected"),
        ("train.discriminator_init_cfg=a.py", "only a generator is grown"),
    ],
)
def test_what_cannot_be_translated_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        modelyard.load_config(SAMPLES / "stage_32.py", [override])


def test_a_stage_trains_and_the_next_grows_from_it(monkeypatch, caplog):
    fdh(Path("sets/fdh"), size=(32, 16))
    monkeypatch.setenv("BASE_DATASET_DIR", "sets")
    small = "{backbones: [{name: test_resnet, pretrained: false}], width: 2, head_width: 2}"
    overrides = [f"task.discriminator.projected={small}", "task.metrics.during=[]"]
    for stage in ("stage_16.py", "stage_32.py"):
        ended = CliRunner().invoke(cli, ["train", str(SAMPLES / stage), *overrides])
        assert ended.exit_code == 0, ended.exception
    first, second = (weights(f"outputs/people/stage_{side}") for side in (16, 32))
    assert "generator.stem.weight" in caplog.text  # The new level is narrower.
    name = "generator.middle.0.first.weight"
    torch.testing.assert_close(first[name], second[name], atol=0.02, rtol=0)
    assert not first[name].equal(second[name])


def test_a_run_of_the_last_release_keeps_its_minibatch_groups(monkeypatch, caplog):
    fdh(Path("data/fdh"), size=(32, 16))
    monkeypatch.delenv("BASE_DATASET_DIR", raising=False)
    narrow = ["data.imsize=[32,16]", "generator.cnum=2", "discriminator.cnum=2"]
    narrow += ["train.batch_size=4", "train.max_images_to_train=4", "task.metrics.during=[]"]
    modelyard.train(SAMPLES / "small.py", "run", narrow)
    newer, saved = ("strided_groups", "round_keypoints", "times_size"), Path("run/config.yaml")
    lines = saved.read_text().splitlines()
    saved.write_text("\n".join(line for line in lines if not line.strip().startswith(newer)))
    Path("run/run.json").write_text(json.dumps(info("run") | {"given": None}))
    modelyard.train(SAMPLES / "small.py", "run", narrow)
    assert "task.discriminator.strided_groups: False" in caplog.text


def shapes_of(arguments):
    """The generator that these arguments of DeepPrivacy2's translate to, without its numbers."""

    def call(named):
        values = {k: call(v) if isinstance(v, dict) else repr(v) for k, v in named.items()}
        kind = values.pop("class").strip("'")
        return f"L(dp2.{kind})({', '.join(f'{k}={v}' for k, v in values.items())})"

    header = "import dp2\nfrom tops.config import LazyCall as L\n"
    sections = f"data = dict(imsize={arguments['imsize']})\ngenerator = {call(arguments)}"
    Path("config.py").write_text(header + sections)
    section = modelyard.load_config("config.py").task.generator
    card = {"size": arguments["imsize"], "embed_map": [1, 16] if section.embedding else None}
    with torch.device("meta"):
        return Gan(card | {"generator": section.model_dump()}, discriminator=False)


@needs_reference
def test_the_published_generators_have_their_parameters():
    files = sorted(PUBLISHED.glob("fd*.json"))
    assert len(files) == 7
    for published in (json.loads(file.read_text()) for file in files):
        found = shapes_of(published["arguments"]).parameters()
        assert sum(math.prod(each.shape) for each in found) == published["parameters"]


@needs_reference
def test_the_published_stages_leave_out_the_tensors_that_the_original_does():
    arguments = json.loads((PUBLISHED / "fdh288_triagan.json").read_text())["arguments"]
    earlier = None
    for stage in json.loads((PUBLISHED / "triagan_training.json").read_text())["stages"][:5]:
        model = shapes_of(arguments | {key: stage[key] for key in ("imsize", "dim", "dim_mults")})
        assert sum(each.numel() for each in model.parameters()) == stage["parameters"]
        own = model.state_dict()
        if earlier:
            taken = starting_tensors(own, earlier)
            left_out = [name for name, each in earlier.items() if taken[name] is not each]
            assert len(left_out) == len(stage["tensors_dropped_for_shape"])
        earlier = own
