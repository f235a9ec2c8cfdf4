"""A COCO file, with the fields that annotation tools add to say where someone is."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from modelyard.anonymizer.detections_file import INFO
from modelyard.data.sources import coco
from modelyard.errors import InputError
from modelyard.text import load_json

LABEL_STUDIO = "Label Studio"


def _as_text(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else value


def _unless_foreign(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """COCO does not define these fields, so another tool may use their names for anything."""
    try:
        return validate(value)
    except ValidationError:
        return None


_EXTRA = WrapValidator(_unless_foreign)
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")
_Id = Annotated[str, BeforeValidator(_as_text)]


class Entry(coco.CocoImage):
    """An entry of `images`."""

    id: _Id
    original_name: Any = Field(None, validation_alias=AliasPath("extra", "name"))
    """The file's name before Roboflow changed it."""
    searched_seconds: Annotated[tuple[float, float | None] | None, _EXTRA] = None
    """The span of a video that was searched, if not all of it was."""
    video_id: Annotated[_Id | None, _EXTRA] = None
    frame_id: Annotated[NonNegativeInt | None, _EXTRA] = Field(
        None, validation_alias=AliasChoices("frame_id", "frame_index")
    )


class _Video(BaseModel):
    """An entry of `videos`, as MMTracking and its like write them."""

    id: _Id
    name: str = Field("", validation_alias=AliasChoices("file_name", "name"))


class _Category(BaseModel):
    """An entry of `categories`."""

    id: _Id
    name: str
    supercategory: Any = None


class _Attributes(BaseModel):
    """What CVAT adds to an annotation."""

    rotation: Annotated[coco.Coordinate | None, _EXTRA] = None
    """Degrees clockwise about the centre of the box."""


class Annotation(coco.Annotation):
    """An entry of `annotations`."""

    image_id: _Id
    category_id: _Id
    bbox: list[coco.Coordinate] | None = None  # type: ignore[assignment]
    bbox_mode: int | None = Field(None, ge=0, le=4)
    """Detectron2's number for the form of the box."""
    keypoints: Annotated[list[coco.Coordinate] | None, _EXTRA] = None
    attributes: _Attributes | None = None
    angle: Annotated[coco.Coordinate | None, _EXTRA] = Field(
        None, validation_alias=AliasChoices("rotation", "angle", "theta")
    )

    @property
    def rotation(self) -> float:
        return (self.attributes.rotation or 0) % 360 if self.attributes else 0

    @field_validator("bbox")
    @classmethod
    def _is_a_box(cls, numbers: list[float] | None) -> list[float] | None:
        if numbers and len(numbers) not in (4, 5):
            raise ValueError(f"a box has 4 numbers, or 5 with an angle, not {len(numbers)}")
        return numbers

    @field_validator("bbox_mode", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        name = str(value).removeprefix("BoxMode.")
        return _BOX_MODES.index(name) if name in _BOX_MODES else value

    @field_validator("attributes", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else None

    @field_validator("score", mode="before")
    @classmethod
    def _sure_unless_scored(cls, value: Any) -> Any:
        return 1 if value is None else value

    @field_validator("segmentation", mode="before")
    @classmethod
    def _as_polygons(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if value and not isinstance(value[0], list):
            return [value]
        return [polygon for polygon in value if polygon != []]


class File(BaseModel):
    """A whole file."""

    info: Any = None
    images: list[Entry]
    annotations: list[Annotation]
    categories: list[_Category]
    videos: Annotated[list[_Video] | None, _EXTRA] = None

    @property
    def tool(self) -> str | None:
        """What wrote the file, if that is known. All of these annotate the upright image."""
        if self.info == INFO:
            return "modelyard"
        for name in (LABEL_STUDIO, "Roboflow"):
            if name.lower() in str(self.info).lower():
                return name
        attributes = (each.attributes for each in self.annotations)
        return "CVAT" if any(each and each.rotation is not None for each in attributes) else None


def read(path: Path, images: Path | None) -> File:
    """A COCO file, or a list of results with the file that holds their `images`."""
    content = load_json(path)
    if isinstance(content, list):
        if content and isinstance(content[0], dict) and "image_id" not in content[0]:
            raise InputError(f"{path} is a list, but not of COCO results. Export it as COCO.")
        if images is None:
            raise InputError(
                f"{path} is a list of results, which names no files or categories. Set "
                "coco.images to the COCO file that does."
            )
        if not isinstance(known := load_json(images), dict):
            raise InputError(f"coco.images: {images} is not a COCO file with images.")
        content = known | {"info": None, "annotations": content}
    elif images:
        raise InputError(f"coco.images is for a list of results, but {path} has its own images.")
    return coco.parse(content, path, File)
