"""``auto``: the methods that suit a model's architecture."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.attention import is_vision_transformer
from shapeval.explainers.base import Explainer
from shapeval.query import Query, predict_queries

TRANSFORMER_METHODS = ("mask-ascent", "libra", "chefer", "shap-mean")
OTHER_METHODS = ("mask-ascent", "shap-mean", "lime", "gradcam")


class DefaultMethods(Explainer):
    """A placeholder for the default methods of the model's architecture. An evaluator replaces it with them."""

    cache_name = "DefaultMethods"

    def attribute(self, query: Query) -> Tensor:
        raise ShapevalError(
            "'auto' stands for a list of methods. Pass it to explain() or evaluate(), or name a method."
        )


def expand_default_methods(explainers: Mapping[str, Explainer], query: Query) -> dict[str, Explainer]:
    """Replace ``auto`` with its methods. A label that is also listed keeps the options that it has there."""
    expanded: dict[str, Explainer] = {}
    for label, explainer in explainers.items():
        if isinstance(explainer, DefaultMethods):
            expanded |= {name: method for name, method in _select_methods(query) if name not in explainers}
        else:
            expanded[label] = explainer
    return expanded


def _select_methods(query: Query) -> Iterator[tuple[str, Explainer]]:
    from shapeval.explainers import get_explainers  # The registry imports this module.

    predict_queries([query])  # An image on which the model fails must not remove methods.
    names = TRANSFORMER_METHODS if is_vision_transformer(query.predictor) else OTHER_METHODS
    for label, explainer in get_explainers(names).items():
        try:
            explainer.check(query)
        except ShapevalError:  # The model lacks gradients or layers.
            continue
        yield label, explainer
