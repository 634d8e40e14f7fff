"""The findings about single classes, in the words that the report, the console and W&B share."""

from shapeval.analysis import AnalysedRun
from shapeval.analysis.mean_maps import CORNER_DIVISOR
from shapeval.plotting import format_label

MAX_LISTED_CLASS_COUNT = 5


def describe_classes(run: AnalysedRun) -> list[str]:
    """Name the classes whose evidence is significantly concentrated in a corner, or lies off the object.

    Args:
        run: A finished or unfinished run.

    Returns:
        One sentence per finding, strongest first. There are none if every method is rejected.

    Example:
        ``print(*describe_classes(load_run("runs/pets")), sep="\\n")``
    """
    method = run.classes.method
    table = run.classes.table
    in_corner = table.dropna(subset="corner").sort_values("corner_fraction", ascending=False)
    off_object = table[table["is_off_object"]].sort_values("on_object")
    sentences = [
        f"When the model predicts {format_label('class', row.Index)}, {row.corner_fraction:.0%} of the evidence in the "
        f"maps of {method} lies in the {row.corner} corner, which is {1 / CORNER_DIVISOR**2:.0%} of the image. "
        "Look there for a tag or a watermark."
        for row in in_corner.head(MAX_LISTED_CLASS_COUNT).itertuples()
    ]
    sentences += [
        f"When the model predicts {format_label('class', row.Index)}, it looks off the object: the object covers "
        f"{row.object_area:.0%} of the image, but has {row.on_object:.0%} of the evidence in the maps of {method}."
        for row in off_object.head(MAX_LISTED_CLASS_COUNT).itertuples()
    ]
    if max(len(in_corner), len(off_object)) > MAX_LISTED_CLASS_COUNT:
        sentences.append(f"In all, {len(in_corner.index.union(off_object.index)):,} classes have such a finding.")
    if sentences and not run.recommendation.beats_controls:
        sentences.append(f"This run does not show that the maps of {method} reflect the model.")
    return sentences
