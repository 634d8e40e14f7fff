"""Render the HTML templates of this package, and read the scripts and styles that they inline."""

import hashlib
from base64 import b64encode
from importlib.resources import files
from typing import Any

import jinja2

from shapeval.analysis import format_sample_count
from shapeval.report.glossary import describe_score
from shapeval.report.numbers import format_number
from shapeval.report.sentences import describe_direction
from shapeval.text import strip_absolute_paths


def render_template(name: str, **context: Any) -> str:
    """Render the template file ``name``. Every value of ``context`` is escaped unless it is marked as safe."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read_resources),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        describe_direction=describe_direction,
        describe_score=describe_score,
        format_number=format_number,
        format_sample_count=format_sample_count,
        strip_absolute_paths=strip_absolute_paths,
        compute_csp_hash=compute_csp_hash,
    )
    return environment.get_template(name).render(**context)


def read_resources(*names: str) -> str:
    """Concatenate the text files ``names`` of this package."""
    return "\n".join(files("shapeval.report").joinpath(name).read_text("utf-8") for name in names)


def compute_csp_hash(source: str) -> str:
    """Compute the hash by which the Content-Security-Policy permits an inline script or style sheet."""
    return f"sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
