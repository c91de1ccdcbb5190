"""Whether a model can express a task: by a construction, by a lower bound, or not known."""

import dataclasses
from typing import Literal

from hybrid_jax import mixers, tasks
from hybrid_jax.model import ModelConfig
from hybrid_jax.theory import bounds, catalogue
from hybrid_jax.theory.demands import demands
from hybrid_jax.theory.fitting import Fit
from hybrid_jax.theory.theorems import Theorem

_USUAL_WIDTH = 64
_FORMULAS = (
    "Hybrids with polynomial padding can evaluate formulas (Merrill, Li et al., theorem 3), but no "
    "weights are known for attention's part. FormulaEvaluator does that part in ordinary code."
)


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What is proved about one model on one task.

    Attributes:
      verdict: `expressible` only if `construct` can write weights into this very model.
      scope: where a lower bound binds: `at the tested sizes`, or only `as inputs grow`.
      reasons: a paragraph for each.
      theorems: those that rule it out.
    """

    verdict: Literal["expressible", "not expressible", "unknown"]
    scope: str = ""
    reasons: tuple[str, ...] = ()
    theorems: tuple[Theorem, ...] = ()

    @property
    def headline(self) -> str:
        return f"{self.verdict} {self.scope}".strip()

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.reasons])


def predict(task: tasks.Task | str, model: catalogue.Model) -> Prediction:
    """`model` is a config, or the names of its mixers, which leave the sizes to `sized_for`."""
    task = catalogue.as_task(task)
    config = model if isinstance(model, ModelConfig) else sized_for(task, model)
    fit = catalogue.best_fit(task, config)
    if fit and not fit.changes:
        return Prediction("expressible", reasons=(fit.circuit.summary, _extent(fit, config)))

    found = list(bounds.findings(demands(task), config))
    if binding := [finding for finding in found if finding.scope]:
        reasons = [f"{finding.text} {finding.theorem}" for finding in binding]
        if binding[0].scope == bounds.AS_INPUTS_GROW:
            reasons.append("The model may still succeed at the sizes that are tested.")
        theorems = tuple(finding.theorem for finding in binding)
        return Prediction("not expressible", binding[0].scope, tuple(reasons), theorems)

    reasons = ["No theorem here rules it out.", *(finding.text for finding in found)]
    padded = isinstance(task, tasks.BooleanFormula)
    return Prediction(
        "unknown",
        reasons=(" ".join(reasons), _FORMULAS if padded else catalogue.why_not(task, fit)),
    )


def sized_for(task: tasks.Task, layers: catalogue.Names) -> ModelConfig:
    """The least model of these mixers that has a construction, or else one at default sizes."""
    if fit := catalogue.best_fit(task, layers):
        return fit.config
    defaults = tuple(map(mixers.MixerConfig.named, catalogue.layer_names(layers)))
    return ModelConfig(width=_USUAL_WIDTH, layers=defaults)


def _extent(fit: Fit, config: ModelConfig) -> str:
    own = "" if config.compute_dtype == "float32" else ", although this one uses bfloat16"
    return (
        f"theory.construct writes these weights into this model, for the task's inputs of up to "
        f"{fit.length:,} tokens. They assume a model that computes in float32{own}."
    )
