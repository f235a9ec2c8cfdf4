"""What `modelyard anonymize` is asked to do."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationInfo, model_validator

from modelyard.anonymizer.generator_config import GenerateConfig
from modelyard.anonymizer.video_config import VideoConfig
from modelyard.config.job import JobConfig
from modelyard.config.paths import Location, NameOrPath
from modelyard.config.section import Section
from modelyard.config.spellings import one_or_more, respell
from modelyard.data.config import LABELS
from modelyard.engine.config import Device

Method = Literal["blur", "pixelate", "mask", "generate"]
Fill = Literal["grey", "black", "noise"]
Score = Annotated[float, Field(gt=0, le=1)]
Margin = Annotated[float, Field(ge=0, le=2)]
Shape = Literal["auto", "outline", "ellipse", "box"]


def plain_label(label: str) -> str:
    """So that `License_Plate` is `license plate`."""
    return " ".join(label.lower().replace("_", " ").replace("-", " ").split())


def key_of(subject: str) -> str:
    """The section that holds a subject's settings."""
    return subject if subject in ("bodies", "faces") else f"subjects.{subject}"


class SearchConfig(Section):
    """How one subject is found. A word alone is the detector."""

    shorthand = "detector"

    detector: NameOrPath
    """A hub id or folder of a transformers detection or instance-segmentation model, or a YuNet
    or CenterFace ONNX file."""
    threshold: Score
    """The lowest detection score that is redacted."""
    margin: Margin
    """The padding around a box or mask, as a fraction of the square root of the box's area."""
    size: Annotated[int, Field(ge=32, le=4096)] | Literal["auto"] = "auto"
    """The short side at which the detector sees an image. `auto` is the model's own, but video
    is not enlarged."""
    shape: Shape = "auto"
    """What is covered where the detector gives only a box. An `outline` comes from the `segmenter`.
    `auto` is an ellipse for faces, an outline for bodies and vehicles in photos, and else a box."""
    method: Method | None = None
    """Takes the place of the job's `method` for this subject."""

    def labels_of(self, subject: str, known: Collection[str]) -> set[str]:
        """The subject's labels, for a detector or file with those `known`. All are plain labels."""
        if isinstance(self, SubjectConfig) and self.labels:
            return set(map(plain_label, self.labels))
        labels = set(map(plain_label, (subject, *LABELS.get(subject, ()))))
        # Beside cups and bowls, as in COCO, a plate is a dish.
        return labels - {"plate"} if subject == "plates" and "bowl" in known else labels


class BodiesConfig(SearchConfig):
    """How whole people are found. A word alone is the detector."""

    detector: NameOrPath = "facebook/detr-resnet-50"
    """A hub id or folder of a transformers detection or instance-segmentation model."""
    threshold: Score = 0.3
    """The lowest detection score that is redacted."""
    margin: Margin = 0.02
    """The padding around a box or mask, as a fraction of the square root of the box's area."""


class FacesConfig(SearchConfig):
    """How faces are found. A word alone is the detector."""

    detector: NameOrPath = "opencv/face_detection_yunet"
    """A YuNet or CenterFace ONNX file or its folder, or a hub id or folder of a transformers
    model with a label `face`."""
    threshold: Score = 0.3
    """The lowest detection score that is redacted."""
    margin: Margin = 0.25
    """The padding around a box or mask, as a fraction of the square root of the box's area. With
    a `generator.faces.crop`, the default is 0."""
    sideways: bool | Literal["auto"] = "auto"
    """Also search the image rotated by 90, 180 and 270 degrees. `auto` is for photos only."""


class SubjectConfig(SearchConfig):
    """How a further subject is found. A word alone is the detector."""

    detector: NameOrPath = BodiesConfig.model_fields["detector"].default
    """A hub id or folder of a transformers detection or instance-segmentation model."""
    labels: Annotated[tuple[str, ...], one_or_more(str)] = ()
    """What the detector or `detections` calls it. By default the subject's name, and the usual
    labels of `vehicles` and `plates`."""
    threshold: Score = 0.3
    """The lowest detection score that is redacted."""
    margin: Margin = 0.05
    """The padding around a box or mask, as a fraction of the square root of the box's area."""


def _by_name(value: Any) -> Any:
    """Subjects may be listed by name alone."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return {name: {} for name in names}
    return (
        {k: {} if v is None else v for k, v in value.items()} if isinstance(value, dict) else value
    )


Subjects = Annotated[
    dict[str, SubjectConfig],
    BeforeValidator(
        _by_name, json_schema_input_type=dict[str, SubjectConfig | None] | list[str] | str
    ),
]


class CocoConfig(Section):
    """How `detections` is read, where the file itself does not say."""

    bodies: Annotated[tuple[str, ...], one_or_more(str)] = ()
    """Further categories that are people, such as `worker`."""
    faces: Annotated[tuple[str, ...], one_or_more(str)] = ()
    """Further categories that are faces."""
    images: Location | None = None
    """For a list of results: the COCO file that holds its images and categories."""
    match: Literal["path", "name"] = "path"
    """`name` also matches an input by its file name alone, if no other has it, and by the name
    that it had before Roboflow renamed it."""
    bbox: Literal["auto", "xywh", "xyxy", "cxcywh"] = "auto"
    """A box's numbers: a corner and the size, two corners, or the centre and the size. `auto` is
    COCO's `xywh` for four numbers in pixels. Detectron2's `bbox_mode` wins."""
    units: Literal["auto", "pixels", "fractions", "percent"] = "auto"
    """The units of boxes and polygons. `auto` is pixels, unless they look like another."""
    angle: Literal["degrees", "radians", "ignore"] | None = None
    """The unit of a box's fifth number, or of a `rotation`, `angle` or `theta` beside it. The cover
    includes the box rotated both ways about its centre. `ignore` is for a number beside the box
    that means something else, such as a head's pose."""
    orientation: Literal["auto", "upright", "stored"] = "auto"
    """For inputs that are stored rotated: whether coordinates are those of the upright image or of
    the stored pixels. `auto` is `upright`, unless the listed size contradicts it."""
    resized: bool = False
    """Stretch the coordinates from an image's listed size to the input's. This is wrong if the
    annotated copies were cropped, padded or flipped."""


class ReviewConfig(Section):
    """The second search, of the outputs, for the review page. A word alone is the detector."""

    shorthand = "detector"

    detector: Literal["auto"] | NameOrPath | None = Field("auto", union_mode="left_to_right")
    """A detector, given as for the other searches. `auto` is the face detector if only bodies are
    hidden, or if it is named beside `detections`. `null` is none."""
    subject: str = "faces"
    """What a detector that is named here looks for: `faces`, `bodies` or another subject."""
    threshold: Score = 0.3
    """The lowest score that is shown as a likely miss."""
    every: Annotated[float, Field(ge=0)] = 1.0
    """Seconds between the frames of a video that are searched."""

    @model_validator(mode="after")
    def _subject_has_detector(self) -> Self:
        if self.subject != "faces" and self.detector in ("auto", None):
            raise ValueError(f"name a detector that finds {self.subject}")
        return self


class AnonymizeJob(JobConfig):
    """Hide the people in an image, a video or a folder tree."""

    command = "modelyard anonymize INPUT --to OUT --config FILE"

    job: Literal["anonymize"] = "anonymize"
    """What to do."""
    input: Location | None = None
    """An image, a video or a folder."""
    output: Location | None = None
    """The folder to write into; for one input, also a file name with the same suffix."""
    to: Location | None = Field(None, exclude=True)
    """An alias of `output`, named like the --to flag."""
    target: Literal["bodies", "faces", "both", "none"] = "both"
    """What to hide of people. `both` also finds faces whose body is missed. If this is not set and
    the default face detector cannot be loaded, it is `bodies`, with a warning."""
    subjects: Subjects = Field(default_factory=dict)
    """What else to hide, by name: `vehicles`, `plates`, or any label of a detector."""
    method: Method | Literal["auto"] = "auto"
    """How to hide them. `auto` is `generate` if there are `runs`, and otherwise `blur`."""
    fill: Fill = "grey"
    """What `mask` paints, also over people too small for the generator."""
    bodies: BodiesConfig = BodiesConfig()
    """How whole people are found."""
    faces: FacesConfig = FacesConfig()
    """How faces are found."""
    detections: Location | None = None
    """A COCO JSON file to use in place of the detectors."""
    corrections: Location | None = None
    """A file saved from the review page, which is applied on top of the detections."""
    coco: CocoConfig = CocoConfig()
    """How `detections` is read, where the file itself does not say."""
    tile: Annotated[int, Field(ge=64)] | None = 1280
    """The side of a tile, in pixels. An image over 1.5 times as long is also searched tile by
    tile."""
    closer: bool | Literal["auto"] = "auto"
    """Search again at other scales: enlarged where subjects are small or many, and reduced for
    close-ups. Also cover the gaps in a crowd. `auto` is for photos only."""
    segmenter: NameOrPath = "facebook/sam2.1-hiera-tiny"
    """A hub id or folder of a SAM or SAM 2 model, which draws the outlines. If neither this nor a
    `shape` is set and it cannot be loaded, boxes are covered, with a warning."""
    feather: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The width over which blur and pixelation fade out beyond the margin, as a fraction of the
    square root of the box's area."""
    runs: Annotated[tuple[Location, ...], one_or_more(str)] = ()
    """Trained generators, as runs or exports: one for bodies, one for faces, or both."""
    truncation: Annotated[float, Field(ge=0, le=2)] = 0.7
    """0 paints everyone as the generator's average person, and 1 with its full variety."""
    multi_modal: bool = False
    """Truncate towards one of several typical people instead of the average."""
    generator: GenerateConfig = GenerateConfig()
    """Settings for the method `generate`."""
    seed: NonNegativeInt = 0
    """Chooses the generated people and the noise."""
    video: VideoConfig = VideoConfig()
    """Settings for video."""
    review: ReviewConfig = ReviewConfig()
    """The second search, of the outputs, for the review page."""
    review_originals: bool = False
    """Let the review page show the inputs too. It links to them, and copies none."""
    device: Device = "auto"
    """Where detectors and generators run. `auto` takes CUDA, then Apple's MPS, then the CPU."""

    @model_validator(mode="after")
    def _to_is_output(self, info: ValidationInfo) -> Self:
        if self.to:
            respell(self, "to", {"output": self.to}, info)
        return self

    @model_validator(mode="after")
    def _has_subjects(self) -> Self:
        for name, subject in self.subjects.items():
            if name in ("bodies", "faces"):
                raise ValueError(f"subjects.{name}: use target, and the section {name}")
            if subject.method == "generate":
                raise ValueError(f"subjects.{name}.method: only bodies and faces can be generated")
        return self

    @property
    def searches(self) -> dict[str, SearchConfig]:
        """Every subject that is hidden."""
        both: dict[str, SearchConfig] = {"bodies": self.bodies, "faces": self.faces}
        people = {name: each for name, each in both.items() if self.target in (name, "both")}
        return people | dict(self.subjects)

    @property
    def asks_for_faces(self) -> bool:
        """Whether faces are searched for at the user's word, and not just by default."""
        named = "target" in self.model_fields_set or "detector" in self.faces.model_fields_set
        return named and "faces" in self.searches

    def shape_of(self, subject: str, video: bool = False) -> Shape:
        shape = self.searches[subject].shape if subject in self.searches else "auto"
        if shape != "auto":
            return shape
        if subject in ("bodies", "vehicles") and not (video or self.detections):
            return "outline"
        return "ellipse" if subject == "faces" else "box"

    def method_for(self, subject: str) -> Method:
        """Only people can be generated, so other subjects are then blurred."""
        if (search := self.searches.get(subject)) and search.method:
            return search.method
        method = ("generate" if self.runs else "blur") if self.method == "auto" else self.method
        return "blur" if method == "generate" and subject not in ("bodies", "faces") else method
