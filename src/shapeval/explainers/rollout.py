"""Methods that trace the head's token back through the attention of a vision transformer."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shapeval.explainers.attention import AttentionMode, get_token_layout
from shapeval.explainers.backprop import SinglePassExplainer
from shapeval.query import Query, cache_logits, stack_targets


class TokenExplainer(SinglePassExplainer):
    """A method that gives one value per token of a vision transformer."""

    @abstractmethod
    def compute_token_values(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        """Return ``(N, T, tokens)`` for one batch."""

    def check(self, query: Query) -> None:
        get_token_layout(query.predictor)

    def compute_batch(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        return get_token_layout(queries[0].predictor).to_grids(self.compute_token_values(queries, images))


def multiply_readout(readout: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Return ``readout (I + M_last) ... (I + M_first)`` as ``(N, tokens)``, for a batch of each matrix.

    >>> multiply_readout(torch.tensor([1.0, 0.0]), [torch.tensor([[[0.0, 2.0], [0.0, 0.0]]])]).tolist()
    [[1.0, 2.0]]
    """
    rows = readout.to(matrices[0]).expand(len(matrices[0]), 1, -1)
    for matrix in reversed(matrices):
        rows = torch.baddbmm(rows, rows, matrix)
    return rows[:, 0]


class Rollout(TokenExplainer):
    """Attention rollout (Abnar and Zuidema 2020): the product of ``(A + I) / 2`` over blocks, equal for every class."""

    cache_name = "Rollout"
    backend_purpose = None

    def compute_token_values(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        predictor = queries[0].predictor
        backend = predictor.get_backend("layers")
        with torch.no_grad(), AttentionMode() as mode:
            logits = backend.forward(images)
        predictor.add_evaluations(len(images))
        cache_logits(queries, logits)
        values = multiply_readout(get_token_layout(predictor).readout, [weights.mean(1) for weights in mode.weights])
        return values[:, None].expand(-1, len(queries[0].target_indices), -1) / 2 ** len(mode.weights)


class Chefer(TokenExplainer):
    """Generic attention relevance (Chefer et al. 2021): rollout of the mean over heads of ``relu(A * dlogit/dA)``."""

    cache_name = "Chefer"

    def compute_token_values(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        predictor = queries[0].predictor
        mode = AttentionMode()
        logits = mode.run_forward(predictor, images.requires_grad_())
        cache_logits(queries, logits)
        relevances: list[Tensor] = []  # A backward pass appends them from the last block to the first.
        for weights in mode.weights:
            weights.register_hook(partial(_append_relevance, relevances, weights.detach()))
        values = []
        for _ in predictor.compute_gradients(logits, stack_targets(queries), mode.weights[0], scale=1):
            values.append(multiply_readout(get_token_layout(predictor).readout, relevances[::-1]))
            relevances.clear()
        return torch.stack(values, dim=1)


def _append_relevance(relevances: list[Tensor], weights: Tensor, gradient: Tensor) -> None:
    relevances.append((weights * gradient).relu_().mean(1))
