"""The `tracking` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from modelyard.config.section import Section


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class TrackingConfig(Section):
    """Where metrics go besides metrics.jsonl. A name alone is `to`."""

    shorthand = "to"

    to: Annotated[
        tuple[Literal["tensorboard", "mlflow", "wandb"], ...], BeforeValidator(_listed)
    ] = ()
    """Trackers by name. One that fails is dropped with a warning, and training goes on."""
    project: str = "modelyard"
    """MLflow's experiment, and Weights & Biases' project."""
    weight_images: bool = False
    """Draw the weights for TensorBoard at each evaluation."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.weight_images and "tensorboard" not in self.to:
            raise ValueError("weight_images needs tensorboard among the trackers in `to`")
        return self
