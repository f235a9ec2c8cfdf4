"""The `task` section of an operator, and the job that composes trained ones."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from modelyard.config.interval import Interval
from modelyard.config.job import JobConfig
from modelyard.config.paths import Location, NameOrPath
from modelyard.config.section import Section
from modelyard.config.spellings import one_or_more, respell
from modelyard.data.config import GroupKeys
from modelyard.engine.config import Config, Device, Name, TaskConfig

KANDINSKY_PRIOR = "kandinsky-community/kandinsky-2-2-prior"
KANDINSKY_DECODER = "kandinsky-community/kandinsky-2-2-decoder"
SIGLIP = "google/siglip-base-patch16-224"
NEW = "new"

Mode = Literal["texture", "scene", "union", "instruct", "clothes", "table"]
Steps = Annotated[int, Field(ge=1, le=1000)]
Seeds = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1), one_or_more(NonNegativeInt)]


class OperatorDataConfig(GroupKeys):
    """Where the examples are. A location alone is `train`."""

    shorthand = "train"

    train: Annotated[tuple[Location, ...], Field(min_length=1), one_or_more(str)]
    """A folder in the mode's layout, a table, or a folder with such train, val and test splits.
    Several locations are sampled equally. Each may be a zip file, or hf://datasets/OWNER/NAME."""
    val: Location | None = None
    """Validation data, used instead of any found under `train`."""
    test: Location | None = None
    """Test data, scored once at the end, used instead of any found under `train`."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of the objects or groups to hold out, 100 at most, when there is no validation
    data."""
    backgrounds: Location | None = None
    """For scene: images that the object is pasted on half of the time, instead of on white."""
    randoms: Location | None = None
    """For texture, scene and union: plain images that are mixed in as unconditional examples."""
    on_error: Literal["skip", "fail"] = "fail"
    """Whether a bad example is left out or stops the run."""


class EncoderConfig(Section):
    """The frozen CLIP or SigLIP model. A word alone is its name."""

    shorthand = "name"

    name: NameOrPath = "auto"
    """A model, or a repository with an image_encoder folder. `auto` is a pretrained prior's own,
    and SigLIP-base for a new one."""
    processor: NameOrPath | None = None
    """Where the image processor is, if not with the encoder."""
    text: NameOrPath | None = None
    """Where the text encoder is, if not with the encoder."""
    tokenizer: NameOrPath | None = None
    """Where the tokenizer is, if not with the text encoder."""


class PriorConfig(Section):
    """The diffusion prior. A word alone is its name."""

    shorthand = "name"

    name: NameOrPath = NEW
    """`new`, or a repository or folder with a prior in the layout of Kandinsky 2.2."""
    weights: Location | None = None
    """A learned_prior.pth of pOps, loaded strictly over the named prior."""
    layers: PositiveInt | None = None
    """The blocks of a new prior; 2 if left out."""
    width: PositiveInt | None = None
    """The width of a new prior's tokens; 128 if left out."""
    heads: PositiveInt | None = None
    """The attention heads of a new prior; 4 if left out."""
    shortcut: bool | None = None
    """Start a new prior from a linear map that is fitted to the data, and learn the
    residual. On if left out. pOps cannot load such a prior."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key in ("layers", "width", "heads", "shortcut"):
            if getattr(self, key) is not None and self.name != NEW:
                raise ValueError(f"{key} belongs to a new prior; {self.name} has its own")
        if self.weights and self.name == NEW:
            raise ValueError("weights lack the statistics, so name the prior they were tuned from")
        if (self.width or 128) % (2 * (self.heads or 4)):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class SamplingConfig(Section):
    """The sampling settings of validation, which are also the defaults of `predict`."""

    steps: Steps = 25
    """Denoising steps. 1 gives the mean of all results instead of one of them."""
    guidance: NonNegativeFloat | Literal["auto"] = "auto"
    """The classifier-free guidance scale. `auto` is 8 for a pretrained prior
    in texture and union mode, otherwise 1."""
    emphasis: dict[Name, NonNegativeFloat] = Field(default_factory=dict)
    """A guidance scale for single inputs by name, such as `{object: 2}`. A scale above 1
    strengthens that input."""


class DecoderConfig(Section):
    """A diffusers pipeline that renders embeddings. A word alone is its name."""

    shorthand = "name"

    name: NameOrPath
    """A Kandinsky 2.2 decoder, or with `ip_adapter` a Stable Diffusion pipeline."""
    ip_adapter: NameOrPath | None = None
    """The IP-Adapter's weights: a file, or OWNER/REPOSITORY/PATH."""
    controlnet: NameOrPath | None = None
    """With `ip_adapter`: a depth ControlNet, which keeps the shape of the first input."""
    depth: NameOrPath = "Intel/dpt-hybrid-midas"
    """The model that estimates depth for `controlnet`."""
    size: Annotated[int, Field(ge=8, multiple_of=8)] = 512
    """The side of the images."""
    steps: PositiveInt = 50
    """The decoder's denoising steps."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.controlnet and not self.ip_adapter:
            raise ValueError("controlnet needs an ip_adapter")
        return self


class PreviewConfig(Section):
    """The report's sheets. A number alone is `count`."""

    shorthand = "count"

    former_defaults: ClassVar = {"every": None}

    count: NonNegativeInt = 6
    """The number of sheets at each evaluation."""
    every: Interval | None = None
    """At this interval, also score up to 64 training examples, as the set `train_sample`, and show
    one of them."""
    size: Annotated[int, Field(ge=16)] = 128
    """The side of a sheet's tiles."""
    a: Location | None = None
    """Images to use as first inputs, instead of validation examples."""
    b: Location | None = None
    """Images to use as second inputs. By default those of `a` are paired with each other."""
    decoder: DecoderConfig | None = None
    """Render the results. Without it, each is shown as its nearest validation target."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.b and not self.a:
            raise ValueError("b needs a")
        return self


class OperatorConfig(TaskConfig):
    """A diffusion prior that maps several image or text embeddings to one."""

    data_keys = tuple(
        f"data.{key}" for key in ("train", "val", "test", "backgrounds", "randoms", "on_error")
    )

    _newly_translated = ("task.previews.every", "task.previews.size")

    type: Literal["operator"] = "operator"
    """The task."""
    mode: Mode = "table"
    """The layout of the data, and with it the operator's inputs."""
    data: OperatorDataConfig
    """The examples. A location alone is `train`."""
    encoder: EncoderConfig = EncoderConfig()
    model: PriorConfig = PriorConfig()
    tune: Annotated[str, Field(pattern=r"^(full|(first|lora):[1-9]\d*)$")] = "full"
    """What is trained: the `full` prior, its `first:N` blocks with the input projections, or
    `lora:RANK` adapters."""
    views: PositiveInt | None = None
    """Make this many versions of each randomly cut or placed input, and encode all images before
    step 1. If it is not set, every version is new, and the encoder runs at each step."""
    condition_dropout: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """The chance that a sample's conditions are dropped, which guidance and `drop` rely on."""
    condition_noise: NonNegativeFloat = 0
    """Noise on the image conditions in training, in standard deviations of the embeddings."""
    text_weight: NonNegativeFloat = 10
    """The weight of the text loss, for examples with a goal text."""
    adjectives: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """For instruct: instructions whose goal is `A rusty NAME`, instead of the built-in ones."""
    styles: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """For instruct: instructions whose goal is `A sketch of a NAME`, likewise."""
    sampling: SamplingConfig = SamplingConfig()
    previews: PreviewConfig = PreviewConfig()

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key, value, modes in (
            ("data.backgrounds", self.data.backgrounds, ["scene"]),
            ("data.randoms", self.data.randoms, ["texture", "scene", "union"]),
            ("data.group_column", self.data.group_column, ["table"]),
            ("adjectives", self.adjectives, ["instruct"]),
            ("styles", self.styles, ["instruct"]),
            ("previews.a", self.previews.a, ["texture", "scene", "union", "instruct"]),
            ("previews.b", self.previews.b, ["texture", "scene", "union"]),
        ):
            if value and self.mode not in modes:
                raise ValueError(f"{key} belongs to the mode {' or '.join(modes)}")
        return self

    def usual(self, config: Config[Any]) -> Mapping[str, Any]:
        return {"evaluation.every": 500}  # an epoch can be a few steps


class OperatorSourceConfig(Section):
    """A trained operator. A path alone is `path`."""

    shorthand = "path"

    path: NameOrPath
    """A run, an export, or a learned_prior.pth of pOps."""
    repo: NameOrPath | None = None
    """A Hub repository or a folder that holds `path`. It is not used if `path` is a local file."""
    base: NameOrPath = KANDINSKY_PRIOR
    """For a learned_prior.pth: the prior that it was tuned from, with its encoders."""
    mode: Literal["texture", "scene", "union", "instruct", "clothes"] | None = None
    """The mode of a learned_prior.pth, which does not record it. By default it is the operator's
    name, if that is a mode. Otherwise the operator takes two images."""


PUBLISHED_REPOSITORY = "pOpsPaper/operators"
PUBLISHED = {
    "texture": "models/texturing/learned_prior.pth",
    **{name: f"models/{name}/learned_prior.pth" for name in ("scene", "union", "instruct")},
}
"""pOps' operators on the Hugging Face Hub, by their names in a tree."""


class InputConfig(Section):
    """The values that a word of the tree takes in turn. A path alone is `path`."""

    shorthand = "path"

    path: Location | None = None
    """An image, a saved embedding, or a folder of them."""
    texts: Annotated[tuple[str, ...], Field(min_length=1)] | Literal["adjectives"] | None = None
    """Instructions instead, or `adjectives` for the built-in ones."""
    suffixes: tuple[str, ...] = ()
    """Take only the folder's files with these endings."""
    contains: tuple[str, ...] = ()
    """Take only the files whose stem has one of these in it."""
    drop: bool = False
    """Let the operator invent this input."""
    caption: str | None = None
    """Its title on the sheets."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.path and self.texts) or not (self.path or self.texts or self.drop):
            raise ValueError("give either a path or texts")
        return self


class ComposeJob(JobConfig):
    """Run a tree of trained operators."""

    command = "modelyard predict FILE"

    job: Literal["compose"] = "compose"
    """What to do."""
    tree: str
    """An expression such as `scene(texture(a.jpg, b.jpg), c.jpg)`."""
    operators: dict[Name, OperatorSourceConfig] = Field(default_factory=dict)
    """The operators by the names that the tree uses. Unless they are given here, `texture`,
    `scene`, `union` and `instruct` are pOps' published ones."""
    inputs: dict[Name, InputConfig] = Field(default_factory=dict)
    """Values for words of the tree. Every combination is run."""
    seeds: Seeds = (0,)
    """The sampling seeds. Each gives a different result."""
    seed: NonNegativeInt | None = Field(None, exclude=True)
    """One seed, under the same key as in runs and other jobs. It is saved as `seeds`."""
    guidance: Annotated[tuple[NonNegativeFloat, ...], one_or_more(NonNegativeFloat)] = ()
    """Guidance scales for the outermost operator, each run with each seed. By default its own."""
    steps: Steps | None = None
    """Denoising steps. By default each operator's own."""
    gallery: Location | None = None
    """A folder whose nearest images are shown for each result."""
    decoders: Annotated[tuple[DecoderConfig, ...], one_or_more(DecoderConfig)] = ()
    """Pipelines that render each result. If this and `gallery` are left out, and there is a `to`,
    Kandinsky 2.2's decoder renders the results of operators on its encoder."""
    decoder_seeds: Seeds = (0,)
    """The decoders' seeds. Each gives a different rendering."""
    show_mean: bool = False
    """Also show the mean of the outermost operator's image inputs."""
    embedding_format: Literal["safetensors", "pth"] = "safetensors"
    """How results are saved. Only safetensors records the encoder."""
    to: Location | None = None
    """The folder for embeddings, images and sheets."""
    device: Device = "auto"
    """Where the models run. `auto` is the first of cuda, mps and cpu that is present."""

    @model_validator(mode="after")
    def _seed_is_listed(self, info: ValidationInfo) -> Self:
        if self.seed is not None:
            respell(self, "seed", {"seeds": (self.seed,)}, info)
        return self
