"""Facts about a model that take a probe to find, kept between calls for as long as its layers are unchanged."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from shapeval.classifier import Network
from shapeval.classifier.network import describe_architecture
from shapeval.explainers.base import Explainer
from shapeval.query import Query

T = TypeVar("T")
_RESULTS: WeakKeyDictionary[Network, tuple[object, dict[Hashable, Any]]] = WeakKeyDictionary()


def memoize_by_architecture(network: Network, image: Tensor, key: Hashable, compute: Callable[[], T]) -> T:
    """Return the result of ``compute``, which runs again only if the layers or the image's shape have changed."""
    architecture = image.shape, describe_architecture(network.model)
    cached_architecture, results = _RESULTS.get(network, (None, {}))
    if cached_architecture != architecture:
        results = {}
        _RESULTS[network] = architecture, results
    if key not in results:
        results[key] = compute()
    return results[key]


def run_trial(explainer: Explainer, query: Query) -> None:
    """Run ``explainer`` once per architecture, to raise its errors early. The evaluations count as set-up."""
    predictor = query.predictor
    counts = predictor.evaluation_count, query.evaluation_count
    try:
        network = predictor.classifier.network
        memoize_by_architecture(network, query.image, repr(explainer), lambda: explainer.attribute(query) is not None)
    finally:
        predictor.evaluation_count, query.evaluation_count = counts
