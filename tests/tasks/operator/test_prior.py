"""The prior and its sampler against diffusers, and the encoder against transformers."""

import numpy as np
import pytest
import torch
from operator_helpers import (
    TOWER,
    VISION,
    WIDTH,
    kandinsky,
    noise,
    peer_prior,
    text_config,
    tokenizer,
)
from torch.nn import functional

from modelyard.errors import InputError
from modelyard.tasks.operator.config import EncoderConfig
from modelyard.tasks.operator.model import diffusion, shortcut
from modelyard.tasks.operator.model.encoder import FrozenEncoder
from modelyard.tasks.operator.model.prior import STATISTICS, Prior, PriorShape, merged
from modelyard.tasks.operator.scores import Retrieval

CPU = torch.device("cpu")


def twins(rank=0):
    peer, ours = peer_prior(layers=3), Prior(PriorShape(3, 16, 2, WIDTH, rank=rank))
    ours.load_state_dict(peer.state_dict(), strict=not rank)
    return peer, ours


def padded(peer, noisy, timesteps, conditions, lengths):
    """As pOps calls it: 77 tokens, a mask, and zeros for the embedding."""
    mask = torch.arange(77) < torch.tensor(lengths)[:, None]
    states = functional.pad(conditions, (0, 0, 0, 77 - conditions.shape[1]))
    return peer(noisy, timesteps, torch.zeros_like(noisy), states, mask).predicted_image_embedding


@pytest.mark.parametrize(("images", "texts"), [(2, ()), (12, ()), (1, (3, 9, 76))])
def test_output_and_gradients_equal_the_81_token_prior(images, texts):
    peer, ours = twins()
    noisy, target, timesteps = (
        torch.randn(3, WIDTH),
        torch.randn(3, WIDTH),
        torch.tensor([0, 417, 999]),
    )
    kept = torch.ones(3, images + 1, dtype=torch.bool)
    kept[0, 0] = kept[1, -1] = False
    states = [torch.randn(length, WIDTH) for length in texts]
    conditions, mask = ours.conditions(torch.randn(3, images, WIDTH), kept, states)
    assert not conditions[0, 0].any()
    seen = []
    ours.transformer_blocks[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    lengths = [images + each for each in texts or (0, 0, 0)]
    outputs = (
        ours(noisy, timesteps, conditions, mask),
        padded(peer, noisy, timesteps, conditions, lengths),
    )
    torch.testing.assert_close(*outputs)
    assert seen[0].shape[1] == max(lengths) + 4
    for output in outputs:
        functional.mse_loss(output, target).backward()
    torch.testing.assert_close(
        {name: each.grad for name, each in ours.named_parameters()},
        {name: each.grad for name, each in peer.named_parameters() if name not in STATISTICS},
    )


@pytest.mark.parametrize(("steps", "guidance"), [(25, 1.0), (25, 8.0), (7, 60.0), (2, 0.5)])
@torch.no_grad()
def test_sampling_equals_unclip_scheduler(steps, guidance):
    from diffusers import UnCLIPScheduler

    peer, ours = twins()
    conditions, generator = torch.randn(1, 2, WIDTH), torch.Generator().manual_seed(5)
    scheduler = UnCLIPScheduler(prediction_type="sample", clip_sample_range=10)
    scheduler.set_timesteps(steps)
    latent, times = torch.randn(1, WIDTH, generator=generator), scheduler.timesteps
    for time, following in zip(times, [*times[1:], None], strict=True):
        clean, free = (
            padded(peer, latent, time, each, [2]) for each in (conditions, 0 * conditions)
        )
        clean = free + guidance * (clean - free) if guidance > 1 else clean
        latent = scheduler.step(clean, time, latent, following, generator).prev_sample
    path = diffusion.path(steps, WIDTH, seed=5)[None]
    result = diffusion.sample(ours, conditions, None, path, torch.tensor([guidance]))
    # diffusers' last step multiplies by b / (1 - (1 - b)), which is 1.0005 in float32.
    exact = latent * (1 - scheduler.alphas_cumprod[0]) / scheduler.betas[0]
    torch.testing.assert_close(result, exact, atol=2e-5 * max(1, guidance), rtol=0)
    clean, some = torch.randn(2, 3, WIDTH), torch.tensor([0, 500, 999])
    noised = diffusion.noised(*clean, some)
    torch.testing.assert_close(noised, scheduler.add_noise(*clean, some), atol=1e-4, rtol=0)


@torch.no_grad()
def test_emphasis_guides_away_from_the_result_without_one_input():
    (peer, ours), conditions, path = twins(), torch.randn(1, 2, WIDTH), torch.randn(1, 1, WIDTH)
    full, second, free = (
        padded(peer, path[0], 999, conditions * torch.tensor(kept)[:, None], [2])
        for kept in ([1, 1], [0, 1], [0, 0])
    )
    result = diffusion.sample(ours, conditions, None, path, torch.tensor([3.0]), {0: 2.5})
    torch.testing.assert_close(result, free + 3 * (full - free) + 1.5 * (full - second))


def test_merged_adapters_equal_live_ones():
    peer, ours = twins(rank=2)
    ours.freeze("lora:2")
    trained = [each for each in ours.parameters() if each.requires_grad]
    assert len(trained) == 3 * 4 * 2
    for each in trained:
        torch.nn.init.normal_(each, std=0.3)
    peer.load_state_dict(merged(ours.state_dict()))
    given = torch.randn(2, WIDTH), torch.tensor([5, 700]), torch.randn(2, 2, WIDTH)
    torch.testing.assert_close(ours(*given), padded(peer, *given, [2, 2]))


def test_first_layers_train_with_the_input_projections():
    (ours := twins()[1]).freeze("first:2")
    trained = {name for name, each in ours.named_parameters() if each.requires_grad}
    assert {".".join(name.split(".")[: 1 + ("blocks" in name)]) for name in trained} == {
        *("transformer_blocks.0", "transformer_blocks.1", "positional_embedding", "prd_embedding"),
        *("proj_in", "embedding_proj", "encoder_hidden_states_proj"),
    }


@torch.no_grad()
def test_a_solved_shortcut_samples_a_linear_gaussian_operator():
    torch.manual_seed(0)
    inputs, turn = torch.randn(800, 2, WIDTH), torch.randn(WIDTH, WIDTH) / 8
    means = 0.6 * inputs[:, 0] + inputs[:, 1] @ turn
    targets = means + 0.5 * torch.randn_like(means)
    prior = Prior(PriorShape(1, 8, 2, WIDTH, shortcut=2))
    solved = shortcut.solve(inputs[:400], targets[:400], torch.arange(400))
    prior.shortcut.load_state_dict(solved)

    def misses(steps):
        paths = torch.randn(400, steps, WIDTH)
        return diffusion.sample(prior, inputs[400:], None, paths, torch.ones(400)) - means[400:]

    assert misses(1).std() < 0.2
    assert misses(50).std() == pytest.approx(0.52, abs=0.05)


def test_retrieval_equals_nearest_neighbours_whatever_the_batches():
    from scipy.spatial.distance import cdist

    torch.manual_seed(0)
    inputs, targets = torch.randn(30, 2, 6), torch.randn(30, 6)
    inputs += targets[:, None]
    results = targets + torch.randn(30, 6) / 2
    columns = {"result": results, "inputs": inputs, "target": targets, "loss": torch.ones(30)}
    columns |= {"index": torch.arange(30), "preview": torch.zeros(30, dtype=torch.bool)}
    metric = Retrieval({name: each[11:] for name, each in columns.items()}, "xy")
    metric.merge(Retrieval({name: each[:11] for name, each in columns.items()}, "xy"))
    guesses = {"": results, "_a": inputs[:, 0], "_b": inputs[:, 1], "_mean": inputs.mean(1)}
    for suffix, guess in guesses.items():
        distances = cdist(guess, targets, "cosine")
        recall = (distances.argmin(1) == np.arange(30)).mean()
        assert metric.values()[f"recall{suffix}"] == pytest.approx(recall)
        assert metric.values()[f"cosine{suffix}"] == pytest.approx(1 - distances.diagonal().mean())


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@torch.no_grad()
def test_a_whole_model_embeds_as_transformers_does(family, tmp_path):
    import transformers as library

    text = TOWER | {"vocab_size": 54, "max_position_embeddings": 12}
    text, more = (
        (text_config().to_dict(), {"projection_dim": 8}) if family == "CLIP" else (text, {})
    )
    settings = getattr(library, f"{family}Config")(text_config=text, vision_config=VISION, **more)
    model = getattr(library, f"{family}Model")(settings).eval()
    sizes = {"size": 32, "crop_size": 32} if more else {"size": {"height": 32, "width": 32}}
    processor = getattr(library, f"{family}ImageProcessor")(**sizes)
    for part in (model, processor, tokenizer()):
        part.save_pretrained(tmp_path)
    encoder, images = FrozenEncoder(EncoderConfig(name=tmp_path)), [noise(0), noise(1, (50, 90))]
    wanted = model.get_image_features(**processor(images, return_tensors="pt")).pooler_output
    torch.testing.assert_close(encoder.images([*map(np.asarray, images)], CPU), wanted)
    padding = {} if more else {"padding": "max_length", "max_length": 12}
    ids = tokenizer()("shiny", return_tensors="pt", **padding)["input_ids"]
    wanted = model.get_text_features(input_ids=ids)
    for each in (encoder, FrozenEncoder.of(encoder.card())):  # the second reads the cache
        states, pooled = each.text("shiny", CPU)
        torch.testing.assert_close(states, wanted.last_hidden_state[0, :7])
        torch.testing.assert_close(pooled, wanted.pooler_output[0])


def test_other_models_and_changed_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(InputError, match="Name a CLIP or SigLIP"):
        FrozenEncoder(EncoderConfig(name=tmp_path))
    card = FrozenEncoder(EncoderConfig(name=kandinsky())).card()
    with pytest.raises(InputError, match="no longer holds the weights"):
        FrozenEncoder.of(card | {"identity": "0"})
