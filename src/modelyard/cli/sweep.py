"""The sweep command."""

from pathlib import Path

import click

from modelyard.cli.group import (
    PATH,
    command,
    config_arguments,
    device_option,
    dialect_option,
    split_arguments,
    trust_option,
    with_device,
)
from modelyard.console import log
from modelyard.errors import InputError, listing


@command(unknown_flags=True)
@config_arguments
@click.option("--out", type=PATH, metavar="DIR", required=True, help="The folder for all the runs.")
@click.option(
    "--trials",
    type=click.IntRange(1),
    metavar="N",
    help="How many points to try in all.  [default: every combination of the choices]",
)
@click.option(
    "--folds",
    type=click.IntRange(2, 100),
    metavar="K",
    help="Cross-validate each point, for a mean and a spread.",
)
@click.option("--no-prune", is_flag=True, help="Finish every trial, however poorly it starts.")
@device_option
@dialect_option
@trust_option
def sweep(
    arguments: tuple[str, ...],
    out: Path,
    trials: int | None,
    folds: int | None,
    no_prune: bool,
    device: str | None,
    dialect: str | None,
) -> None:
    """Try values for some keys, and rank the runs. The same command resumes.

    CONFIG or FOLDER is as for train. KEY=A,B,C gives choices, KEY=LOW..HIGH a range, and a plain
    KEY=VALUE holds for every trial. A range has whole numbers if both its ends are written so,
    and a log scale if it spans a factor of ten.

    \b
    modelyard sweep photos task.model=resnet18,resnet50 --out models
    modelyard sweep config.yaml optimizer.lr=1e-5..1e-3 --trials 20 --out rates
    modelyard sweep photos --folds 5 --out folds
    """
    from modelyard.sweep.configs import Configs
    from modelyard.sweep.space import grid_size, split_overrides

    sources, overrides = split_arguments(arguments)
    fixed, space = split_overrides(with_device(overrides, device))
    if not space and not folds:
        raise InputError("nothing is swept. Give KEY=A,B,C or KEY=LOW..HIGH, or --folds.")
    size = grid_size(space)
    if not (count := min(filter(None, (trials, size)), default=None)):
        raise InputError("a range needs --trials N, the number of points to try.")
    configs = Configs(sources, fixed, space, folds, dialect)
    first = configs.check()

    from modelyard.sweep.study import Study

    study = Study(space, first.seed)
    if space:
        log.info(f"sweeping:{listing([f'{key}: {axis}' for key, axis in space.items()], None)}")

    from modelyard.sweep import results
    from modelyard.sweep.search import Search

    click.echo(results.summary(Search(configs, first, study, not no_prune).run(out, count)))
