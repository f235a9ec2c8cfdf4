"""How well the inpainting GAN's recipe paints person_crops, against simple fills.

`quality` trains the recipe, unless GAN_RUN names a run of it. GAN_SHEET names an image to write.
"""

import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import HERE, MODELYARD, SMOKE, main, measure
from PIL import Image
from results import record

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.redact import Redactor
from modelyard.data.media.regions import from_mask
from modelyard.metrics.distances import frechet_distance, kernel_distance
from modelyard.tasks.inpaint.config import NetworksConfig
from modelyard.tasks.inpaint.data.sources import open_split
from modelyard.tasks.inpaint.data.stream import CropRequirements, CropStream
from modelyard.tasks.inpaint.inpainter import Inpainter
from modelyard.tasks.inpaint.metrics import extractors
from modelyard.tasks.inpaint.model.conditioning import normalise

RECIPE = HERE.parent / "recipes/person_crops.yaml"


def our_blur(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    job = AnonymizeJob(method="blur", bodies={"margin": 0})
    Redactor(job)(image := image.copy(), [from_mask("bodies", hole, 1)], "crop")
    return image


FILLS = {
    "OpenCV, Telea": lambda x, hole: cv2.inpaint(x, np.uint8(hole), 3, cv2.INPAINT_TELEA),
    "OpenCV, Navier-Stokes": lambda x, hole: cv2.inpaint(x, np.uint8(hole), 3, cv2.INPAINT_NS),
    "mean of the surroundings": lambda x, hole: x[~hole].mean(0).round(),
    "mean of the person": lambda x, hole: x[hole].mean(0).round(),
    "the anonymiser's blur": our_blur,
    "DeepPrivacy2's blur": lambda x, _: cv2.GaussianBlur(x, (21, 21), 7),
    "DeepPrivacy2's blur, to scale": lambda x, _: cv2.GaussianBlur(x, (0, 0), 7 * len(x) / 288),
}


def quality(data: Path) -> None:
    """DINOv2 distances of filled val crops from the real ones, on the same holes"""
    data /= "person_crops"
    with tempfile.TemporaryDirectory() as folder:
        run = Path(os.environ.get("GAN_RUN", folder))
        if "GAN_RUN" not in os.environ:
            short = ["train.steps=2", "task.metrics.final=[]"] * SMOKE
            trained = measure(
                *MODELYARD, "train", RECIPE, f"task.data={data}", *short, "--out", run
            )
            record("training", "s", trained.seconds)
        inpainter = Inpainter.open(run)
    stream = CropStream(open_split(str(data), "val"), CropRequirements(inpainter.size), 0)
    crops = [stream.crop(index) for index in range(4 if SMOKE else len(stream))]
    images, holes = np.stack([c["image"] for c in crops]), ~np.stack([c["mask"] for c in crops])
    filled = {
        name: np.uint8(
            [np.where(h[..., None], fill(x, h), x) for x, h in zip(images, holes, strict=True)]
        )
        for name, fill in FILLS.items()
    }
    for draw in range(3):
        seeds = range(draw * len(crops), (draw + 1) * len(crops))
        filled[f"generator, draw {draw}"] = inpainter.paint(images, holes, seeds)
    if sheet := os.environ.get("GAN_SHEET"):
        rows = [np.hstack(each[:16]) for each in (images, *filled.values())]
        Image.fromarray(np.vstack(rows).repeat(2, 0).repeat(2, 1)).save(sheet)

    dinov2 = extractors.load("dinov2", NetworksConfig(), inpainter.size)

    def features(pixels: np.ndarray) -> torch.Tensor:
        pictures = normalise(torch.from_numpy(pixels).movedim(3, 1))
        return torch.cat([dinov2(part) for part in pictures.split(20)])

    real, found = features(images), {}
    for name, pixels in filled.items():
        found[name] = features(pixels)
        pair = real.numpy(), found[name].numpy()
        record(name, "KID", float(kernel_distance(*pair)))
        record(name, "FD", float(frechet_distance(*pair)))
    draws = [f"generator, draw {draw}" for draw in range(2)]
    apart = dinov2.distance(*(found[name] for name in draws)).mean()
    levels = np.abs(filled[draws[0]].astype(int) - filled[draws[1]])[holes].mean()
    record("two seeds", "cosine distance", float(apart))
    record("two seeds, in the hole", "grey levels", float(levels))
    record(
        "two real crops", "cosine distance", float(dinov2.distance(real, real.roll(1, 0)).mean())
    )


if __name__ == "__main__":
    main(quality)
