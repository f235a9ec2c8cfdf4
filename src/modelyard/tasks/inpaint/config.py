"""The `task` section of an inpainting GAN. Sizes are [height, width]."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from modelyard.config.paths import Location, NameOrPath
from modelyard.config.section import Section
from modelyard.config.spellings import respell
from modelyard.data.config import Images, PathGroupKeys
from modelyard.engine.config import Config, TaskConfig
from modelyard.tasks.inpaint.model.discriminator_config import DiscriminatorConfig
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.vision.config import Pixels, Probability

STYLEGAN_AVERAGE: dict[str, Any] = {
    "decay": 0.5 ** (1 / 312.5),  # a half-life of 10,000 images in batches of 32
    "ramp": 0.05,
    "modules": ["generator"],
    "buffers": "copy",
}

PROJECTED_LOSS = {"task.loss.adversarial": "hinge", "task.loss.r1.weight": 0, "task.loss.drift": 0}

MetricName = Literal[
    "fid", "kid", "fid_clip", "lpips", "lpips_diversity", "ppl",
    "fd_dinov2", "kid_dinov2", "distance_dinov2", "diversity_dinov2", "ppl_dinov2",
    "fd_siglip", "kid_siglip", "distance_siglip", "diversity_siglip", "ppl_siglip",
]  # fmt: skip


Size = Annotated[
    tuple[Pixels, Pixels] | Literal["auto"],
    BeforeValidator(
        lambda value: (value, value) if isinstance(value, int) else value,
        json_schema_input_type=Pixels | tuple[Pixels, Pixels] | Literal["auto"],
    ),
]


class CropDataConfig(PathGroupKeys):
    """Crops of people, each with the hole to repaint. A location alone is `train`."""

    shorthand = "train"

    train: Images
    """FDH or FDF shards, an FDF folder, a folder with `images` and `masks`, or a folder that
    holds `train` and `val` of any of these. It may be a zip file or on the Hub."""
    val: Images | None = None
    """Validation data, used instead of any found under `train`."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of the crops, or of their groups, to hold out when there is no validation data.
    0 holds none out."""
    on_error: Literal["skip", "fail"] = "skip"
    """Whether an unreadable sample is skipped or stops the run."""
    hflip: Probability = 0.5
    """The chance that a training sample is mirrored, with its keypoints and vertices."""
    boxes: Probability = 0
    """The chance that a training sample's hole is widened to its bounding box. With 0, the
    generator does badly wherever the anonymiser has only a box, as in crowds and in video."""
    embed_map: Location | None = None
    """The surface embedding of each vertex. By default `embed_map.torch` near the shards."""
    symmetry: Location | None = None
    """Each vertex's mirror image on the other side of the body: DensePose's .pkl, or a .npy file.
    By default `symmetry_smpl_27554.pkl` beside `embed_map`. Without it, vertices cannot be
    flipped."""
    stored_condition: bool = False
    """Read the generator's input from each sample's `condition.png`, as low-resolution copies of
    FDH need, instead of masking the image."""
    train_keypoints: Location | None = None
    """A JSON file from sample key to 17x3 keypoints, used instead of those in the shards."""
    val_keypoints: Location | None = None
    """The same for the validation data."""


class FlipConfig(Section):
    """Random changes to training crops."""

    hflip: Probability = 0.5
    """The chance of a left-right flip, of the keypoints and vertices too."""


class R1Config(Section):
    """The penalty on the discriminator's gradient at real images. A number alone is `weight`."""

    shorthand = "weight"

    former_defaults: ClassVar = {"times_size": False}

    weight: NonNegativeFloat = 5
    """The penalty is half this times the squared norm of the gradient. 0 turns it off."""
    every: PositiveInt = 16
    """Compute the penalty once in this many steps, with its weight scaled to match."""
    hole_only: bool = False
    """Penalise the gradient in the hole only."""
    per_pixel: bool = False
    """With `hole_only`, divide by the number of pixels in the hole."""
    times_size: bool = False
    """With `per_pixel`, multiply by 3 x height x width, as DeepPrivacy2's `mask_out_scale` does."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.per_pixel and not self.hole_only:
            raise ValueError("per_pixel needs hole_only")
        if self.times_size and not self.per_pixel:
            raise ValueError("times_size needs per_pixel")
        return self


class LossConfig(Section):
    """The adversarial loss, and what is added to it."""

    former_defaults: ClassVar = {"adversarial": "logistic"}

    adversarial: Literal["logistic", "hinge", "masked_hinge"] = "logistic"
    """With `masked_hinge`, the patches of a repainting outside the hole count as real. A projected
    discriminator's defaults are `hinge`, no R1 and no drift."""
    r1: R1Config = R1Config()
    """The gradient penalty. A number alone is its weight."""
    drift: NonNegativeFloat = 0.001
    """The weight of the squared score of real images, in the discriminator's loss."""
    reconstruction: NonNegativeFloat = 0
    """The weight of the mean absolute error in the hole, in the generator's loss. It stabilises
    short runs, but reduces diversity."""
    feature_matching: NonNegativeFloat = 0
    """The weight of the mean absolute difference between the discriminator's features of a real
    image and of its repainting, in the generator's loss."""


class NetworksConfig(Section):
    """Where the networks behind the metrics come from. Each is loaded only if a metric uses it."""

    inception: Location | None = None
    """A copy of torch-fidelity's Inception weights, for `fid` and `kid`. By default they are
    downloaded from that project's releases."""
    clip: NameOrPath = "openai/clip-vit-base-patch32"
    """A hub id or folder, for `fid_clip`."""
    vgg: NameOrPath = "timm/vgg16.tv_in1k"
    """A hub id or folder of timm's VGG16, for `lpips`, `lpips_diversity` and `ppl`."""
    dinov2: NameOrPath = "facebook/dinov2-small"
    """A hub id or folder, for the metrics that end in `_dinov2`."""
    siglip: NameOrPath = "google/siglip-base-patch16-224"
    """A hub id or folder, for the metrics that end in `_siglip`."""


class MetricsConfig(Section):
    """How repainted validation images are scored. `hole_error` needs no network, and is always
    reported. `evaluation.limit` bounds the number of images."""

    during: tuple[MetricName, ...] = ("kid_dinov2", "diversity_dinov2")
    """Scored at each evaluation, as the set `val`. The first ranks the checkpoints."""
    final: tuple[MetricName, ...] = ()
    """Scored once on the final weights, in fp32, as the set `final`."""
    final_limit: PositiveInt | None = None
    """The number of images for `final`, if not `evaluation.limit`."""
    ppl_size: tuple[Pixels, Pixels] | None = None
    """Smaller images are upscaled to this size before their path length is measured."""
    networks: NetworksConfig = NetworksConfig()


class InpaintConfig(TaskConfig):
    """A generator that repaints people without seeing them."""

    data_keys = (
        "data.train", "data.val", "data.on_error", "data.embed_map", "data.symmetry",
        "data.train_keypoints", "data.val_keypoints",
    )  # fmt: skip
    _newly_translated = (
        *("task.generator.round_keypoints", "task.discriminator.strided_groups"),
        "task.loss.r1.times_size",
    )

    type: Literal["anonymize"] = "anonymize"
    """The task."""
    data: CropDataConfig
    """The crops. A location alone is `train`."""
    augment: FlipConfig | None = Field(None, exclude=True)
    """Flips, under the same key as in the other tasks. It is saved as `data.hflip`."""
    image_size: Size = "auto"
    """The size that crops are resized to. One number is a square. `auto` is the size of the first
    training crop."""
    subject: Literal["bodies", "faces", "auto"] = "auto"
    """What the crops show, which tells the anonymiser how to cut them. `auto` is faces if the
    holes are given as boxes."""
    generator: GeneratorConfig = GeneratorConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    metrics: MetricsConfig = MetricsConfig()

    @model_validator(mode="after")
    def _move_flips_to_data(self, info: ValidationInfo) -> Self:
        if self.augment:
            respell(self, "augment", {"data.hflip": self.augment.hflip}, info)
        elif "augment" in self.model_fields_set:  # As in the other tasks, null turns it off.
            respell(self, "augment", {"data.hflip": 0}, info)
        return self

    def usual(self, config: Config[Any]) -> Mapping[str, Any]:
        usual: dict[str, Any] = {
            "schedule": {"type": "constant", "warmup": 0},
            "train.ema": STYLEGAN_AVERAGE,
        }
        if self.discriminator.projected:
            usual |= PROJECTED_LOSS
        if average := config.train.ema:
            keys = [key for key in STYLEGAN_AVERAGE if key != "ramp" or average.warmup]
            usual |= {f"train.ema.{key}": STYLEGAN_AVERAGE[key] for key in keys}
        return usual
