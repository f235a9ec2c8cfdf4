"""A small job for each extra. .ci/installed runs it where only that extra is installed.

Helpers are imported by the job that needs them, since each imports its task's libraries.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import modelyard

sys.path.append(str(Path(__file__).with_name("helpers")))
SOURCE = Path(__file__).parents[1] / "src/modelyard"
PACKAGE = Path(modelyard.__file__).resolve().parent
TINY = ["task.model={name: test_resnet, pretrained: false}", "task.image_size=32"]
SHORT = ["train={steps: 2, batch_size: 4}"]
PHOTO = "photos/red/0.png"


def command(*arguments):
    return subprocess.run([Path(sys.prefix, "bin/modelyard"), *arguments]).returncode


def cli(*arguments):
    """The command in this process, which imports torch only once."""
    from modelyard.cli.main import main

    try:
        main([*map(str, arguments)])
    except SystemExit as ended:
        assert ended.code == 0, arguments


def train(*overrides, data="photos"):
    cli("train", data, "--out", "run", *TINY, *SHORT, *overrides)


def use(config, *inputs):
    Path("job.yaml").write_text(json.dumps(config))
    cli("train", "job.yaml", "--out", "run")
    cli("eval", "run")
    cli("predict", "run", *inputs)
    cli("export", "run", "--to", "export")


def film(name):
    import av

    with av.open(name, "w") as file:
        stream = file.add_stream("libx264", 4, width=64, height=64)
        for _ in range(8):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.open(PHOTO))))
        file.mux(stream.encode(None))
    return name


def core():
    def files(folder):
        found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {path for path in found if "__pycache__" not in path.parts}

    assert not files(SOURCE) - files(PACKAGE), files(SOURCE) - files(PACKAGE)
    assert not any(map(find_spec, ["transformers", "scipy", "onnx", "pytest"]))
    assert command("train", "photos", "--out", "run", *TINY, *SHORT) == 0
    assert modelyard.evaluate("run")["val"]["count"] > 0
    cli("export", "run", "--to", "export")
    cli("predict", "export", PHOTO)
    try:
        modelyard.export("run", "onnx", "onnx")
    except modelyard.InputError as error:
        assert re.search(r"pip install( '[\w-]+>=[\d.]+'){3}$", str(error)), error
    else:
        raise AssertionError("onnx is not installed")


def git():
    """With the default model, and the other task that needs no extra."""
    assert command("train", "photos", "--out", "default") == 0
    assert modelyard.load("default").predict(PHOTO)[0]["label"] == "red"
    model = {"name": "test_resnet", "pretrained": False}
    routines = {kind: {"type": kind, "data": "photos"} for kind in ("classify", "contrastive")}
    task = {"type": "multitask", "model": model, "image_size": 32, "routines": routines}
    use({"task": task, "train": {"steps": 2, "batch_size": 4}}, PHOTO)


def anonymize():
    import gan_helpers

    Path("gan.yaml").write_text(json.dumps(gan_helpers.tiny(gan_helpers.fdh(Path("crops")))))
    cli("train", "gan.yaml", "--out", "run")
    cli("predict", "run", "crops/val", "--to", "painted")
    detector = "bodies={detector: detector, threshold: 1e-6}"
    detr().save_pretrained("detector")
    local = detector, "--target", "bodies", "--boxes", "review.detector=null"
    cli("anonymize", film("walk.mp4"), "--to", "covered", *local)
    cli("anonymize", PHOTO, "--to", "repainted", "--run", "run", *local)


def detr():
    import transformers as hf

    hf.DetrImageProcessor(size={"height": 64, "width": 64}).save_pretrained("detector")
    backbone = hf.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[4])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 2}
    config = hf.DetrConfig(backbone_config=backbone, id2label={0: "person"}, **sizes)
    return hf.DetrForObjectDetection(config)


def vlm():
    import pyarrow.parquet
    import vlm_helpers as helpers

    records = helpers.mixed("qwen2_vl")
    records.append(helpers.chat("<video>What moves?", "Nothing", videos=[film("walk.mp4")]))
    config = helpers.config("qwen2_vl", records, records, train={"steps": 2, "batch_size": 4})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records[:2]), "val.parquet")
    config["task"]["data"]["val"] = "val.parquet"
    use(config, PHOTO, "--prompt", "What is it?")


def parquet():
    import pyarrow.parquet

    rows = [{"image": f.read_bytes(), "label": f.parent.name} for f in Path("photos").glob("*/*")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "photos.parquet")
    train("task.data=photos.parquet")


def operator():
    import operator_helpers as helpers

    decoder = {"name": str(helpers.decoder()), "size": 8, "steps": 2}
    cli("train", helpers.config("clothes", "clothes", new=True), "--out", "dressed")
    config = helpers.config("scene", previews={"count": 1, "decoder": decoder})
    use(json.loads(config.read_text()), PHOTO, PHOTO)
    cli("export", "run", "--to", "pops", "--format", "pops")


def fid():
    """With random weights, in place of two large downloads."""
    from unittest.mock import patch

    import gan_helpers
    import torch
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
    from torchvision.models import vgg

    from modelyard.tasks.inpaint.metrics.extractors import Lpips

    with patch("torch.load"), patch("torch.nn.Module.load_state_dict"):
        inception = FeatureExtractorInceptionV3("inception", ["2048"], "unread")
    torch.save(inception.state_dict(), "inception.pth")
    metrics = {"during": [], "final": ["kid"], "networks": {"inception": "inception.pth"}}
    config = gan_helpers.tiny(gan_helpers.fdh(Path("crops")), metrics=metrics)
    assert "kid" in modelyard.train(config, "run")["final"]
    assert Lpips(vgg.make_layers(vgg.cfgs["D"]))(torch.zeros(1, 3, 16, 16)).isfinite().all()


def onnx():
    train()
    cli("export", "run", "--to", "export", "--format", "onnx")
    cli("predict", "export", PHOTO)


def transformers():
    import transformers as hf

    hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[8] * 3, depths=[1] * 3)).save_pretrained("model")
    hf.ConvNextImageProcessor().save_pretrained("model")
    train("task.model={name: ./model, pretrained: true}")
    cli("export", "run", "--to", "export", "--format", "hf")


def heic():
    import pillow_heif

    pillow_heif.from_pillow(Image.open(PHOTO)).save("photo.heic")
    train()
    cli("predict", "run", "photo.heic")


def serve():
    from urllib.request import ProxyHandler, Request, build_opener

    train()
    arguments = [Path(sys.prefix, "bin/modelyard"), "serve", "run", "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
            form = head + Path(PHOTO).read_bytes() + b"\r\n--edge--\r\n"
            kind = {"Content-Type": "multipart/form-data; boundary=edge"}
            answer = build_opener(ProxyHandler({})).open(Request(f"{url}/predict", form, kind))
            assert json.load(answer)[0]["label"] == modelyard.load("run").predict(PHOTO)[0]["label"]
        finally:
            server.terminate()
            server.wait()
    assert server.returncode == 0


def s3():
    import platformdirs

    tests = platformdirs.user_cache_path("modelyard-tests") / "rclone/bin"
    rclone = shutil.which("rclone") or shutil.which("rclone", path=tests)
    assert rclone, "The S3 server is rclone, which `make test` installs."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cli("pack", "photos", "--to", "root/bucket")
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    os.environ |= {**keys, "AWS_ENDPOINT_URL": f"http://{address}", "AWS_DEFAULT_REGION": "local"}
    serve = [rclone, "serve", "s3", "root", "--addr", address, "--auth-key", "key,secret"]
    with subprocess.Popen(serve) as server:
        try:
            time.sleep(2)
            train(data="s3://bucket/train-*.tar")
        finally:
            server.kill()


def sweep():
    rates = ["optimizer.lr=1e-4..1e-2", "--trials", 7]
    cli("sweep", "photos", "--out", "sweep", *TINY, *SHORT, "evaluation.every=1", *rates)
    assert len(Path("sweep/trials.csv").read_text().splitlines()) == 8


def tracked(name, pattern):
    """A tracker that fails only warns, so its files are looked for."""
    os.environ |= {"MLFLOW_TRACKING_URI": Path("mlruns").absolute().as_uri()}
    os.environ |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    train(f"tracking={name}")
    assert list(Path().glob(pattern))


JOBS = {
    **{job.__name__: job for job in (core, git, anonymize, vlm, operator, fid)},
    **{job.__name__: job for job in (onnx, transformers, heic, parquet, s3, serve, sweep)},
    "8bit": lambda: train("optimizer.type=adamw_8bit"),
    "demo": lambda: cli("demo"),
    "privacy": lambda: train("privacy={noise_multiplier: 1}"),
    "mlflow": lambda: tracked("mlflow", "mlruns/*/*/metrics/train/loss"),
    "tensorboard": lambda: tracked("tensorboard", "run/tensorboard/events.*"),
    "wandb": lambda: tracked("wandb", "run/wandb/offline-*/*.wandb"),
}

if __name__ == "__main__":
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), PACKAGE
    os.environ |= {f"MODELYARD_{name}": str(Path(name).absolute()) for name in ("CACHE", "KEYS")}
    rng = np.random.default_rng(0)
    for name, colour in {"red": (220, 40, 40), "blue": (40, 40, 220)}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(10):
            pixels = rng.normal(colour, 30, (64, 64, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    JOBS[sys.argv[1]]()
