"""The model, methods and metrics behind `fixtures/references/results.safetensors`.

Release 0.1.0 computed that file in float32, with seed 3 and the targets [2, 0]. It holds the weights and inputs too,
and is never rewritten.
"""

from functools import cache
from pathlib import Path

import safetensors.torch
from torch import nn

from shapeval import Classifier
from shapeval.reference import Reference
from shapeval.sample import Sample

REFERENCE_DIRECTORY = Path(__file__).parent / "fixtures" / "references"
SEED = 3
TARGETS = [2, 0]
MEAN = [0.4, 0.5, 0.6]
STD = [0.2, 0.3, 0.25]
FILLS = [
    *("mdp", "mdp-cell", "median-dp", "black", "white", "grey", "mean"),
    *("blur-5", "box-5", "telea", "navier-stokes", "marginal"),
]
METHODS = {
    **{f"shap-{fill}": {"name": f"shap-{fill}", "max_evals": 120} for fill in FILLS},
    "shap-colour": {"name": "shap-colour", "colour": [0.1, 0.9, 0.3], "max_evals": 120},
    "cpda": {"name": "cpda", "patch": 8, "stride": 3},
    "cpda-budget": {"name": "cpda", "patch": 8, "stride": 2, "max_evals": 40},
    "pda": {"name": "pda", "patch": 6, "stride": 5, "samples": 3},
    "occlusion": {"name": "occlusion", "patch": 8, "stride": 4},
    "lime": {"name": "lime", "segments": 12, "max_evals": 100},
    "kernel-shap": {"name": "kernel-shap", "segments": 12, "max_evals": 100},
    "gradient-shap": {"name": "gradient-shap", "samples": 20},
    "integrated-gradients": {"name": "integrated-gradients", "steps": 12},
    "smoothgrad": {"name": "smoothgrad", "samples": 7},
    "smooth-gradcam-pp": {"name": "smooth-gradcam-pp", "samples": 7},
    **{
        name: {"name": name}
        for name in ("deep-shap", "gradient", "guided-backprop", "gradcam", "gradcam-pp", "eigencam")
    },
    **{name: {"name": name} for name in ("zero", "random", "centre")},
}
METRICS = [
    *("residual", "residual_positive", "log_odds", "pointing", "mass"),
    {"name": "relevance_gain", "steps": 10},
    *({"name": "relevance_gain", "steps": 10, "fill": fill} for fill in ("blur-5", "mdp", "telea", "marginal")),
    {"name": "delta_f", "perturbations": ["mdp", "median-dp", "black", "blur-15", "telea", "marginal"]},
]


class ResidualNet(nn.Module):
    """A stem with overlapping max-pooling, one residual block and a linear head."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.activation = nn.ReLU(inplace=True)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(width * 12 * 16, 4))

    def forward(self, images):
        features = self.pool(self.stem(images))
        residual = self.norm(self.conv(features))
        residual += features
        return self.head(self.activation(residual))


@cache
def _read_fixture():
    return safetensors.torch.load_file(REFERENCE_DIRECTORY / "results.safetensors")


def get_stored_tensors(prefix):
    """Return the fixture's tensors below ``prefix``, by the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in _read_fixture().items() if name.startswith(prefix)}


def create_reference_classifier(device="cpu"):
    module = ResidualNet()
    module.load_state_dict(get_stored_tensors("weights/"))
    return Classifier(module.eval().to(device), MEAN, STD)


def create_reference_samples():
    inputs = get_stored_tensors("inputs/")
    rows = zip(inputs["images"], inputs["originals"], inputs["masks"], inputs["truths"], strict=True)
    return [
        Sample(str(index), image, original, None, mask, truth)
        for index, (image, original, mask, truth) in enumerate(rows)
    ]


def create_reference_set():
    return Reference.from_images(get_stored_tensors("inputs/")["backgrounds"], cell=8)
