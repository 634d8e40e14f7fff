"""The English descriptions of runs and rankings that the report, the console and W&B share."""

from shapeval.analysis import MIN_SAMPLE_COUNT, Ranking, format_sample_count
from shapeval.storage import BackendEntry, Manifest

METRIC_DESCRIPTIONS = {
    "residual": "How far the map lies from the true map.",
    "residual_sum": "The residual, summed over the pixels.",
    "residual_std": "How unevenly the residual is spread over the pixels.",
    "residual_positive": "How far the map's positive part lies from the true map's.",
    "correlation": "How closely the map follows the true map, whatever its scale.",
    "sign_agreement": "How often the map has the true map's sign.",
    "delta_f": "How much the class's score drops when one cell of the object is removed.",
    "delta_f_object": "How much the class's score drops when the whole object is removed.",
    "log_odds": "How much the class's log-odds drop when the map's peak is covered.",
    "relevance_gain": "How well the map orders the pixels: insertion minus deletion.",
    "faithfulness": "How well the map orders the pixels: insertion minus deletion, averaged over several fills.",
    "faithfulness_correlation": "How closely the map's sum over a set of cells follows the drop when they are removed.",
    "grid_pointing": "The share of a class's map on its own tile, in a grid of images. Chance is one tile's share.",
    "grid_specificity": "That share, minus the share of the other classes' maps. It is 0 if the map ignores the class.",
    "randomisation": "The rank correlation of the map with that of a model whose weights are all random.",
    "randomisation_head": "The rank correlation of the map with that of a model whose last layer is random.",
    "stability": "The largest relative change of the map under slight noise. A constant map is perfect on it.",
    "insertion": "The class's mean score while the most relevant pixels are restored first.",
    "deletion": "The class's mean score while the most relevant pixels are removed first.",
    "pointing": "How often the map's peak lies on the object.",
    "mass": "The fraction of the map's positive relevance that lies on the object.",
}
ROLE_DESCRIPTIONS = {
    "check": "This is a sanity check. It ranks no method.",
    "localisation": "This locates the model's evidence. It ranks no method: a faithful map may lie off the object.",
}
DEFAULT_FILL_NAME = "the mean colour"


def describe_direction(ranking: Ranking) -> str:
    """Return ``higher is better`` or ``lower is better``."""
    return "higher is better" if ranking.higher_is_better else "lower is better"


def describe_inference(manifest: Manifest) -> str:
    """Describe a run's precisions and inference backends.

    Args:
        manifest: the run's manifest.

    Returns:
        One line, such as ``Precision: fp16 for maps, fp32 for scores. Backend: torch (fp16, cuda).`` It is empty if
        the manifest has no methods, metrics or backends.
    """
    map_precision = "/".join(sorted({method.precision for method in manifest.methods.values()}))
    score_precision = "/".join(sorted({metric.precision for metric in manifest.metrics.values()}))
    sentences = []
    if map_precision and score_precision and map_precision != score_precision:
        sentences.append(f"Precision: {map_precision} for maps, {score_precision} for scores.")
    elif map_precision or score_precision:
        sentences.append(f"Precision: {map_precision or score_precision}.")
    if manifest.backends:
        backends = ", ".join(_describe_backend(backend) for backend in manifest.backends)
        sentences.append(f"{'Backend' if len(manifest.backends) == 1 else 'Backends'}: {backends}.")
    return " ".join(sentences)


def describe_ranking(ranking: Ranking) -> list[str]:
    """State the conclusions of a ranking and their limits.

    Args:
        ranking: the ranking to describe.

    Returns:
        Sentences, starting with the best method.
    """
    if ranking.role in ROLE_DESCRIPTIONS:
        return [ROLE_DESCRIPTIONS[ranking.role], *_describe_exclusions(ranking)]
    sentences = [_describe_leader(ranking)]
    if ranking.role == "perturbation":
        sentences.append("This ranks perturbations, not maps: a larger drop can also mean a stranger image.")
    elif len(ranking.table) > 1 and ranking.table["n"].iloc[0] >= MIN_SAMPLE_COUNT:
        sentences += _describe_controls(ranking)
    sentences += _describe_exclusions(ranking)
    if ranking.uses_fill:
        sentences.append(f"The scoring fill is {ranking.fill or DEFAULT_FILL_NAME}.")
    return sentences


def _describe_backend(backend: BackendEntry) -> str:
    details = f"{backend.precision}, {backend.device}"
    if backend.fallback_reason:
        details += f"; fallback: {' '.join(backend.fallback_reason.split()).removesuffix('.')}"
    return f"{backend.name} ({details})"


def _describe_leader(ranking: Ranking) -> str:
    table = ranking.table
    leader = table.index[0]
    sample_count = table["n"].iloc[0]
    if len(table) == 1:
        return f"Only {leader} was scored, so there is nothing to compare."
    if sample_count < MIN_SAMPLE_COUNT:
        return (
            f"{leader} has the best mean, but with {format_sample_count(sample_count)} there are too few to say: "
            f"{MIN_SAMPLE_COUNT} are needed."
        )
    subject = f"The control {leader}" if table["control"].iloc[0] else leader
    tied_methods = [method for method in table.index[1:] if table["tied"][method]]
    if tied_methods:
        qualifier = f"but cannot be told apart from {join_names(tied_methods)}"
    else:
        qualifier = "and is significantly better than every other"
    return f"{subject} has the best mean over {format_sample_count(sample_count)}, {qualifier}."


def _describe_controls(ranking: Ranking) -> list[str]:
    table = ranking.table
    methods = table[~table["control"]]
    if methods.empty or not table["control"].any():
        return []
    open_methods = list(methods.index[~methods["beats_controls"]])
    if not open_methods:
        return ["Every method beats the controls."]
    return [f"Not shown to beat the controls on these samples: {join_names(open_methods)}."]


def _describe_exclusions(ranking: Ranking) -> list[str]:
    sentences = []
    if ranking.incomplete_sample_count:
        samples = format_sample_count(ranking.incomplete_sample_count)
        verb = "is" if ranking.incomplete_sample_count == 1 else "are"
        sentences.append(f"{samples} that not every method finished {verb} left out.")
    if ranking.excluded_methods:
        sentences.append(f"Left out, for lack of some of these samples: {join_names(ranking.excluded_methods)}.")
    return sentences


def join_names(names: list[str]) -> str:
    """Join at least one name as an English list."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
