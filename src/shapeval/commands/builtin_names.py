"""The built-in names and their options, for the preflight check.

These tables repeat the registries and the parser, which cannot be imported without torch. A test keeps them equal.
"""

METHOD_OPTIONS = {
    "cpda": ["patch", "stride", "max_evals"],
    "pda": ["patch", "stride", "samples", "surround"],
    "occlusion": ["patch", "stride", "perturbation"],
    "lime": ["perturbation", "segments", "max_evals", "kernel_width"],
    "kernel-shap": ["perturbation", "segments", "max_evals"],
    "gradient-shap": ["backgrounds", "samples"],
    "deep-shap": ["backgrounds"],
    "gradient": [],
    "guided-backprop": [],
    "integrated-gradients": ["steps"],
    "smoothgrad": ["samples", "noise"],
    "gradcam": ["layer"],
    "gradcam-pp": ["layer"],
    "smooth-gradcam-pp": ["layer", "samples", "noise"],
    "eigencam": ["layer"],
    "maps": ["root"],
    "zero": [],
    "random": [],
    "centre": [],
}
PARTITION_SHAP_OPTIONS = ["max_evals"]
"""The options of ``shap-<perturbation>``, in addition to those of the perturbation."""

PERTURBATION_OPTIONS = {
    "mdp": [],
    "mdp-cell": ["cell"],
    "median-dp": [],
    "black": ["colour"],
    "white": ["colour"],
    "grey": ["colour"],
    "colour": ["colour"],
    "mean": [],
    "blur-K": ["kernel"],
    "box-K": ["kernel"],
    "telea": ["algorithm", "radius"],
    "navier-stokes": ["algorithm", "radius"],
    "road": ["noise"],
    "marginal": ["backgrounds"],
}

METRIC_OPTIONS = {
    "faithfulness": ["fills", "steps"],
    "faithfulness_correlation": ["perturbation", "subsets", "grid"],
    "grid_pointing": ["adaptive"],
    "randomisation": ["adaptive"],
    "stability": ["radius", "draws"],
    "residual": [],
    "residual_positive": [],
    "delta_f": ["perturbations"],
    "log_odds": [],
    "relevance_gain": ["fill", "steps"],
    "insertion": ["fill", "steps"],
    "deletion": ["fill", "steps"],
    "pointing": [],
    "mass": [],
}

_COMMON_DATA_OPTIONS = ["limit", "batch_size", "workers"]
DATA_OPTIONS = {
    "Folder": [
        "root",
        "masks",
        "class_names",
        "files",
        "mask_values",
        "value_range",
        "boxes",
        "regions",
        *_COMMON_DATA_OPTIONS,
    ],
    "Pets": ["root", "download", "masks", *_COMMON_DATA_OPTIONS],
    "Flowers": ["root", "download", "masks", *_COMMON_DATA_OPTIONS],
    "ImageNetS50": ["root", "download", "masks", *_COMMON_DATA_OPTIONS],
    "SHAPEval": ["range", "samples", "noise", "shuffles", *_COMMON_DATA_OPTIONS],
    "Task": ["name", "samples", *_COMMON_DATA_OPTIONS],
}

COMMAND_OPTIONS = [
    "--config",
    "--model",
    "--model.name",
    "--model.class_path",
    "--model.init_args",
    "--model.weights",
    "--model.pretrained",
    "--model.mean",
    "--model.std",
    "--model.size",
    "--model.class_names",
    "--model.head",
    "--model.resize_mode",
    "--model.display_channels",
    "--model.trust_code",
    "--model.lr",
    "--model.trunk_lr",
    "--data",
    "--methods",
    "--metrics",
    "--target",
    "--output",
    "--precision",
    "--batch_size",
    "--until_decided",
    "--margin",
    "--background",
    "--include_training_images",
    "--seed",
    "--seed_everything",
    "--out",
    "--pictures",
    "--format",
    "--save_values",
    "--wandb",
    "--patience",
    "--trainer",
]
"""The options of ``train`` and ``evaluate``, except ``--data.*``, ``--trainer.*`` and the help and print flags."""
LIST_OPTIONS = [
    "--model.mean",
    "--model.std",
    "--model.size",
    "--model.class_names",
    "--model.display_channels",
    "--methods",
    "--metrics",
    "--target",
]
"""The options that also have the appending form ``--option+``."""
