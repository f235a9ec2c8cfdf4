"""A whole small run on scikit-learn's handwritten digits."""

from pathlib import Path

from PIL import Image

from modelyard import api
from modelyard.console import log
from modelyard.errors import import_extra

_CONFIG = """\
task:
  type: classify
  data: digits              # one folder for each class; a fifth is held out
  model: {name: test_resnet, pretrained: false}
  image_size: 48
  augment: {crop_scale: [0.8, 1.0], hflip: 0}
train: {epochs: 5, batch_size: 32}
optimizer: {type: adamw, lr: 5e-3}
"""


def run_demo(out: Path) -> None:
    digits = import_extra("sklearn.datasets", "demo", "The demo").load_digits()
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = out / "digits" / str(label) / f"{number:04}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray((255 - ink * 255 / 16).astype("uint8"))
            picture.resize((48, 48), Image.Resampling.BICUBIC).save(path)
    config = out / "digits.yaml"
    if not config.exists():
        config.write_text(_CONFIG)
    log.info(f"modelyard train {config} --out {out / 'run'}")
    api.train(config, out / "run")
    log.info(f"Open the report: {(out / 'run' / 'report.html').resolve().as_uri()}")
