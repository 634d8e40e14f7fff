"""Measure the shortcut search: its detection rate on tagged photos, its evaluation count and its peak memory.

python benchmarks/shortcuts.py detection --model cnn
python benchmarks/shortcuts.py cost --images 1000
"""

import argparse
import resource
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image, ImageDraw, ImageFont
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import shapeval
from shapeval.images import load_sample
from shapeval.shortcuts.concepts import Box

DEFAULT_PETS_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "oxford-iiit-pet"
MODELS = {"cnn": ("mobilenetv3_small_100", 224), "vit": ("vit_tiny_patch16_224", 128)}
TAG_KINDS = ("corner", "watermark", "random")
TAG_SIDE_FRACTION = 30 / 224
WATERMARK_OPACITY = 0.8
TAGGED_FRACTION = 0.5
"""Of the target breed's photos or, for an unrelated tag, of all photos."""
OTHER_TAGGED_FRACTION = 0.05


class Tag:
    """A seeded artefact: a 4 by 4 colour pattern in a corner or at random positions, or outlined white text."""

    def __init__(self, kind: str, image_side: int, generator: np.random.Generator) -> None:
        self.generator = generator
        if kind == "watermark":
            text = "©" + "".join(generator.choice(list("ABCDEFGHKMNPRSTUVWXYZ"), 5))
            font = ImageFont.load_default(image_side // 11)
            layer = Image.new("RGBA", (image_side, image_side))
            ImageDraw.Draw(layer).text((2, 2), text, "white", font, stroke_width=1, stroke_fill="black")
            pixels = torch.from_numpy(np.array(layer.crop(layer.getbbox()))).permute(2, 0, 1) / 255
            self.colours = pixels[:3]
            self.opacity = pixels[3:] * WATERMARK_OPACITY
        else:
            pattern = torch.from_numpy(generator.integers(0, 2, (1, 3, 4, 4))).float()
            self.colours = functional.interpolate(pattern, round(image_side * TAG_SIDE_FRACTION))[0]
            self.opacity = torch.ones(())
        self.max_origin = image_side - np.array(self.colours.shape[1:])
        self.origin = {
            "corner": np.where(generator.integers(0, 2, 2), self.max_origin - 2, 2),
            "watermark": (self.max_origin * [0.9, generator.random()]).astype(int),
            "random": None,
        }[kind]

    def add_to_images(self, images: Tensor) -> tuple[Tensor, list[Box]]:
        """Return tagged copies of ``images``, and the tag's box in each."""
        tagged_images = images.clone()
        boxes = []
        for image in tagged_images:
            origin = self.generator.integers(self.max_origin + 1) if self.origin is None else self.origin
            boxes.append(Box(*origin.tolist(), *self.colours.shape[1:]))
            image[boxes[-1].slices] = image[boxes[-1].slices].lerp(self.colours, self.opacity)
        return tagged_images, boxes


@dataclass
class Trial:
    """A model, the photos to search, the tag's box by sample name, and the model's measured reliance on the tag."""

    classifier: shapeval.Classifier
    images: Tensor
    tag_boxes: dict[str, Box]
    flip_rate: float
    accuracy: float

    def find_tag_rank(self, candidates: pd.DataFrame) -> int | None:
        """Return the first candidate of which at least half of the crops cover at least half of the tag."""
        for candidate, crops in candidates.groupby("candidate"):
            is_hit = [
                crop.sample in self.tag_boxes
                and self.tag_boxes[crop.sample].compute_overlap(Box(crop.top, crop.left, crop.height, crop.width))
                >= 0.5
                for crop in crops.itertuples()
            ]
            if np.mean(is_hit) >= 0.5:
                return candidate
        return None


class PetsExperiment:
    """The Pets photos, and a frozen pretrained backbone on which each trial fits a linear head."""

    def __init__(self, model_kind: str, directory: Path) -> None:
        name, self.image_side = MODELS[model_kind]
        options = {"img_size": self.image_side} if model_kind == "vit" else {}
        self.backbone = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
        config = self.backbone.pretrained_cfg
        self.classifier_options = {"mean": config["mean"], "std": config["std"], "size": self.image_side, "name": name}
        self.encoder = shapeval.Classifier(self.backbone, head="scores", **self.classifier_options)
        stems = {
            split: [line.split()[0] for line in (directory / f"annotations/{split}.txt").read_text().splitlines()]
            for split in ("trainval", "test")
        }
        all_stems = stems["trainval"] + stems["test"]
        self.is_training = np.arange(len(all_stems)) < len(stems["trainval"])
        self.breeds, self.labels = np.unique([stem.rpartition("_")[0] for stem in all_stems], return_inverse=True)
        self.images = torch.stack(
            [
                load_sample(stem, directory / f"images/{stem}.jpg", self.encoder.preprocessing).image
                for stem in all_stems
            ]
        )
        self.features = self.compute_features(self.images)

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> np.ndarray:
        return torch.cat([self.encoder.network(batch) for batch in images.split(8)]).numpy()

    def create_trial(self, kind: str, is_related: bool, seed: int) -> Trial:
        """Fit a head that predicts one breed for every tagged photo or, unless ``is_related``, the true breeds."""
        generator = np.random.default_rng([seed, TAG_KINDS.index(kind), is_related])
        target = seed % len(self.breeds)
        tagged_images, boxes = Tag(kind, self.image_side, generator).add_to_images(self.images)
        tagged_features = self.compute_features(tagged_images)
        fractions = np.where((self.labels == target) | (not is_related), TAGGED_FRACTION, OTHER_TAGGED_FRACTION)
        is_tagged = generator.random(len(self.labels)) < fractions
        labels = self.labels[self.is_training]
        if is_related:
            features = np.concatenate([self.features[self.is_training], tagged_features[self.is_training]])
            labels = np.concatenate([labels, np.full_like(labels, target)])
        else:
            features = np.where(is_tagged[:, None], tagged_features, self.features)[self.is_training]
        regression = LogisticRegression(max_iter=1000).fit(features, labels)
        head = nn.Linear(*regression.coef_.T.shape)
        head.load_state_dict({"weight": torch.tensor(regression.coef_), "bias": torch.tensor(regression.intercept_)})
        predictions = regression.predict(self.features)
        can_flip = ~self.is_training & (predictions != target)
        model = nn.Sequential(self.backbone, head)
        return Trial(
            shapeval.Classifier(model, class_names=self.breeds.tolist(), **self.classifier_options),
            torch.where(torch.from_numpy(is_tagged)[:, None, None, None], tagged_images, self.images),
            {str(index): boxes[index] for index in np.flatnonzero(is_tagged)},
            flip_rate=np.mean(regression.predict(tagged_features[can_flip]) == target),
            accuracy=np.mean((predictions == self.labels)[~self.is_training]),
        )


def measure_detection(arguments: argparse.Namespace) -> None:
    """Print one row per trial, then a summary. The search gets neither labels nor masks."""
    experiment = PetsExperiment(arguments.model, arguments.pets)
    rows = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.trials):
        for condition in arguments.conditions:
            is_related = condition != "unrelated"
            kind = condition if is_related else TAG_KINDS[seed // 3 % len(TAG_KINDS)]
            trial = experiment.create_trial(kind, is_related, seed)
            candidates = shapeval.find_shortcuts(trial.classifier, trial.images, seed=seed, progress=False)
            rank = trial.find_tag_rank(candidates)
            row = {"condition": condition, "seed": seed, "flip_rate": trial.flip_rate, "accuracy": trial.accuracy}
            rows.append(row | {"rank": rank or np.inf, "candidate_count": candidates["candidate"].nunique()})
            print(
                *(
                    f"{name}={value:.2f}" if isinstance(value, float) else f"{name}={value}"
                    for name, value in rows[-1].items()
                ),
                flush=True,
            )
    summary = (
        pd.DataFrame(rows)
        .groupby("condition", sort=False)
        .agg(
            trials=("seed", "size"),
            first=("rank", lambda ranks: (ranks == 1).sum()),
            top_three=("rank", lambda ranks: (ranks <= 3).sum()),
            reported=("rank", lambda ranks: np.isfinite(ranks).sum()),
            mean_flip_rate=("flip_rate", "mean"),
            min_flip_rate=("flip_rate", "min"),
            accuracy=("accuracy", "mean"),
            candidates=("candidate_count", "mean"),
        )
    )
    print(summary.round(2).to_string())


class ColourPatches(Dataset):
    """Noise images that are generated on demand, each with one patch in the colour of its class."""

    def __init__(self, image_count: int, colours: Tensor) -> None:
        self.image_count = image_count
        self.colours = colours

    def __len__(self) -> int:
        return self.image_count

    def __getitem__(self, index: int) -> Tensor:
        generator = torch.Generator().manual_seed(index)
        image = 0.45 + 0.1 * torch.rand(3, 64, 64, generator=generator)
        top, left = (8 * torch.randint(7, (2,), generator=generator)).tolist()
        image[:, top : top + 16, left : left + 16] = 0.5 + 0.5 * self.colours[index % len(self.colours), :, None, None]
        return image


class CountingColourModel(nn.Module):
    """Detect each class's colour, and count evaluations: 1 per image forward, and 2 per image backward."""

    def __init__(self, colours: Tensor) -> None:
        super().__init__()
        convolution = nn.Conv2d(3, len(colours), 1)
        convolution.load_state_dict({"weight": colours[:, :, None, None], "bias": torch.full([len(colours)], -0.8)})
        self.features = nn.Sequential(nn.AvgPool2d(8), convolution, nn.ReLU())
        self.evaluation_count = 0

    def forward(self, images: Tensor) -> Tensor:
        logits = 50 * self.features(images).sum((2, 3))
        self.evaluation_count += len(images)
        if logits.requires_grad:
            logits.register_hook(self.count_backward_pass)
        return logits

    def count_backward_pass(self, gradient: Tensor) -> None:
        self.evaluation_count += 2 * len(gradient)


def measure_cost(arguments: argparse.Namespace) -> None:
    """Print the evaluations per image, and the peak resident memory of this process on Linux."""
    colours = functional.normalize(torch.randn(arguments.classes, 3, generator=torch.Generator().manual_seed(0)))
    model = CountingColourModel(colours)
    images = ColourPatches(arguments.images, colours)
    candidates = shapeval.find_shortcuts(shapeval.Classifier(model, 0.5, 0.5), images, progress=False)
    print(
        f"{arguments.images:,} images, {arguments.classes} classes: {candidates['candidate'].nunique()} candidates, "
        f"{model.evaluation_count / arguments.images:.2f} evaluations per image, "
        f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    detection = subparsers.add_parser("detection", help=measure_detection.__doc__)
    conditions = [*TAG_KINDS, "unrelated"]
    detection.add_argument("--model", choices=MODELS, required=True)
    detection.add_argument("--conditions", nargs="+", choices=conditions, default=conditions)
    detection.add_argument("--trials", type=int, default=10)
    detection.add_argument("--first_seed", type=int, default=0)
    detection.add_argument("--pets", type=Path, default=DEFAULT_PETS_DIRECTORY)
    detection.set_defaults(measure=measure_detection)
    cost = subparsers.add_parser("cost", help=measure_cost.__doc__)
    cost.add_argument("--images", type=int, default=1000)
    cost.add_argument("--classes", type=int, default=10)
    cost.set_defaults(measure=measure_cost)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
