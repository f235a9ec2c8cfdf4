"""What the transformers models that detect and outline have in common."""

from typing import Any

from modelyard.engine.config import RuntimeConfig
from modelyard.engine.device.hardware import Hardware, choose, choose_device, tune_allocator
from modelyard.engine.features import FeatureCache, digest


def prepare(device: str) -> Hardware:
    hardware = choose(RuntimeConfig(), choose_device(device), local_ranks=1)
    tune_allocator(hardware.device)
    return hardware


def cache_for(model: Any, processor: Any, hardware: Hardware) -> FeatureCache:
    settings = model.config.to_json_string() + processor.to_json_string()
    return FeatureCache(f"{digest(model)} {settings} {hardware.precision}", hardware.device, 1)
