"""A transformers ViTPose model, which finds the keypoints of people in boxes."""

from collections.abc import Sequence

import numpy as np
import torch

from modelyard import hub
from modelyard.data.media.regions import Box
from modelyard.engine.device.hardware import choose_device

_BATCH = 16


class PoseModel:
    """Finds COCO's 17 keypoints."""

    def __init__(self, name: str, threshold: float, device: str) -> None:
        self.threshold, self.device = threshold, choose_device(device)
        advice = "Or give keypoints in --detections, and set generator.pose=null."
        with (
            hub.explained("generator.pose", name, advice),
            hub.loading("anonymize", f"The pose model {name}") as library,
        ):
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type != "vitpose" or config.num_labels != 17:
                raise ValueError("it is no ViTPose model with COCO's 17 keypoints")
            model = hub.load(library.VitPoseForPoseEstimation, name, dtype=torch.float32)
            self.processor = library.AutoImageProcessor.from_pretrained(name)
        self.model = model.to(self.device).eval()

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, boxes: Sequence[Box]) -> list[np.ndarray]:
        """For each box, rows of x and y in pixels of the image, and 1 if the point is visible."""
        found = []
        for start in range(0, len(boxes), _BATCH):
            sized = [[x, y, x1 - x, y1 - y] for x, y, x1, y1 in boxes[start : start + _BATCH]]
            inputs = self.processor(
                pixels.copy(), boxes=[sized], input_data_format="channels_last", return_tensors="pt"
            ).to(self.device)
            # ViTPose+ has an expert for each data set, and COCO's is the first.
            experts = torch.zeros(len(sized), dtype=torch.long, device=self.device)
            outputs = self.model(**inputs, dataset_index=experts)
            [people] = self.processor.post_process_pose_estimation(outputs, boxes=[sized])
            found += [
                np.column_stack([each["keypoints"], each["scores"] >= self.threshold])
                for each in people
            ]
        return found
