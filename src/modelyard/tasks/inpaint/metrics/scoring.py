"""Scores repainted validation crops: two for each, from different latents."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from modelyard.data.stream import Batch
from modelyard.engine.device.hardware import without_tf32
from modelyard.engine.device.transfer import Pending, on_host
from modelyard.engine.features import FeatureCache, digest, pixel_key
from modelyard.errors import InputError, listing
from modelyard.metrics import distances
from modelyard.metrics.metric import Metric
from modelyard.runs.report.thumbnails import thumbnail
from modelyard.tasks.inpaint.config import MetricsConfig
from modelyard.tasks.inpaint.metrics import extractors
from modelyard.tasks.inpaint.model.conditioning import Conditioning, normalise, quantise
from modelyard.tasks.inpaint.model.networks import Gan

_SHOWN = 8
_GPU_BATCH = 32
_PATH_STEP = 1e-4
_PATH_SIDE = 64  # of the images whose distance is a path length
_BETWEEN_SETS = {"fd": distances.frechet_distance, "kid": distances.kernel_distance}


class Measure(NamedTuple):
    """The kind of a metric, and the network whose features it uses."""

    kind: str
    network: str


_PUBLISHED = {
    "fid": Measure("fd", "inception"),
    "kid": Measure("kid", "inception"),
    "fid_clip": Measure("fd", "clip"),
    "lpips": Measure("distance", "vgg"),
    "lpips_diversity": Measure("diversity", "vgg"),
    "ppl": Measure("ppl", "vgg"),
}


def measure(name: str) -> Measure:
    return _PUBLISHED.get(name) or Measure(*name.split("_"))


class Scores(Metric):
    """Collects per-sample results, and sorts them so that the number of ranks has no effect."""

    def __init__(
        self, names: Sequence[str], rows: dict[str, np.ndarray], shown: dict[int, np.ndarray]
    ) -> None:
        self.names, self.parts, self.shown = names, [rows], shown

    def merge(self, other: Self) -> None:
        self.parts += other.parts
        self.shown |= other.shown

    def values(self) -> dict[str, float]:
        order = np.argsort(np.concatenate([part["index"] for part in self.parts]))

        def column(key: str) -> np.ndarray:
            return np.concatenate([part[key] for part in self.parts])[order]

        values: dict[str, Any] = {}
        for name in self.names if len(order) else ():
            kind, network = measure(name)
            if kind == "ppl":
                lengths = distances.trimmed(column(name).astype(np.float64))
                values |= {name: lengths.mean(), f"{name}_std": lengths.std()}
            elif kind not in _BETWEEN_SETS:
                values[name] = column(name).mean(dtype=np.float64)
            elif len(order) > 1:
                sets = column(f"real {network}"), column(f"fake {network}")
                values[name] = _BETWEEN_SETS[kind](*sets)
        if len(order):
            values["hole_error"] = column("hole_error").mean(dtype=np.float64)
        return {name: float(value) for name, value in values.items()}

    def details(self) -> dict[str, Any]:
        if not self.shown:
            return {}
        grid = Image.fromarray(np.hstack([self.shown[index] for index in sorted(self.shown)]))
        zoom = max(1, 640 // max(grid.size))
        grid = grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)
        return {"grid": thumbnail(grid, (960, 960))}


def _scores(
    names: Sequence[str], rows: Mapping[str, Tensor], strips: Tensor, counted: Tensor
) -> Scores:
    chosen = counted & (rows["index"] < _SHOWN)
    shown = dict(zip(rows["index"][chosen].tolist(), strips[chosen].numpy(), strict=True))
    return Scores(names, {key: row[counted].numpy() for key, row in rows.items()}, shown)


def hole_error(inputs: Conditioning, fake: Tensor, real: Tensor) -> Tensor:
    """Each image's mean absolute error in its hole."""
    hole = ~inputs.mask
    return ((fake - real).abs() * hole).sum((1, 2, 3)) / (3 * hole.sum((1, 2, 3)).clamp(min=1))


class GanScorer:
    """Computes the per-sample features and distances behind the metrics."""

    def __init__(self, config: MetricsConfig, size: tuple[int, int]) -> None:
        """Loads every network now, so that a missing one fails before training."""
        self.config = config
        self.networks: dict[str, extractors.Extractor] = {}
        names, faults = dict.fromkeys([*config.during, *config.final]), {}
        for network in dict.fromkeys(measure(name).network for name in names):
            try:
                self.networks[network] = extractors.load(network, config.networks, size)
            except InputError as error:
                faults[network] = str(error)
        if faults:
            raise _unavailable(faults, names)
        self._digests: dict[str, str] = {}

    def score(
        self, model: Gan, names: Sequence[str], exact: bool, batch: Batch
    ) -> Scores | Pending[Scores]:
        """With `exact`, the generator runs in fp32. The metrics' networks always do."""
        inputs, generator, real = model.inputs(batch), model.generator, normalise(batch["image"])
        fp32 = torch.autocast(real.device.type, enabled=False)
        styles = [generator.mapping(z) for z in batch["z"].unbind(1)]
        with fp32 if exact else nullcontext():
            encoded = generator.encode(inputs)
            fakes = [normalise(quantise(generator.decode(inputs, encoded, w))) for w in styles]
        errors = sum(hole_error(inputs, fake, real) for fake in fakes) / 2
        rows = {"index": batch["index"], "hole_error": errors}
        with torch.autocast(real.device.type, enabled=False):
            for network in dict.fromkeys(measure(name).network for name in names):
                self.networks[network].to(real.device)
                kinds = {measure(n).kind: n for n in names if measure(n).network == network}
                rows |= self._compare(network, kinds, real, fakes)
                if "ppl" in kinds:
                    rows[kinds["ppl"]] = self._path_lengths(network, model, inputs, styles)
        strips = quantise(torch.cat([real, inputs.condition, *fakes], 2)).movedim(1, 3)
        return on_host(_scores, names, rows, strips, batch["weight"] > 0)

    def _compare(
        self, network: str, kinds: Mapping[str, str], images: Tensor, fakes: list[Tensor]
    ) -> dict[str, Tensor]:
        extractor, rows = self.networks[network], {}
        sets, paired = kinds.keys() & _BETWEEN_SETS, kinds.keys() & {"distance", "diversity"}
        vectors = [extractor(fake) for fake in fakes[: 2 if paired else 1 if sets else 0]]
        if sets:
            real = self._real_features(network, images)
            rows = {f"real {network}": real, f"fake {network}": vectors[0]}
        if "distance" in kinds:
            real = real if sets else extractor(images)
            first, second = (extractor.distance(real, each) for each in vectors)
            rows[kinds["distance"]] = (first + second) / 2
        if "diversity" in kinds:
            rows[kinds["diversity"]] = extractor.distance(*vectors)
        return rows

    def _real_features(self, network: str, images: Tensor) -> Tensor:
        extractor, device = self.networks[network], images.device
        if network not in self._digests:
            shaping = [getattr(extractor, key, None) for key in ("size", "colours")]
            self._digests[network] = f"{digest(extractor)} {shaping}"
        batch_size = 1 if device.type == "cpu" else _GPU_BATCH
        cache = FeatureCache(self._digests[network], device, batch_size)
        keys = [pixel_key(each) for each in quantise(images).cpu().numpy()]
        rows = cache.encode(keys, images.unbind(), lambda batch: extractor(torch.stack(batch)))
        return rows.to(device)

    def _path_lengths(
        self, network: str, model: Gan, inputs: Conditioning, styles: list[Tensor]
    ) -> Tensor:
        """The distance caused by a tiny step in style, divided by the square of the step."""
        extractor, size, vectors = self.networks[network], self.config.ppl_size, []
        # The errors of TensorFloat-32 and of non-deterministic kernels can exceed the step.
        with without_tf32(deterministic=True):
            encoded = model.generator.encode(inputs)
            for w in (styles[0], styles[0].lerp(styles[1], _PATH_STEP)):
                image = model.generator.decode(inputs, encoded, w)
                if size and (image.shape[2] < size[0] or image.shape[3] < size[1]):
                    image = functional.interpolate(image, size, mode="bilinear")
                vectors.append(extractor(_pooled(image, _PATH_SIDE)))
        return extractor.distance(*vectors) / _PATH_STEP**2


def _pooled(images: Tensor, side: int) -> Tensor:
    """`adaptive_avg_pool2d`, which MPS has only where one size is a multiple of the other."""
    cells = torch.arange(side, device=images.device)[:, None]
    for _ in range(2):  # the columns, then the rows
        length = images.shape[3]
        starts, ends = cells * length // side, ((cells + 1) * length + side - 1) // side
        taken = starts + torch.arange(length // side + 2, device=images.device)
        weights = (taken < ends) / (ends - starts)
        images = (images[..., taken.clamp(max=length - 1)] * weights).sum(4).transpose(2, 3)
    return images


def _unavailable(faults: Mapping[str, str], names: Iterable[str]) -> InputError:
    failed = [name for name in names if measure(name).network in faults]
    other = next((each for each in ("dinov2", "siglip") if each not in faults), "dinov2")
    stand_ins = dict.fromkeys(f"{measure(name).kind}_{other}" for name in failed)
    causes = [f"task.metrics.networks.{network}: {cause}" for network, cause in faults.items()]
    return InputError(
        f"The networks for {', '.join(failed)} cannot be loaded:{listing(causes)}\n"
        "Name local copies under those keys, or change task.metrics.during and "
        f"task.metrics.final: the stand-ins are [{', '.join(stand_ins)}], and [] needs no network."
    )
