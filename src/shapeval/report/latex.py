"""The primary scores of a run as LaTeX tables."""

from collections.abc import Sequence

from shapeval.analysis import Ranking, Recommendation
from shapeval.report.numbers import choose_decimal_count

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would be arguments of the preceding line break.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
CAPTION = (
    r"Means over samples with 95\% confidence intervals. Among the scores that rank, bold marks the best mean, and "
    r"$\dagger$ those that a paired sign-flip test cannot tell from it (5\%, Holm's correction)."
)


def escape_latex(text: str) -> str:
    r"""Make ``text`` literal in LaTeX.

    >>> print(escape_latex("a_b & 100%"))
    a\_b \& 100\%
    """
    return "".join(character if character.isprintable() else " " for character in text).translate(LATEX_ESCAPES)


def format_latex_table(rankings: Sequence[Ranking], recommendation: Recommendation) -> str:
    """Return a booktabs table with a row per method and a column per primary score, and one for perturbations."""
    primary = [ranking for ranking in rankings if ranking.is_primary]
    groups = {
        "Method": sorted(
            (ranking for ranking in primary if ranking.role != "perturbation"),
            key=lambda ranking: ranking.role != "ranking",
        ),
        "Perturbation": [ranking for ranking in primary if ranking.role == "perturbation"],
    }
    return "\n".join(_format_table(title, group, recommendation) for title, group in groups.items() if group)


def _format_table(row_title: str, rankings: Sequence[Ranking], recommendation: Recommendation) -> str:
    is_control = {method: row["control"] for ranking in rankings for method, row in ranking.table.iterrows()}
    arrows = {True: r"$\uparrow$", False: r"$\downarrow$"}
    header = [
        row_title,
        *(f"{escape_latex(ranking.metric)} {arrows[ranking.higher_is_better]}" for ranking in rankings),
    ]
    rows = [
        [
            escape_latex(str(method))
            + " (control)" * bool(is_control[method])
            + " (rejected)" * (method in recommendation.rejected),
            *(_format_cell(ranking, str(method), recommendation) for ranking in rankings),
        ]
        for method in sorted(is_control, key=is_control.__getitem__)
    ]
    counts = [
        "Samples",
        *("--".join(map(str, sorted({ranking.table["n"].min(), ranking.table["n"].max()}))) for ranking in rankings),
    ]
    lines = [" & ".join(cells) + r" \\" for cells in (header, *rows, counts)]
    tabular = [r"\toprule", lines[0], r"\midrule", *lines[1:-1], r"\midrule", lines[-1], r"\bottomrule"]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{CAPTION}}}",
            rf"\begin{{tabular}}{{l{'r' * len(rankings)}}}",
            *tabular,
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _format_cell(ranking: Ranking, method: str, recommendation: Recommendation) -> str:
    table = ranking.table
    if method not in table.index:
        return "--"
    decimal_count = choose_decimal_count(table["mean"])
    mean, low, high = (f"{table[column][method]:z.{decimal_count}f}" for column in ("mean", "low", "high"))
    is_best = table["rank"][method] == 1
    is_tied = table["tied"].fillna(True)[method]
    if ranking.metric == recommendation.metric:
        is_best = method == recommendation.best
        is_tied = method in recommendation.tied
    if ranking.role in ("ranking", "perturbation") and method not in recommendation.rejected:
        mean = rf"\mathbf{{{mean}}}" if is_best else mean + r"^{\dagger}" * bool(is_tied)
    return f"${mean}$" + (rf" {{\scriptsize $[{low}, {high}]$}}" if table["n"][method] > 1 else "")
