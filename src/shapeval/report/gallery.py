"""Encode the images, maps and curves of the samples that the page has room to show."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shapeval.analysis import AnalysedRun
from shapeval.errors import ShapevalError, summarize_error
from shapeval.plotting import is_strip_shaped
from shapeval.report.encoding import encode_image, encode_map, round_for_json
from shapeval.report.figures import MAX_TARGET_COUNT, MapGroup, read_image_panels, read_map_groups
from shapeval.report.selection import SelectionReason, list_displayable_samples, select_samples
from shapeval.storage import Run, ScoreEntry
from shapeval.text import strip_absolute_paths

MAX_CARD_COUNT = 150
MAX_THREAD_COUNT = 4
CURVE_DIGIT_COUNT = 4
REASON_DESCRIPTIONS: dict[SelectionReason, str] = {
    "worst": "of the worst-scoring",
    "misclassified": "misclassified",
    "off object": "with evidence off the object",
    "failed": "with a failure",
    "random": "at random",
}


def build_gallery(run: AnalysedRun, byte_budget: int) -> tuple[dict[str, Any], str]:
    """Build a card for each selected sample, until the cards fill ``byte_budget`` bytes of JSON.

    Returns:
        The cards by sample name, and a sentence on how they were selected, which is empty if all samples have one.
    """
    reasons = select_samples(run, MAX_CARD_COUNT)
    cards = {}
    # NumPy, zlib and Pillow release the GIL. Each thread holds one sample's maps at a time.
    executor = ThreadPoolExecutor(min(MAX_THREAD_COUNT, os.cpu_count() or 1))
    try:
        for sample, card in zip(reasons, executor.map(lambda sample: _build_card(run, sample), reasons), strict=True):
            byte_budget -= len(json.dumps(card))
            if byte_budget < 0:
                break
            cards[sample] = card
    finally:
        executor.shutdown(cancel_futures=True)
    return cards, _describe_selection([reasons[sample] for sample in cards], len(list_displayable_samples(run)))


def _describe_selection(reasons: list[SelectionReason], sample_count: int) -> str:
    if len(reasons) == sample_count:
        return ""
    if not reasons:
        return "The page has no room for pictures."
    counts = Counter(reasons)
    details = ", ".join(f"{counts[reason]} {text}" for reason, text in REASON_DESCRIPTIONS.items() if counts[reason])
    return f"The page holds the pictures of {len(reasons)} samples: {details}."


def _build_card(run: Run, sample: str) -> dict[str, Any]:
    try:
        image_panels = read_image_panels(run, sample, run.image(sample))
        groups = read_map_groups(run, sample)
    except (ShapevalError, OSError) as error:  # Users delete map files to save space. The scores remain valid.
        reason = strip_absolute_paths(summarize_error(error).replace(str(run.path), run.name))
        return {"images": [], "targets": [], "note": f"The maps cannot be drawn: {reason}"}
    score_entries = list(_iterate_score_entries(run, sample))
    target_count = len(run.target_names[sample])
    note = f"The first {MAX_TARGET_COUNT} of {target_count} explained classes are drawn."
    return {
        "isStrip": is_strip_shaped(image_panels[0].tile),
        "images": [{"title": panel.title, **encode_image(panel.tile)} for panel in image_panels],
        "targets": [_encode_group(group, [] if group.is_contrast else score_entries) for group in groups],
        "note": note if target_count > MAX_TARGET_COUNT else None,
    }


def _iterate_score_entries(run: Run, sample: str) -> Iterator[tuple[str, ScoreEntry]]:
    """Yield each method with each of its entries, without the scores and curves that another metric supplies."""
    entries = run.record(sample).scores
    shadowed_scores = run.manifest.list_shadowed_scores()
    for method, metric, key in run.manifest.list_score_locations():
        if key in entries:
            for name in (name for label, name in shadowed_scores if label == metric):
                entries[key].values.pop(name, None)
                entries[key].curves.pop(name, None)
            yield method, entries[key]


def _encode_group(group: MapGroup, score_entries: list[tuple[str, ScoreEntry]]) -> dict[str, Any]:
    """Encode one target's maps, and its ``scores`` and ``curves`` as rows of ``[name, method, value]``."""
    index = group.target_index
    maps = [] if group.truth is None else [{"title": "truth", "method": None, **encode_map(group.truth[index])}]
    for method, tensors in group.attributions.items():
        maps.append({"title": method, "method": method, **encode_map(tensors["values"][index])})
        if "negative" in tensors and tensors["negative"][index].any():
            maps.append({"title": f"negative: {method}", "method": method, **encode_map(tensors["negative"][index])})
    return {
        "name": group.title,
        "maps": maps,
        "scores": [
            [name, method, round_for_json(values[index])]
            for method, entry in score_entries
            for name, values in entry.values.items()
            if index < len(values)
        ],
        "curves": [
            [name, method, [round_for_json(value, CURVE_DIGIT_COUNT) for value in curves[index]]]
            for method, entry in score_entries
            for name, curves in entry.curves.items()
            if index < len(curves)
        ],
    }
