"""What a new GAN takes from `init_from`: all of the same networks, or what fits of a generator."""

from collections.abc import Mapping

from torch import Tensor

from modelyard.console import log
from modelyard.errors import InputError, listing

Tensors = Mapping[str, Tensor]


def starting_tensors(own: Tensors, offered: Tensors) -> dict[str, Tensor]:
    """`own` with the offered tensors that it takes. Neither holds a pretrained backbone's."""
    fitting = {
        name for name in own.keys() & offered.keys() if own[name].shape == offered[name].shape
    }
    if fitting == own.keys() == offered.keys():
        return dict(offered)
    theirs, ours = (
        {name for name in tensors if name.startswith("generator.")} for tensors in (offered, own)
    )
    if not theirs:
        raise InputError("init_from holds no generator. Give a run of task.type: anonymize.")
    copied = theirs & fitting
    if 2 * len(copied) <= len(theirs):
        raise InputError(
            f"init_from: only {len(copied)} of its {len(theirs)} generator tensors fit this "
            "generator. Configure the same task.generator, or one with a finer level added."
        )
    rest = "The discriminator starts" if copied == ours else "The rest and the discriminator start"
    log.info(f"init_from gave the generator {len(copied)} of {len(ours)} tensors. {rest} afresh.")
    if dropped := sorted(theirs - copied):
        log.info(f"These do not fit, and are left out:{listing(dropped)}")
    return {**own, **{name: offered[name] for name in fitting & {*copied, "embed_map"}}}
