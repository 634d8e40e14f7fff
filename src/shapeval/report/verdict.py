"""The recommendation and the findings about the model, in the words that the report, the console and W&B share."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from scipy import stats

from shapeval.analysis import MIN_SAMPLE_COUNT, AnalysedRun, Ranking, Recommendation, format_sample_count
from shapeval.analysis.statistics import ERROR_RATE
from shapeval.plotting import truncate_label
from shapeval.report.sentences import DEFAULT_FILL_NAME, join_names
from shapeval.storage import Run

MAX_ERROR_LENGTH = 300
MAX_CHANCE_KAPPA = 0.2
"""A model is near chance if its accuracy closes less than this part of the gap between chance and 1."""
CHECK_NAMES = {
    "grid_specificity": "grid pointing",
    "randomisation": "weight randomisation",
    "randomisation_head": "head randomisation",
}


@dataclass
class Verdict:
    """A run's answer in sentences.

    Attributes:
        headline: The first thing to read.
        details: The rest of the recommendation.
        findings: What the run shows about the model and about perturbations.
        is_decided: Whether the headline names a method that the evidence supports.
    """

    headline: str
    details: list[str]
    findings: list[str]
    is_decided: bool


def describe_recommendation(run: AnalysedRun) -> Verdict | None:
    """State the recommendation of ``run``, or return None if it has no scores to make one from."""
    recommendation = run.recommendation
    by_metric = {ranking.metric: ranking for ranking in run.rankings}
    has_ranking = recommendation.metric in by_metric and recommendation.sample_count > 0
    sentences = _describe_choice(recommendation, by_metric) if has_ranking else []
    if (run.rankings or recommendation.errors) and not has_ranking:
        sentences.append("No method is recommended: none has a score that ranks methods, such as faithfulness.")
    sentences += _describe_learned_methods(run, recommendation)
    sentences += [f"Rejected: {method}, because {reason}." for method, reason in recommendation.rejected.items()]
    for method, error in recommendation.errors.items():
        failed_count = run.requested_failures.query("method == @method")["sample"].nunique()
        sentences.append(
            f"{method} failed on {format_sample_count(failed_count)}: {truncate_label(error, MAX_ERROR_LENGTH)}"
        )
    sentences += _describe_checks(recommendation)
    chance_warning = _describe_chance_accuracy(run)
    if chance_warning:
        sentences.insert(0, chance_warning)
    if not sentences:
        return None
    findings = [*_describe_localisation(recommendation, by_metric), *_describe_perturbations(run.rankings)]
    is_decided = recommendation.decided and recommendation.best is not None and not chance_warning
    return Verdict(sentences[0], sentences[1:], findings, is_decided)


def _describe_choice(recommendation: Recommendation, rankings: dict[str, Ranking]) -> list[str]:
    best = recommendation.best
    if best is None:
        return ["No method can be recommended."]
    table = rankings[str(recommendation.metric)].table
    evidence = f"the best mean {recommendation.metric} over {format_sample_count(recommendation.sample_count)}"
    has_controls = bool(table["control"].any())
    if recommendation.decided:
        sentences = [f"Use {best}. It has {evidence}{', and beats the controls' if has_controls else ''}."]
    elif recommendation.sample_count < MIN_SAMPLE_COUNT:
        sentences = [f"Undecided: {best} has {evidence}, but a test needs at least {MIN_SAMPLE_COUNT}."]
    elif recommendation.beats_controls:
        sentences = [f"Use {best} for now. It has {evidence}{', and beats the controls' if has_controls else ''}."]
    else:
        sentences = [
            f"Undecided: among the methods, {best} has {evidence}, but it is not yet shown to beat the controls."
        ]
    checked_methods = [
        method
        for method in table.index
        if "pass" in recommendation.checks.get(method, {}).values() and method not in recommendation.rejected
    ]
    if set(recommendation.checks.get(best, {}).values()) == {"not applicable"}:
        sentences[0] += " But no sanity check could run on it, so it may ignore the model or the class."
        sentences += [f"The best method that passes a sanity check is {method}." for method in checked_methods[:1]]
    cheapest = recommendation.cheapest
    if cheapest != best:
        sentences.append(
            f"{cheapest} is about as good, within {recommendation.margin:.2g}, and costs the least: "
            f"{recommendation.costs[str(cheapest)]:,.0f} model evaluations per image"
            + (f" against {recommendation.costs[best]:,.0f}." if best in recommendation.costs else ".")
        )
    close_methods = [method for method in recommendation.within_margin if method != cheapest]
    open_methods = [method for method in recommendation.tied if method not in recommendation.within_margin]
    worse_methods = [method for method in recommendation.worse if method not in recommendation.within_margin]
    for title, methods in (
        (f"About as good as {best}", close_methods),
        (f"Tied with {best} so far", open_methods),
        (f"Worse than {best}", worse_methods),
    ):
        if methods:
            sentences.append(f"{title}: {join_names(methods)}.")
    if recommendation.additional_sample_count is not None:
        count = recommendation.additional_sample_count
        sentences.append(f"About {count:,} more sample{'' if count == 1 else 's'} would decide.")
    elif not recommendation.decided:
        sentences.append("The scores are so close that no practical number of samples would decide.")
    if not has_controls:
        sentences.append("No control was run. Add random and centre to see whether any method beats them.")
    return sentences + _describe_fill_dependence(recommendation, rankings)


def _describe_fill_dependence(recommendation: Recommendation, rankings: dict[str, Ranking]) -> list[str]:
    if rankings[str(recommendation.metric)].base_metric not in ("faithfulness", "relevance_gain"):
        return []
    orders = {
        ranking.fill or DEFAULT_FILL_NAME: tuple(
            method for method in ranking.list_ranked_methods() if method not in recommendation.rejected
        )
        for ranking in rankings.values()
        if ranking.base_metric == "relevance_gain"
    }
    if len(set(orders.values())) < 2:
        return []
    descriptions = [f"{', '.join(order)} under {fill}" for fill, order in orders.items()]
    return [f"The order changes with the fill: {'; '.join(descriptions)}."]


def _describe_learned_methods(run: Run, recommendation: Recommendation) -> list[str]:
    sentences = []
    for method in filter(None, dict.fromkeys([recommendation.best, recommendation.cheapest])):
        training = run.manifest.methods[method].training
        if training is not None:
            sentences.append(
                f"{method} also took {training.evaluation_count:,} model evaluations to train"
                + (", and explains a surrogate of the model." if training.explains_surrogate else ".")
            )
    return sentences


def _describe_checks(recommendation: Recommendation) -> list[str]:
    sentences = []
    for method in filter(None, dict.fromkeys([recommendation.best, recommendation.cheapest])):
        statuses = recommendation.checks.get(method, {})
        parts = []
        for status, verb in (
            ("pass", "passes"),
            ("undecided", "is undecided on"),
            ("not applicable", "has no score for"),
        ):
            names = [CHECK_NAMES[score] for score in statuses if statuses[score] == status]
            if names:
                parts.append(f"{verb} {join_names(names)}")
        if parts:
            sentences.append(f"Sanity checks: {method} {', and '.join(parts)}.")
    return sentences


def _describe_chance_accuracy(run: Run) -> str | None:
    """Chance is the accuracy of predictions that have the same frequencies but ignore the image."""
    samples = run.samples[run.samples.index.isin(run.requested_samples)].dropna(subset="correct")
    if len(samples) < MIN_SAMPLE_COUNT or samples["label"].nunique() < 2:
        return None
    frequencies = [samples[column].value_counts(normalize=True) for column in ("label", "prediction")]
    chance = float(pd.Series.mul(*frequencies, fill_value=0).sum())
    correct_count = int(samples["correct"].sum())
    is_significant = stats.binom.sf(correct_count - 1, len(samples), chance) < ERROR_RATE
    if is_significant or correct_count / len(samples) - chance >= MAX_CHANCE_KAPPA * (1 - chance):
        return None
    return (
        f"The model is near or below chance: right on {correct_count:,} of {format_sample_count(len(samples))}, "
        f"where guessing gets {chance:.0%}. Check its weights, preprocessing and class names before you read its maps."
    )


def _describe_localisation(recommendation: Recommendation, rankings: dict[str, Ranking]) -> list[str]:
    """Report the localisation of the evidence, by the maps of a method that is shown to reflect it."""
    best = recommendation.best
    templates = {
        "mass": "{mean:.0%} of the model's evidence lies on the object ({low:.0%} to {high:.0%})",
        "pointing": "the strongest evidence is on the object in {mean:.0%} of the images ({low:.0%} to {high:.0%})",
    }
    sentences = []
    for metric, template in templates.items():
        table = rankings[metric].table if metric in rankings else None
        if table is None or best not in table.index or not recommendation.beats_controls or table["n"][best] < 2:
            continue
        sentence = f"By the maps of {best}, {template.format(**table.loc[best])}."
        if "random" in table.index:
            sentence += f" A random map gets {table['mean']['random']:.0%}."
            if table["high"][best] < table["mean"]["random"]:
                sentence += " So the model relies on something other than the object."
        sentences.append(sentence)
    return sentences


def _describe_perturbations(rankings: Sequence[Ranking]) -> list[str]:
    return [
        f"Among the perturbations, {ranking.table.index[0]} has the best mean {ranking.metric}. That ranks no map."
        for ranking in rankings
        if ranking.role == "perturbation" and ranking.is_primary and len(ranking.table) > 1
    ]
