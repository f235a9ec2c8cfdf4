"""Tokens that a run adds to its base's tokenizer and embeddings."""

from typing import Any

import torch

from modelyard.errors import InputError
from modelyard.tasks.vlm.adapter_files import SavedAdapter
from modelyard.tasks.vlm.model_config import VlmModelConfig


class NewTokens:
    """Adds the config's tokens to the tokenizer, or if it has none, those of a saved adapter."""

    def __init__(self, model: VlmModelConfig, tokenizer: Any, saved: SavedAdapter | None) -> None:
        theirs, present = saved.added_tokens() if saved else [], tokenizer.get_added_vocab()
        lacking = [each for each in theirs if each["content"] not in present]
        if lacking and not (model.new_tokens or model.new_special_tokens):
            model = model.replace(
                new_tokens=[each["content"] for each in lacking if not each["special"]],
                new_special_tokens=[each["content"] for each in lacking if each["special"]],
            )
        self.model = model
        """The config, with an adapter's tokens."""
        tokens = [*model.new_tokens, *model.new_special_tokens]
        known = tokenizer.get_vocab() if tokens else {}
        pieces = [
            [known[token]] if token in known else tokenizer.encode(token, add_special_tokens=False)
            for token in tokens
        ]
        for group, special in ((model.new_tokens, False), (model.new_special_tokens, True)):
            tokenizer.add_tokens([each for each in group if each not in present], special)
        self._pieces = dict(zip(tokenizer.convert_tokens_to_ids(tokens), pieces, strict=True))
        for each in lacking:
            if tokenizer.convert_tokens_to_ids(each["content"]) != each["id"]:
                raise InputError(
                    f"task.lora.adapter has {each['content']} as token {each['id']}, and the "
                    "model's tokenizer does not. Name the adapter in task.model.processor too."
                )

    @torch.no_grad()
    def add_rows(self, model: Any, size: int | None) -> list[int]:
        """Make room for the tokens, or for `size` rows. Returns the rows that must be learnt.

        A token starts as the mean of those that used to spell it, or else of all.
        """
        old = len(model.get_input_embeddings().weight)
        needed = max(self._pieces, default=0) + 1
        if (size := max(size or old, needed)) != old:
            model.resize_token_embeddings(size, mean_resizing=False)
        rows = sorted({*self._pieces, *range(old, size)})
        for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            mean = weight[:old].mean(0, dtype=torch.float32) if rows else None
            for row in rows:
                pieces = [piece for piece in self._pieces.get(row, ()) if piece < old]
                weight[row] = weight[pieces].mean(0, dtype=torch.float32) if pieces else mean
        return rows

    def require_trained(self, model: Any) -> None:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if self._pieces and not any(each.requires_grad for each in layer.parameters()):
                raise InputError(
                    "task.model: new tokens cannot be learnt while the embeddings or the head are "
                    "frozen, by task.freeze or by a task.lora.adapter that does not train them"
                )
