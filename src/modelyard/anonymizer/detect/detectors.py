"""Opening detectors and the segmenter."""

from pathlib import Path

from modelyard.anonymizer.config import FacesConfig, SearchConfig, key_of
from modelyard.anonymizer.detect.base import Detector, Outliner
from modelyard.errors import InputError
from modelyard.hub import cause_of

_YUNET_FILE = "face_detection_yunet_2023mar.onnx"


def open_detector(subject: str, search: SearchConfig, device: str = "auto") -> Detector:
    try:
        if (file := _onnx_file(search.detector)) is None:
            from modelyard.anonymizer.detect.transformer import TransformerDetector

            return TransformerDetector(subject, search, device)
        if subject != "faces":
            raise ValueError("ONNX files are taken for faces only")
        from modelyard.anonymizer.detect.faces import FaceNetwork

        return FaceNetwork(file, search, device)
    except InputError:
        raise
    except Exception as error:  # The hub, transformers and onnxruntime share no base class.
        local = "FILE.onnx (YuNet or CenterFace)" if subject == "faces" else "FOLDER"
        raise InputError(
            f"The detector {search.detector} cannot be loaded: {cause_of(error)}\n"
            f"Give a downloaded one as {key_of(subject)}.detector={local}, or bring your own "
            "detections with --detections COCO.json."
        ) from error


def open_segmenter(name: str, device: str) -> Outliner:
    from modelyard.anonymizer.detect.outlines import Segmenter  # which needs torch

    return Segmenter(name, device)


def _onnx_file(name: str) -> Path | None:
    if name == FacesConfig().detector:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, _YUNET_FILE))
    path = Path(name)
    if path.is_file():
        return path
    if not path.is_dir() or (path / "config.json").exists():
        return None
    files = list(path.glob(_YUNET_FILE)) or list(path.glob("*.onnx"))
    if len(files) != 1:
        raise ValueError(f"the folder holds no config.json, and {len(files)} ONNX files")
    return files[0]
