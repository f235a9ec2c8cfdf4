"""`init`, and the schema as an editor applies it."""

import functools
import json
from pathlib import Path

import jsonschema
import pytest
from operator_helpers import cli
from ruamel.yaml import YAML

import modelyard
from modelyard.cli.schema import schema_of
from modelyard.tasks.registry import BUILT_IN

pytestmark = pytest.mark.usefixtures("here")
RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*.yaml"))
read = YAML(typ="safe").load


@functools.cache
def validator(task):
    return jsonschema.Draft202012Validator(schema_of(task))


def fits(text):
    config = read(text)
    return validator(config["task"].get("type", "classify")).is_valid(config)


@pytest.mark.parametrize("task", ["classify", "multitask", "vlm", "anonymize", "operator"])
def test_init_writes_a_config_that_checks_and_fits_its_schema(task, here):
    assert cli("init", task, "--to", "sub/c.yaml") == 0
    assert cli("check", "sub/c.yaml", "--no-data") == 0
    text = Path("sub/c.yaml").read_text()
    name = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    jsonschema.Draft202012Validator(json.loads(Path("sub", name).read_text())).validate(read(text))

    config = modelyard.load_config("sub/c.yaml")
    assert config.task.type == task
    assert validator(task).is_valid(config.model_dump(mode="json"))
    assert f'"{here}/sub/' in config.task.model_dump_json()


def test_init_overwrites_nothing(capsys):
    Path("classify.schema.json").write_text("mine")
    assert cli("init") == 0
    Path("classify.yaml").write_text("edited")
    assert cli("init") == 2
    assert "classify.yaml exists" in capsys.readouterr().err
    assert Path("classify.yaml").read_text() == "edited"
    assert Path("classify.schema.json").read_text() == "mine"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_the_schema_accepts_each_recipe(recipe):
    assert fits(recipe.read_text())


@pytest.mark.parametrize("task", BUILT_IN)
def test_each_schema_refuses_an_unknown_key(task):
    assert fits(f"{{extends: base.yaml, task: {{type: {task}}}}}")
    assert not fits(f"{{extends: base.yaml, task: {{type: {task}, nonsense: 1}}}}")


@pytest.mark.parametrize(
    "text",
    [
        "{task: {data: a, model: resnet18}, privacy: 3, train: {ema: 0.99}}",
        "{task: {data: a}, tracking: wandb, runtime: {parallel: fsdp}}",
        "{task: {data: a}, tracking: {to: mlflow}}",
        "{task: {data: a}, seed: 1, train: {steps: '${seed}', batch_sizes: {train: '${seed}'}}}",
        "{task: {data: a, augment: {crop_scale: [0.5, '${seed}']}}, seed: 1}",
        "{task: {data: a}, optimizer: {lr: 0.1}, optimizers: {main: '${optimizer}'}}",
        "{task: {type: vlm, data: {train: [a, {path: b}], val: c}, lora: 4}}",
        "{task: {type: operator, data: a}}",
        "{extends: base.yaml, task: {type: multitask, routines: {a: {weight: 2}}}}",
    ],
)
def test_the_schema_accepts_what_the_loader_does(text):
    Path("base.yaml").write_text("task: {routines: {a: {type: segment, data: a}}}")
    Path("c.yaml").write_text(text)
    modelyard.load_config("c.yaml")
    assert fits(text)


@pytest.mark.parametrize(
    "text",
    [
        "{task: {}}",
        "{task: {data: a}, learning_rate: 1}",
        "{task: {data: a}, train: {steps: many}}",
        "{task: {data: a}, train: fast}",
        "{task: {data: a}, runtime: {device: tpu}}",
        "{task: {type: multitask, routines: {a: {type: segment, data: a, top_k: 2}}}}",
    ],
)
def test_the_schema_refuses_what_the_loader_does(text):
    with pytest.raises(modelyard.InputError):
        modelyard.load_config(read(text))
    assert not fits(text)
