"""The names of the files and directories in a run. They are part of the stored format."""

DEFAULT_RUNS_DIRECTORY = "runs"

# In the run directory.
MANIFEST_FILE = "manifest.json"
REFERENCE_FILE = "reference.safetensors"
CONFIG_FILE = "config.yaml"
SCORES_FILE = "scores.csv"
SUMMARY_FILE = "summary.csv"
RECOMMENDATION_FILE = "recommendation.json"
LATEX_FILE = "summary.tex"
FAILURES_FILE = "failures.csv"
REPORT_FILE = "report.html"
SAMPLES_DIRECTORY = "samples"
FIGURES_DIRECTORY = "pictures"
ARCHIVE_DIRECTORY = "replaced"
CHECKPOINTS_DIRECTORY = "checkpoints"
ROAR_DIRECTORY = "roar"
WANDB_DIRECTORY = "wandb"
RUNTIME_DIRECTORY = ".live"

# In the figures directory.
CHARTS_DIRECTORY = "charts"

# In the checkpoints directory.
BEST_CHECKPOINT_FILE = "best.ckpt"
LAST_CHECKPOINT_FILE = "last.ckpt"
RECIPE_FILE = "recipe.json"
SURROGATE_DIRECTORY = "surrogate"

# In the ROAR directory.
ROAR_CONDITIONS_DIRECTORY = "conditions"
ROAR_ACCURACIES_FILE = "accuracies.csv"
ROAR_GAINS_FILE = "gains.csv"
ROAR_CORRELATIONS_FILE = "correlations.csv"

# In the runtime directory, after the rank.
LOCK_SUFFIX = ".lock"
PROGRESS_SUFFIX = ".done"

# In a sample directory. A map file is named by its method key.
RECORD_FILE = "record.json"
IMAGE_FILE = "image.png"
OVERVIEW_FILE = "overview.png"
ANNOTATIONS_FILE = "truth.safetensors"
MAP_SUFFIX = ".safetensors"

OUTPUT_NAMES = (
    CONFIG_FILE,
    REFERENCE_FILE,
    SCORES_FILE,
    SUMMARY_FILE,
    RECOMMENDATION_FILE,
    LATEX_FILE,
    FAILURES_FILE,
    REPORT_FILE,
    SAMPLES_DIRECTORY,
    FIGURES_DIRECTORY,
    CHECKPOINTS_DIRECTORY,
    ROAR_DIRECTORY,
    WANDB_DIRECTORY,
    ARCHIVE_DIRECTORY,
)
"""What a job writes besides the manifest. In a directory that is not a run, these names belong to the user."""
