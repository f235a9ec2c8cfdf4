"""No option is accepted and then ignored."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from field_reads import Source

import modelyard
from modelyard.config.section import Section
from modelyard.engine.config import Config
from modelyard.tasks import registry

# Fields that are read by a name which is computed elsewhere, and where that happens.
INDIRECT = {
    "OptimizerConfig.nesterov": "optim/rules.py passes on the keys in OPTIONS",
    "NetworksConfig.siglip": "tasks/inpaint/metrics/extractors.py takes the name from the metric's",
    "ProjectionConfig.size": "multitask/model.py reads it from the card",
    **{
        f"BackboneConfig.{key}": "tasks/inpaint/model/projected.py copies it into a model's config"
        for key in ("mean", "std", "options")
    },
    **{
        f"CheckpointConfig.{key}": "tasks/inpaint/checkpoint/weights.py merges it into settings"
        for key in ("clamp", "embedding", "keypoints", "legacy_skips", "limbs", "outline")
    },
    **{
        f"{section}.{key}": "routines/sources.py copies it into a DataConfig"
        for section in ("FilesConfig", "TableConfig")
        for key in ("val_fraction", "exclude", "fold")
    },
}


def sections(annotation):
    """Every section that can be reached from here."""
    if isinstance(annotation, type(Section)) and issubclass(annotation, Section):
        yield annotation
        for field in annotation.model_fields.values():
            yield from sections(field.annotation)
    for argument in get_args(annotation):
        yield from sections(argument)


def unread(roots, texts):
    reached = {section for root in roots for section in sections(root)}
    reads = Source(texts).reads({name for section in reached for name in section.model_fields})
    return {
        f"{section.__name__}.{name}"
        for section in reached
        for name, field in section.model_fields.items()
        # A key with one possible value only tells sections apart.
        if not (get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1)
        and not any((base.__module__, base.__name__, name) in reads for base in section.__mro__)
    }


def test_every_field_is_read():
    package = Path(modelyard.__file__).parent
    texts = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path.read_text()
        for path in package.rglob("*.py")
        if "dialects" not in path.parts  # they write configs, and honour none
    }
    # A routine's flat config is copied, key for key, into a multitask one.
    tasks = [name for name, (*_, task) in registry.BUILT_IN.items() if task != "SingleRoutineTask"]
    roots = [Config, *map(registry.config_class, tasks), *map(registry.job_class, registry.JOBS)]
    assert unread(roots, texts) - INDIRECT.keys() == set()


class Inner(Section):
    size: int = 1
    depth: int = 1
    checked: int = 1
    val_path: str = ""


class Outer(Section):
    size: int = 1
    inners: dict[str, Inner | None]


READER = """
class Inner:
    size: int
    depth: int
    checked: int
    val_path: str

    @model_validator(mode="after")
    def _positive(self):
        assert self.checked > 0
        return self

class Outer:
    size: int
    inners: dict[str, Inner | None]

class User:
    def __init__(self, config: Outer):
        self.parts = config.inners

    def work(self, image, outer: Outer):
        for name, inner in self.parts.items():
            for split in ("val", "test"):
                print(inner.depth, image.size, outer.size, getattr(inner, f"{split}_path"))
"""


def test_a_namesake_or_a_range_check_does_not_hide_a_dead_field():
    assert unread([Outer], {__name__: READER}) == {"Inner.size", "Inner.checked"}


def test_former_defaults_reach_every_class_that_inherits_their_keys():
    roots = [Config, *map(registry.config_class, registry.BUILT_IN)]
    for section in {each for root in roots for each in sections(root)}:
        for base in section.__mro__:
            assert section.former_defaults.keys() >= getattr(base, "former_defaults", {}).keys()
