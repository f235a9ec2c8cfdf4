"""Semantic segmentation as a routine."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor
from torch.nn import functional

from modelyard.console import log
from modelyard.data.cache import Cache
from modelyard.data.fingerprint import serialise
from modelyard.data.ledger import data_rules
from modelyard.data.sources.masked.classes import ClassKeys, choose_label_map
from modelyard.data.sources.masked.label_map import IGNORED, LabelMap
from modelyard.data.sources.masked.layouts import LayoutKeys, read_masked
from modelyard.data.sources.masked.reader import MaskReader
from modelyard.data.sources.masked.source import MaskedSource, MaskInfo
from modelyard.data.sources.masked.values import pack, show
from modelyard.data.stream import Batch
from modelyard.data.validate import report_bad
from modelyard.engine.device.transfer import to_device
from modelyard.engine.task import Losses, Workbench
from modelyard.errors import InputError, SampleError, counted, listing
from modelyard.metrics.segmentation import Segmentation, pixel_counts
from modelyard.runs.report.thumbnails import thumbnail
from modelyard.runs.schema import GalleryItem, Panel, Result, gallery
from modelyard.tasks.image.multitask import segmentation_head
from modelyard.tasks.image.multitask.model import MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.routines import masks
from modelyard.tasks.image.multitask.routines.base import Routine, table
from modelyard.tasks.image.multitask.routines.streams import RoutineStream
from modelyard.tasks.image.panels import Explainer
from modelyard.vision import probe
from modelyard.vision.augment import partners
from modelyard.vision.geometry import nearest
from modelyard.vision.transforms import Crop

_PREVIEWS = 3
_SOLVED_PIXELS = 16_384


class SegmentRoutine(Routine):
    """A class for each pixel."""

    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        config, self.cache = self.config, Cache()
        classes = config.classes and {
            name: values if isinstance(values, tuple) else (values,)
            for name, values in config.classes.items()
        }
        layout = LayoutKeys(config.image_folder, config.mask_folder, config.mask_suffix, classes)
        self._open_files(partial(read_masked, keys=layout), only)
        facts = {split: self._examine(split) for split in list(self.splits.sets)}
        if card:
            label_map, described = masks.label_map_of(card, config.foreground), RoutineCard()
        else:
            keys = ClassKeys(classes, config.num_classes, config.foreground, config.ignore)
            label_map, described = self._classes(facts, keys)
        self.readers = {
            split: MaskReader(
                self._source(split),
                self.splits.sets[split].rows.tolist(),
                found,
                label_map,
                self.context.private and split == "train",
            )
            for split, found in facts.items()
        }
        self._report_classes()
        if not card:
            self._check_training_classes(described)
        return described

    def _source(self, split: str) -> MaskedSource:
        source = self.splits.sets[split].source
        assert isinstance(source, MaskedSource)
        return source

    def _place(self, split: str, index: int) -> str:
        return self._source(split).mask_location(int(self.splits.sets[split].rows[index]))

    def _examine(self, split: str) -> list[MaskInfo]:
        """Drop the pairs whose mask cannot be read, and check the sizes of the rest."""
        images = self.splits.sets[split]
        found = self._source(split).examine(images.rows.tolist(), f"checking {split} masks")
        if faults := [str(each) for each in found if isinstance(each, SampleError)]:
            report_bad(faults, len(found), f"{split} masks", self.config.data.on_error)
            keep = np.array([isinstance(each, MaskInfo) for each in found])
            kept = images.select(keep, images.skipped + len(faults))
            self.splits = replace(self.splits, sets=self.splits.sets | {split: kept})
        facts = [each for each in found if isinstance(each, MaskInfo)]
        if misfits := [
            "{} is {}x{}, and its image {}x{}".format(
                self._place(split, index), *each.mask_shape[::-1], *each.image_shape[::-1]
            )
            for index, each in enumerate(facts)
            if each.mask_shape != each.image_shape
        ]:
            raise InputError(
                "A mask must have the size of its image as a viewer shows it, which is after any "
                f"EXIF rotation. Resize or turn these:{listing(misfits)}"
            )
        return facts

    def _classes(
        self, facts: Mapping[str, list[MaskInfo]], keys: ClassKeys
    ) -> tuple[LabelMap, RoutineCard]:
        """The label map of the whole set, and what the card stores of it."""
        seen = facts["train"] if data_rules() < 2 else [m for each in facts.values() for m in each]
        label_map, never = choose_label_map(
            self._source("train"), None if self.context.private else seen, keys
        )
        ignore = next((value for value, n in label_map.ids.items() if n == IGNORED), None)
        card: RoutineCard = {"labels": label_map.names, "ignore": ignore, "never_predicted": never}
        if data_rules() > 1:
            card["label_map"] = label_map.to_card()
        return label_map, card

    def _report_classes(self) -> None:
        for line in dict.fromkeys(reader.describe() for reader in self.readers.values()):
            log.info(line)
        shown = [
            r for split, r in self.readers.items() if split != "train" or not self.context.private
        ]
        if snapped := sum(reader.snaps(mask) for reader in shown for mask in reader.masks):
            log.info(
                f"Found blended values, as JPEG and smooth edges leave, in "
                f"{counted(snapped, 'mask')}. Each pixel gets the nearest class."
            )

    def _check_training_classes(self, card: RoutineCard) -> None:
        present = self.readers["train"].present()
        if len(present) < 2:
            raise InputError(
                f"The training masks of {self.config.data.train} show fewer than two classes. "
                "If they do show more, set classes to the value of each, or foreground: true."
            )
        known = {*present, card["never_predicted"]}
        absent = [name for index, name in enumerate(card["labels"]) if index not in known]
        if absent and not self.context.private:
            log.warning(f"These classes are in no training mask:{listing(absent)}")

    def _ids(self, split: str, index: int, shape: tuple[int, int] | None = None) -> np.ndarray:
        """A mask as the loss reads it, -1 where it is ignored. With `shape`, reduced and cached."""
        reader = self.readers[split]
        if shape is None:
            return reader.read(index)
        key = f"mask 2 {list(shape)} {reader.identity(index)}"
        if entry := self.cache.get(key):
            return np.frombuffer(entry, np.int16).reshape(shape).astype(np.int32)
        ids = nearest(reader.read(index), *shape)
        self.cache.put(key, ids.astype(np.int16, order="C").tobytes())
        return ids

    def sample(self, split: str, index: int, crop: Crop) -> dict[str, Any]:
        sample: dict[str, Any] = {self.key: crop.mask(self._ids(split, index, crop.shape))}
        return sample if split == "train" else sample | {"mask": self._ids(split, index)}

    def count(self, batch: Batch) -> Tensor:
        if self.context.private:
            return super().count(batch)
        return ((batch[self.key] >= 0).sum((1, 2)) * batch["weight"].long()).sum()

    def loss(self, output: Tensor, batch: Batch) -> Losses:
        """The mean over all labelled pixels; in a private run, over each image's own mean."""
        ids = batch[self.key].long()
        errors = partial(functional.cross_entropy, output, ignore_index=-1, reduction="none")
        each = errors(ids)
        if "mixed" in batch:
            each = each.lerp(errors(partners(ids)), batch["mixed"])
        each = each.sum((1, 2))
        if self.context.private:
            each = each / (ids >= 0).sum((1, 2)).clamp_min(1)
        return {"loss": ((each * batch["weight"]).sum(), self.count(batch))}

    def output(self, model: MultitaskModel, batch: Batch) -> Any:
        """Pixels are counted on the masks as they are stored, not at the model's size."""
        logits, images = super().output(model, batch), []
        for scores, mask in zip(logits, batch["mask"], strict=True):
            predicted = segmentation_head.predicted_classes(
                scores, mask.shape, self.card["never_predicted"]
            )
            counts = pixel_counts(predicted, to_device(mask, logits.device), len(scores))
            images.append((counts, predicted))
        return self.loss(logits, batch)["loss"], images

    def metric(self, output: Any, batch: Batch, split: str) -> Segmentation:
        (loss, images), labels = output, self.card["labels"]
        metric = Segmentation(labels, loss)
        for row in batch["weight"].nonzero()[:, 0].tolist():
            counts, predicted = images[row]
            metric.counts += counts
            small = nearest(predicted.numpy(), *batch[self.key].shape[-2:])
            metric.examples[int(batch["index"][row])] = masks.to_text(small, len(labels))
        return metric

    def solve(self, model: MultitaskModel, bench: Workbench, l2: float) -> dict[str, Tensor]:
        """Fits the linear part, on a few pixels of each image."""
        stream, size = (
            RoutineStream([self], "train"),
            self.context.transform.size,
        )
        count = min(256, max(1, _SOLVED_PIXELS // len(stream)))

        def pixels(batch: Batch) -> dict[str, Tensor]:
            _, maps = segmentation_head.pooled_and_maps(
                model.backbone, model.normalise(batch["image"])
            )
            draws = (np.random.default_rng(index) for index in batch["index"].tolist())
            points = np.stack([draw.integers(size, size=(count, 2)) for draw in draws])
            where = torch.from_numpy(points).to(maps[0].device)
            ids = batch[self.key].flatten(1).gather(1, where[..., 0] * size + where[..., 1])
            return {"features": segmentation_head.columns(maps, where, size), "ids": ids}

        shaping, reader = f"pixels 2 {count} {self.context.feature_key}", self.readers["train"]
        rows = bench.encode(
            f"features of {self.name}",
            stream,
            pixels,
            module="backbone",
            key=lambda i: f"{shaping} {i} {stream.images.content_key(i)} {reader.content_key(i)}",
        )
        real = (rows["ids"] >= 0) & (rows["weight"][:, None] > 0)
        if not real.any():
            raise InputError(
                "Too few pixels are labelled to solve a head. Set task.solve_head=false."
            )
        summed = partial(functional.cross_entropy, reduction="sum")
        # Pixels of one image are far from independent, so an image weighs as one sample does.
        fitted = probe.fit(
            bench,
            rows["features"][real],
            rows["ids"][real].long(),
            len(self.card["labels"]),
            summed,
            "cross-entropy",
            l2 * count,
        )
        solved: Any = model.heads[self.name]
        return solved.solved(*fitted)

    def fingerprint(self) -> dict[str, Any]:
        digests: list[Any] = [self.card["labels"]]
        digests += [[mask.digest for mask in reader.masks] for reader in self.readers.values()]
        if "label_map" in self.card:
            digests += [reader.label_map.to_card() for reader in self.readers.values()]
        return super().fingerprint() | {
            "masks": xxhash.xxh3_128_hexdigest(serialise(digests).encode())
        }

    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]:
        colours = [show(value, as_colour=True) for value in pack(self._colours()).tolist()]
        pixels = result["details"]["pixels"]
        labels = {"class": self.card["labels"], "colour": colours, "pixels": pixels}
        heading = f"Images, their masks, and predicted masks ({title})"
        scores = table(f"Classes ({title})", result, labels, ["iou"])
        return [scores, *gallery(heading, self._items(result, split))]

    def previews(self, result: Result, split: str) -> list[GalleryItem]:
        return self._items(result, split)[:_PREVIEWS]

    def _colours(self) -> np.ndarray:
        return masks.class_colours(masks.label_map_of(self.card))

    def _items(self, result: Result, split: str) -> list[GalleryItem]:
        images, items, colours = self.splits.sets[split], list[GalleryItem](), self._colours()
        for index, text in result["details"]["examples"]:
            try:
                pixels = images.load(index)
                shape = pixels.shape[0], pixels.shape[1]
                truth = self._ids(split, index, shape)
            except SampleError as error:
                log.warning(f"Not shown in the report: {error}")
                continue
            predicted = nearest(masks.from_text(text), *shape)
            tinted = [masks.tint(pixels, each, colours) for each in (truth, predicted)]
            strip = np.hstack([pixels, *tinted])
            jpeg = thumbnail(Image.fromarray(strip), (480, 240))
            items.append({"jpeg": jpeg, "caption": [images.name(index)], "wide": True})
        return items
