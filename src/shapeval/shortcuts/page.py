"""Render ``shortcuts.html``, a self-contained page without scripts."""

from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from shapeval.plotting import render_colour_bar, render_image_tile, render_map_tile
from shapeval.report import compute_csp_hash
from shapeval.report.encoding import encode_image
from shapeval.shortcuts.concepts import Box
from shapeval.shortcuts.evidence import ARTEFACT_SIMILARITY
from shapeval.shortcuts.ranking import MIN_RELATIVE_EFFECT
from shapeval.shortcuts.records import Candidate, ClassSummary, SearchResult
from shapeval.shortcuts.search import MAX_TESTED_COUNT, MIN_CLASS_SIZE, MIN_OTHER_COUNT, ShortcutSearch
from shapeval.text import strip_absolute_paths

MAX_SHOWN_CLASS_COUNT = 100
MEAN_IMAGE_COUNT = 32
OUTLINE_COLOUR = "#ffd400"


class CropTiles(NamedTuple):
    """A sample's name, its crop, and the whole input with the crop outlined."""

    sample_name: str
    crop: Image.Image
    context: Image.Image


def render_crop_tiles(search: ShortcutSearch, candidate: Candidate) -> list[CropTiles]:
    """Render the example crops of ``candidate``."""
    tiles = []
    for sample, box in zip(search.read_samples(candidate.crops), candidate.crops.values(), strict=True):
        image = search.classifier.preprocessing.select_display(sample.image)
        tiles.append(
            CropTiles(sample.name, render_image_tile(image[box.slices]), _draw_box(render_image_tile(image), box))
        )
    return tiles


def list_notes(result: SearchResult) -> list[str]:
    """Describe what the search did not cover."""
    notes = []
    skipped_classes = [summary for summary in result.classes if not summary.is_searched]
    if skipped_classes:
        image_count = sum(len(summary.image_indices) for summary in skipped_classes)
        notes.append(
            f"Predicted classes that were not searched: {len(skipped_classes):,} of {len(result.classes):,}, with "
            f"{image_count:,} images. A class needs {MIN_CLASS_SIZE} distinct images, and {MIN_OTHER_COUNT} of others."
        )
    if result.untested_count:
        notes.append(
            f"Concepts that passed the screening but were not tested: {result.untested_count:,}. "
            f"Only the {MAX_TESTED_COUNT} with the largest screening effect are tested."
        )
    if result.failures:
        name, reason = next(iter(result.failures.items()))
        notes.append(f"Images that failed: {len(result.failures):,}. The first is '{name}': {reason}")
    return notes


def render_page(search: ShortcutSearch, result: SearchResult) -> str:
    """Return the HTML of the candidates and of the mean maps."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        encode_tile=_encode_tile,
        format_percent="{:.0%}".format,
        format_count="{:,}".format,
        format_effect="{:+.2f}".format,
        format_p_value=lambda value: "p < 0.001" if value < 0.001 else f"p = {value:.3f}",
    )
    resources = files("shapeval.shortcuts")
    style_files = files("shapeval.report") / "page.css", resources / "shortcuts.css"
    style = "".join(file.read_text("utf-8") for file in style_files)
    return environment.from_string((resources / "shortcuts.html").read_text("utf-8")).render(
        style=style,
        style_hash=compute_csp_hash(style),
        model_name=strip_absolute_paths(search.classifier.name),
        layer_name=search.extractor.layer.name,
        seed=search.data.seed,
        score_name="score" if search.classifier.head == "scores" else "probability",
        result=result,
        image_count=len(result.sample_names) - len(result.failures),
        notes=[strip_absolute_paths(note) for note in list_notes(result)],
        candidates=[
            candidate.evidence | {"tiles": render_crop_tiles(search, candidate)} for candidate in result.candidates
        ],
        classes=[_build_class_context(search, summary) for summary in result.classes[:MAX_SHOWN_CLASS_COUNT]],
        colour_bar=_render_positive_colour_bar(),
        artefact_similarity=ARTEFACT_SIMILARITY,
        min_relative_effect=MIN_RELATIVE_EFFECT,
        mean_image_count=MEAN_IMAGE_COUNT,
    )


def _build_class_context(search: ShortcutSearch, summary: ClassSummary) -> dict[str, Any]:
    images = torch.stack([sample.image for sample in search.read_samples(summary.image_indices[:MEAN_IMAGE_COUNT])])
    mean_image = search.classifier.preprocessing.select_display(images.mean(0))
    mean_map = torch.from_numpy(summary.mean_map)[None, None]
    values = functional.interpolate(mean_map, mean_image.shape[1:], mode="bilinear")[0, 0]
    return {  # The tiles are encoded here, so that only one class's pixels are in memory.
        "summary": summary,
        "mean_image": _encode_tile(render_image_tile(mean_image)),
        "mean_map": _encode_tile(render_map_tile(mean_image, values, limit=float(values.max()))),
        "peak_ratio": summary.mean_map.max() / (summary.mean_map.mean() or 1),
    }


def _render_positive_colour_bar() -> Image.Image:
    colour_bar = render_colour_bar()
    return colour_bar.crop((colour_bar.width // 2, 0, colour_bar.width, 1))


def _draw_box(image: Image.Image, box: Box) -> Image.Image:
    corners = box.left, box.top, box.left + box.width - 1, box.top + box.height - 1
    ImageDraw.Draw(image).rectangle(corners, outline=OUTLINE_COLOUR, width=max(1, min(image.size) // 64))
    return image


def _encode_tile(image: Image.Image) -> str:
    return encode_image(image)["source"]
