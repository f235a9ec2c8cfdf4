"""What layers keep of earlier tokens while the packed runner generates answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.engine.device.transfer import to_device
from modelyard.tasks.vlm.runners import delta_net
from modelyard.tasks.vlm.runners.attention import PackedLayout, sdpa


class KVCache:
    """Caches keys, values and delta nets' states. It takes the prompts, then a token of each."""

    def __init__(self, prompts: PackedLayout) -> None:
        self._prompts, back = prompts, np.arange(-max(prompts.lengths), 0)
        tokens = np.array(prompts.starts[1:])[:, None] + back
        self._visible = to_device(back >= -np.array(prompts.lengths)[:, None], prompts.device)
        self._places = prompts.places_of(tokens.clip(min=0))
        self._past: dict[nn.Module, list[Tensor]] = {}

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        if module not in self._past:
            self._past[module] = [x[0][:, self._places].transpose(0, 1) for x in (key, value)]
            return self._prompts.attend(module, query, key, value, settings)
        pairs = zip(self._past[module], (key, value), strict=True)
        key, value = self._past[module] = [torch.cat(pair, 2) for pair in pairs]
        mask = functional.pad(self._visible, (0, key.shape[2] - self._visible.shape[1]), value=True)
        return sdpa(query, key, value, attn_mask=mask[:, None, None], **settings)

    def recur(self, module: nn.Module, inputs: delta_net.DeltaInputs) -> Tensor:
        if module in self._past:
            output, *self._past[module] = delta_net.step(inputs, *self._past[module])
            return output
        chunks, count = self._prompts.chunks, len(self._prompts.lengths)
        output, states = chunks.run(inputs, final=True)
        assert states is not None
        self._past[module] = [chunks.tails(inputs)[:count], states[:count]]  # without the padding
        return output
