"""What qualifies all results of a run."""

from shapeval.storage import Run, TrainingEntry


def collect_run_notes(run: Run) -> list[str]:
    """Describe what qualifies all rankings of ``run``: its completeness, training, failures, masks and accuracy.

    Returns:
        One sentence per note.
    """
    samples = run.samples[run.samples.index.isin(run.requested_samples)]
    failures = run.requested_failures
    unreadable_count = int((failures["method"] == "").sum())
    processed_count = len(samples) + unreadable_count
    requested_count = len(run.requested_samples)
    empty_mask_count = int((samples["mask"] == "empty").sum())
    outside_mask_count = int((samples["mask"] == "outside").sum())
    correctness = samples["correct"].dropna()

    notes = []
    if run.manifest.test_accuracy is not None:
        notes.append(f"The trained model's accuracy on the test split is {run.manifest.test_accuracy:.1%}.")
    if run.manifest.excluded_training_count:
        notes.append(
            f"The evaluation excludes {format_sample_count(run.manifest.excluded_training_count)} that the model or a "
            "learned explainer was trained or validated on. --include_training_images true includes them."
        )
    for label, method in run.manifest.methods.items():
        if method.training is not None:
            notes.append(_describe_training(label, method.training))
    if processed_count < requested_count and run.manifest.finished and run.manifest.requested.until_decided:
        notes.append(f"The result was decided after {processed_count:,} of {format_sample_count(requested_count)}.")
    elif processed_count < requested_count or not run.manifest.finished:
        notes.append(
            f"The run is unfinished: it has reached {processed_count} of {format_sample_count(requested_count)}."
        )
    if unreadable_count:
        notes.append(f"{format_sample_count(unreadable_count)} could not be read or classified.")
    for method, sample_names in failures[failures["method"] != ""].groupby("method")["sample"]:
        notes.append(f"{method} failed on {format_sample_count(sample_names.nunique())}.")
    if empty_mask_count:
        notes.append(
            f"The mask is empty on {format_sample_count(empty_mask_count)}, "
            "which the metrics that need a mask leave out."
        )
    if outside_mask_count:
        notes.append(
            f"The object lies outside the model's crop on {format_sample_count(outside_mask_count)}, "
            "which the metrics that need a mask leave out."
        )
    if (samples["mask"] == "none").any() and (run.scores["metric"] == "delta_f").any():
        notes.append("Without a mask, delta_f takes the whole image as the object.")
    if len(correctness):
        notes.append(
            f"The model is right on {correctness.sum():,} of the {format_sample_count(len(correctness))} with a label."
        )
    return notes


def _describe_training(label: str, training: TrainingEntry) -> str:
    direct_cost = f"the direct method's {training.direct_evaluation_count:,} evaluations per image"
    sentences = [
        f"{label} was trained on {training.image_count:,} images for {training.evaluation_count:,} model evaluations, "
        "which its cost per image omits.",
        f"It never breaks even with {direct_cost}."
        if training.break_even_image_count is None
        else f"It breaks even with {direct_cost} after {format_sample_count(training.break_even_image_count)}.",
        f"Its held-out loss is {training.loss_ratio:.2f} of the uniform map's.",
    ]
    if training.loss_ratio >= 1:
        sentences.append("It has learned nothing that holds on new images.")
    if training.explains_surrogate:
        sentences.append("Its maps explain a surrogate of the model, not the model itself.")
    return " ".join(sentences)


def format_sample_count(count: int) -> str:
    """Format ``count`` with its unit.

    >>> format_sample_count(1), format_sample_count(1200)
    ('1 sample', '1,200 samples')
    """
    return f"{count:,} sample{'' if count == 1 else 's'}"
