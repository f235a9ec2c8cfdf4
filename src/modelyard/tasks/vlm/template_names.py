"""The names of conversation formats. A config is checked without importing torch."""

from typing import Literal

TemplateName = Literal[
    "chatml",
    "llama3",
    "qwen2_vl",
    "qwen2_audio",
    "qwen2_omni",
    "qwen3",
    "qwen3_nothink",
    "qwen3_vl",
    "qwen3_vl_nothink",
    "qwen3_omni",
    "qwen3_omni_nothink",
    "qwen3_asr",
    "qwen3_5",
    "qwen3_5_nothink",
    "qwen3_6",
    "qwen3_6_nothink",
    "step3_vl",
]
