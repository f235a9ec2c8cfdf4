"""The commands that use a trained model: predict and export."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from modelyard.cli import completion, output
from modelyard.cli.group import (
    PATH,
    as_json,
    checkpoint_option,
    command,
    device_option,
    given,
    overrides_argument,
    precision_option,
    sampling_options,
    split_arguments,
    trust_option,
    unknown_rate_option,
    weights_option,
)
from modelyard.errors import InputError
from modelyard.tasks import registry
from modelyard.tasks.registry import FORMATS

if TYPE_CHECKING:
    from modelyard.api.sources import ModelSource


@command(unknown_flags=True)
@click.argument(
    "arguments",
    nargs=-1,
    required=True,
    metavar="RUN|EXPORT INPUT...",
    shell_complete=completion.paths,
)
@click.option(
    "--to",
    type=PATH,
    metavar="PATH",
    help="A .csv or .jsonl file; or a folder, for both and for any images.",
)
@click.option(
    "--explain",
    is_flag=True,
    default=None,
    help="classify, multitask: draw a heat map of each image, into the folder --to.",
)
@unknown_rate_option
@click.option("--prompt", metavar="TEXT", help="vlm, operator: the question or the instruction.")
@precision_option
@click.option("--max-new-tokens", type=click.IntRange(1), help="vlm: the longest answer.")
@sampling_options
@click.option(
    "--seed",
    type=click.IntRange(0),
    multiple=True,
    help="vlm, operator, anonymize: each gives another result; repeatable except for vlm.",
)
@click.option(
    "--guidance",
    type=click.FloatRange(0),
    multiple=True,
    help="operator: above 1, follow the inputs more closely; repeatable.",
)
@click.option(
    "--steps", type=click.IntRange(1, 1000), help="operator: denoising steps; 1 gives the mean."
)
@click.option("--drop", metavar="SLOT", multiple=True, help="operator: let it invent this input.")
@click.option(
    "--gallery", type=PATH, metavar="DIR", help="operator: show the nearest of these images."
)
@click.option(
    "--decoder",
    metavar="MODEL",
    help="operator: render with this diffusers pipeline, or with none.",
)
@click.option("--ip-adapter", metavar="MODEL", help="operator: the decoder's IP-Adapter weights.")
@click.option(
    "--truncation",
    type=click.FloatRange(0, 2),
    help="anonymize: 0 is the mean look, 1 the full variety.  [default: 1]",
)
@click.option(
    "--multi-modal",
    is_flag=True,
    default=None,
    help="anonymize: truncate to one of 512 typical looks.",
)
@click.option(
    "--config", type=PATH, metavar="FILE", help="anonymize: what trained a DeepPrivacy2 checkpoint."
)
@device_option
@checkpoint_option
@weights_option
@trust_option
@as_json
def predict(arguments: tuple[str, ...], to: Path | None, as_json: bool, **options: Any) -> None:
    """Use a trained model. An INPUT is an image, a folder, a table or a JSONL file of records.

    \b
    modelyard predict run photos --to labels.csv              # classify
    modelyard predict run photos --to masks                   # multitask
    modelyard predict run photo.jpg --prompt "What is this?"  # vlm
    modelyard predict run cup.jpg wood.jpg --gallery photos   # operator

    In the place of RUN and INPUT, it also takes a pOps inference config, with its overrides.
    """
    from modelyard import api
    from modelyard.api.sources import is_usage_file
    from modelyard.config.job import JobConfig

    (model, *inputs), options = arguments, given(options)
    is_file = api.is_config(model) and Path(model).is_file()
    if model.startswith("--") or (is_file and not is_usage_file(Path(model))):
        config, _ = api.open_config(*split_arguments(arguments), None)
        if not isinstance(config, JobConfig):
            raise InputError("that config is for training. Train it, and give predict the run.")
        if options or to or as_json:
            raise click.UsageError("with a config, set its keys instead of these options")
        return registry.job_runner(config).run(config)
    if flags := [each for each in inputs if each.startswith("--")]:
        raise click.NoSuchOption(flags[0])
    if not inputs and "prompt" not in options:
        raise click.UsageError("Missing argument 'INPUT...'.")
    if "explain" in options and not (to or as_json):
        raise click.UsageError("--explain draws images. Add --to DIR.")
    folder = to.with_suffix("") if to and output.is_table_file(to) else to
    predictor = api.load(model, **options, **given({"to": folder}))
    output.predictions(predictor.stream(list(map(Path, inputs))), to, as_json)


@command()
@click.argument("run", type=PATH)
@overrides_argument
@click.option("--to", type=PATH, metavar="DIR", help="A new or empty folder.")
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    default="safetensors",
    show_default=True,
    help="hf is a folder that timm, transformers or peft loads; pops is learned_prior.pth.",
)
@click.option(
    "--merge", is_flag=True, default=None, help="hf: fold an adapter into its base model."
)
@click.option(
    "--dtype",
    type=click.Choice(["bf16", "fp16", "fp32"]),
    help="hf: the weights' type.  [default: the base's for --merge, or else fp32]",
)
@click.option(
    "--quantize", type=click.Choice(["int8", "fp16"]), help="onnx: make it smaller, and score it."
)
@click.option(
    "--data",
    metavar="DATA",
    help="onnx: score --quantize on this, not on the run's validation set.",
)
@click.option(
    "--max-drop",
    type=click.FloatRange(0),
    help="onnx: refuse a --quantize that lowers the first score by more.  [default: 0.05]",
)
@trust_option
@checkpoint_option
@weights_option
def export(run: Path, overrides: tuple[str, ...], to: Path | None, **choice: Any) -> None:
    """Write a run's model, with its labels and preprocessing.

    In the place of RUN, it also takes LLaMA-Factory's merge file, with its overrides. Its
    export_dir then stands for --to.
    """
    from modelyard.api.sources import find_model

    source = find_model(run, overrides)
    if not (to := to or source.exporting.get("to")):
        raise click.UsageError("Missing option '--to'.")
    write_export(source, to, **given(choice))


def write_export(run: "Path | ModelSource", to: Path | str, **options: Any) -> None:
    from modelyard import api

    api.export(run, Path(to), **options)
    output.announce(Path(to))
