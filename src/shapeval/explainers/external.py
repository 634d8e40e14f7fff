"""Methods from a Python call: a plain function, or an array of finished maps."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.base import BACKWARD_COST, Explainer
from shapeval.explainers.stored import PrecomputedMaps, resize_maps
from shapeval.query import Query
from shapeval.transfer import convert_to_tensor


class FunctionExplainer(Explainer):
    """Call ``function(images, targets)`` with one image ``(1, C, H, W)`` in [0, 1] and one class ``(1,)`` at a time.

    It returns ``(1, H, W)``, or ``(1, C, H, W)``, which is summed over the channels. A smaller map is upsampled.
    Its calls of the model are counted.
    """

    cache_name = "Function"
    backend_purpose = None

    function: Callable[..., Any]

    def uses_plugin(self) -> bool:
        return True

    def check(self, query: Query) -> None:
        try:
            self.attribute_batch([query])
        except ShapevalError:
            raise
        except Exception as error:
            raise ShapevalError(f"function(images, targets) raised {summarize_error(error)}") from error

    def attribute(self, query: Query) -> Tensor:
        def count_backward(gradient: Tensor) -> None:
            query.evaluation_count += BACKWARD_COST * len(gradient)

        def count_forward(module: nn.Module, _: Any, output: Any) -> None:
            logits = getattr(output, "logits", output)
            if module is query.predictor.classifier.network.model and isinstance(logits, Tensor) and logits.ndim:
                query.evaluation_count += len(logits)
                if logits.requires_grad:
                    logits.register_hook(count_backward)

        with register_module_forward_hook(count_forward), torch.enable_grad():
            return torch.stack([self._compute_map(query, target) for target in query.targets])

    def _compute_map(self, query: Query, target: Tensor) -> Tensor:
        image = query.image[None].clone()
        targets = target[None].clone()
        result = self.function(image, target=targets) if self._has_target_keyword() else self.function(image, targets)
        values = convert_to_tensor(result)
        values = values[0].sum(0) if values.ndim == 4 and len(values) == 1 else values
        return resize_maps(query, values, "The function's map of one image", target_count=1)[0]

    def _has_target_keyword(self) -> bool:
        """captum's ``attribute`` methods take other arguments before ``target``."""
        with suppress(ValueError):  # A built-in function has no signature.
            return "target" in inspect.signature(self.function).parameters
        return False


class ArrayMaps(PrecomputedMaps):
    """Maps in memory, by sample name. Their content is not part of the storage key: it is hashed per sample."""

    cache_name = "ArrayMaps"

    label: str
    maps: Mapping[str, Tensor]

    def describe(self) -> dict[str, Any]:
        return {"class": self.cache_name, "label": self.label}

    def check(self, query: Query) -> None:
        self.attribute(query)

    def read_maps(self, query: Query) -> tuple[Tensor, str]:
        return self.maps[query.host_sample.name], f"Each map of maps['{self.label}']"
