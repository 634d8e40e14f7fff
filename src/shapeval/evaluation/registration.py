"""Registration of a job in a run directory, with the identity that a resumed run must match."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shapeval.classifier.network import make_probe_input
from shapeval.evaluation.dependencies import hash_dependencies, hash_model_code
from shapeval.evaluation.evaluator import Evaluator
from shapeval.evaluation.plan import Step, create_method_entry, create_metric_entry
from shapeval.explainers import Explainer
from shapeval.hashing import hash_json, hash_weights
from shapeval.metrics import Metric
from shapeval.storage import Manifest, Probe, RunDirectory

PROBE_LOGIT_COUNT = 8


def build_run_identity(evaluator: Evaluator, data_identity: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest's ``identity``. The classifier's classes must be named or numbered."""
    classifier = evaluator.classifier
    plan = evaluator.plan
    assert classifier.classes is not None
    preprocessing = classifier.preprocessing
    return {
        "model": classifier.name,
        "weights": hash_weights(classifier.network),
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "size": preprocessing.resize_crop and preprocessing.resize_crop.to_json(),
        "head": classifier.head,
        "class_names": hash_json(classifier.classes.names),
        "output": plan.output,
        "target": plan.target,
        "seed": plan.seed,
        "data": data_identity,
    }


def register_evaluation(
    run_directory: RunDirectory,
    evaluator: Evaluator,
    data_identity: dict[str, Any],
    sample_names: list[str],
    trained: bool = False,
    reference_sources: Sequence[str] = (),
) -> None:
    """Resolve the precisions, and add the plan to the manifest, from which every rank then reads them.

    Args:
        run_directory: A run that this process has opened exclusively.
        evaluator: The plan, the model and the reference set.
        data_identity: What determines the dataset, as JSON.
        sample_names: The samples to evaluate, if known.
        trained: Whether the model was trained in this run. If so, results for earlier weights are archived.
        reference_sources: The hashes of the names of the reference set's images, if they come from the dataset.

    Raises:
        ShapevalError: If the run belongs to another model, dataset or setting.
    """
    identity = build_run_identity(evaluator, data_identity)
    model_code_hash = hash_model_code(evaluator.classifier.network.model)
    manifest = run_directory.read_manifest()
    has_same_weights = manifest.identity is not None and manifest.identity["weights"] == identity["weights"]
    reference_entry = run_directory.describe_reference(evaluator.reference, reference_sources)
    methods, metrics = evaluator.create_steps(manifest if has_same_weights else None)

    def add_dependencies(step: Step[Any]) -> Step[Any]:
        return replace(step, dependency_hash=hash_dependencies(step.component, reference_entry.changed_hash))

    image = evaluator.example.image
    logits = evaluator.classifier.compute_logits(make_probe_input(image[None]))
    run_directory.register_plan(
        {step.label: create_method_entry(add_dependencies(step)) for step in methods},
        {step.label: create_metric_entry(add_dependencies(step)) for step in metrics},
        identity,
        Probe(shape=list(image.shape), logits=logits[0, :PROBE_LOGIT_COUNT].tolist()),
        evaluator.reference,
        sample_names,
        trained,
        reference_entry,
        model_code_hash,
        evaluator.plan.until_decided,
        evaluator.plan.margin,
    )


def load_registered_steps(evaluator: Evaluator, manifest: Manifest) -> tuple[list[Step[Explainer]], list[Step[Metric]]]:
    """Return the steps with the keys that rank 0 has registered. A plug-in's state can differ between ranks."""
    methods, metrics = evaluator.create_steps(manifest)
    return (
        [replace(step, dependency_hash=manifest.methods[step.label].dependency_hash) for step in methods],
        [replace(step, dependency_hash=manifest.metrics[step.label].dependency_hash) for step in metrics],
    )
