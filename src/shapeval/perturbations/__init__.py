"""Perturbations: what replaces the removed pixels of an image."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from shapeval.errors import make_unknown_name_error
from shapeval.options import instantiate_spec
from shapeval.perturbations.base import Filler, Perturbation
from shapeval.perturbations.blur import BoxBlur, GaussianBlur
from shapeval.perturbations.colour import ConstantColour, MeanColour
from shapeval.perturbations.inpaint import Inpaint
from shapeval.perturbations.marginal import Marginal
from shapeval.perturbations.mdp import MDP, CellMDP, MedianDP
from shapeval.perturbations.road import Road

__all__ = [
    "PERTURBATIONS",
    "Filler",
    "Perturbation",
    "PerturbationOption",
    "get_perturbation",
    "instantiate_perturbation",
]

PERTURBATIONS: dict[str, Callable[..., Perturbation]] = {
    "mdp": MDP,
    "mdp-cell": CellMDP,
    "median-dp": MedianDP,
    "black": partial(ConstantColour, colour=0),
    "white": partial(ConstantColour, colour=1),
    "grey": partial(ConstantColour, colour=0.5),
    "colour": ConstantColour,
    "mean": MeanColour,
    "blur-K": GaussianBlur,
    "box-K": BoxBlur,
    "telea": partial(Inpaint, algorithm="telea"),
    "navier-stokes": partial(Inpaint, algorithm="navier-stokes"),
    "road": Road,
    "marginal": Marginal,
}


def _create_builtin(name: str, **options: Any) -> Perturbation:
    match = re.fullmatch(r"(.+-)(\d+)", name)
    if match and f"{match[1]}K" in PERTURBATIONS:
        return PERTURBATIONS[f"{match[1]}K"](**{"kernel": int(match[2])} | options)
    if name not in PERTURBATIONS:
        raise make_unknown_name_error("perturbation", name, PERTURBATIONS)
    return PERTURBATIONS[name](**options)


def instantiate_perturbation(spec: Any) -> tuple[str, Perturbation]:
    """Return the label and the perturbation for a name such as ``blur-15``, a mapping with options, or a class path."""
    return instantiate_spec(spec, Perturbation, _create_builtin)  # type: ignore[type-abstract]


def get_perturbation(spec: Any) -> Perturbation:
    """Return the perturbation for a name such as ``blur-15``, a mapping with options, or a class path."""
    return instantiate_perturbation(spec)[1]


PerturbationOption = Annotated[Any, BeforeValidator(get_perturbation)]
"""The type of an option that is given as a spec and holds a perturbation."""
