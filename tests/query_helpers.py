"""Builders of images, models and queries that the tests of methods and metrics share."""

from contextlib import contextmanager

import torch
from torch import nn

import shapeval
from shapeval.explainers import get_explainers
from shapeval.inference import Predictor
from shapeval.query import Query
from shapeval.reference import Reference
from shapeval.sample import Sample

CONTRACT_PROBE_COUNT = 3
"""The images with which a model's contract is verified. They are set-up, and not part of ``evaluations``."""


def draw_uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def compute_channel_means(images):
    return images.mean((2, 3))


def compute_pixel_sum(images):
    return images.sum((1, 2, 3))[:, None]


class CountingModel:
    """Wrap a function from images to scores, and count the images that it receives."""

    def __init__(self, function):
        self.function = function
        self.image_count = 0

    def __call__(self, images):
        self.image_count += len(images)
        return self.function(images)


def explain_scores(model, images, method, **options):
    """Call ``shapeval.explain``. A module gets no normalisation, and its outputs are explained as they are."""
    classifier = shapeval.Classifier(model, 0, 1, head="scores") if isinstance(model, nn.Module) else model
    return shapeval.explain(classifier, images, method, progress=False, **options)


@contextmanager
def open_query(model, image, head="scores", target="predicted", colour=0.5, seed=0, **annotations):
    """Yield the query of one ``(C, H, W)`` image while its predictor is active."""
    predictor = Predictor(shapeval.Classifier(model, 0, 1, head=head), image)
    with predictor.activate():
        sample = Sample("sample", image, **annotations)
        yield Query(predictor, sample, Reference(torch.tensor([colour])), target, seed=seed)


def create_explainer(spec):
    return next(iter(get_explainers([spec]).values()))


def derive_method_seed(spec, image):
    """Return the seed that the method ``spec`` gets for ``image`` in a job with the default seed."""
    with open_query(compute_channel_means, image) as query:
        return create_explainer(spec).derive_seed(query)
