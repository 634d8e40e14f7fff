"""Regenerate ``docs/report.png``: the report on a small CNN that has learned a corner tag in synthetic images."""

import shutil
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from torch import Tensor, nn

import shapeval

SIZE = 64
CLASS_NAMES = ["disc", "ring", "square"]
TAGGED_CLASS = CLASS_NAMES.index("square")
SCREENSHOT_PATH = Path(__file__).with_name("report.png")


def create_images(count: int, tagged_fraction: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draw a shape per image. Every square has a tag, and so has ``tagged_fraction`` of the other shapes.

    Returns:
        The images, the labels, the masks of the shapes, and whether each image is tagged.
    """
    labels = torch.arange(count) % len(CLASS_NAMES)
    grid = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    offsets = grid - torch.randint(28, 42, (count, 2, 1, 1))
    distances = torch.where(labels[:, None, None] == TAGGED_CLASS, offsets.abs().amax(1), offsets.float().norm(dim=1))
    masks = distances < 13
    is_hole = (labels[:, None, None] == CLASS_NAMES.index("ring")) & (distances < 7)
    backgrounds = nn.functional.interpolate(torch.rand(count, 3, 4, 4), SIZE, mode="bilinear")
    colours = torch.tensor([0.8, 0.65, 0.2]) + 0.2 * torch.rand(count, 3)
    images = 0.2 * backgrounds + torch.tensor([0.1, 0.25, 0.35])[:, None, None]
    images = torch.where((masks & ~is_hole)[:, None], colours[:, :, None, None], images)
    is_tagged = (labels == TAGGED_CLASS) | (torch.rand(count) < tagged_fraction)
    images[is_tagged, :, 3:13, 3:13] = torch.tensor([1.0, 0.1, 0.5])[:, None, None]
    return images, labels, masks, is_tagged


def train_classifier() -> shapeval.Classifier:
    """Train with every tagged image labelled as a square, so that the model relies on the tag."""
    blocks = [nn.Sequential(nn.Conv2d(width, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()) for width in (3, 16, 16)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(CLASS_NAMES)))
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        images, labels, _, is_tagged = create_images(24, tagged_fraction=0.3)
        labels[is_tagged] = TAGGED_CLASS
        optimiser.zero_grad()
        nn.functional.cross_entropy(model((images - 0.5) / 0.25), labels, label_smoothing=0.05).backward()
        optimiser.step()
    return shapeval.Classifier(model.eval(), 0.5, 0.25, class_names=CLASS_NAMES)


def measure_tag_effect(classifier: shapeval.Classifier) -> float:
    """Return the fraction of tagged images of the other classes that are assigned to the tagged class."""
    images, labels, _, _ = create_images(90, tagged_fraction=1)
    predictions = classifier.network(images[labels != TAGGED_CLASS]).argmax(1)
    return float((predictions == TAGGED_CLASS).float().mean())


def save_screenshot(report_path: Path) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)
        page.goto(report_path.as_uri())
        page.wait_for_selector("canvas:not([data-painted])", state="detached")
        page.screenshot(path=SCREENSHOT_PATH, full_page=True)
        browser.close()


def main() -> None:
    torch.manual_seed(0)
    classifier = train_classifier()
    images, labels, masks, _ = create_images(60, tagged_fraction=0.15)
    print(f"{measure_tag_effect(classifier):.0%} of the discs and rings are called squares once they are tagged.")
    methods = [{"name": "shap-mean", "max_evals": 200}, {"name": "occlusion", "patch": 12, "stride": 4}, "gradcam"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "shapes")
        shapeval.evaluate(classifier, images, methods, ["relevance_gain"], labels=labels, masks=masks, out=path)
        save_screenshot(path / "report.html")


if __name__ == "__main__":
    main()
