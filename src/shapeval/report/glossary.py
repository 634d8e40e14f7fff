"""The definitions that the page shows beside each term, score and method."""

from shapeval.analysis import split_score_name
from shapeval.explainers import EXPLAINERS
from shapeval.explainers.partition import PartitionShap
from shapeval.report.sentences import METRIC_DESCRIPTIONS
from shapeval.storage import Manifest, MethodEntry

FILL_DEFINITION = (
    "What replaces the pixels that a score removes: the mean colour, a blur (blur-51), or values interpolated from "
    "their neighbours (road). Each fill favours the methods that use it themselves."
)
CONTROL_DEFINITION = "A map that is made without the model. A method that does not beat it explains nothing."
TERM_DEFINITIONS = {
    "scoring fill": FILL_DEFINITION,
    "fill": FILL_DEFINITION,
    "control": CONTROL_DEFINITION,
    "controls": CONTROL_DEFINITION,
    "evaluations": (
        "The number of images that a method sends through the model to explain one sample. The CSV files call them "
        "passes. The recommendation also counts each backward pass, as two."
    ),
    "seconds": "The mean wall time per sample. It depends on the machine and its load.",
    "95% interval": (
        "The range that contains the true mean with 95% confidence. The tests compare methods sample by sample, so "
        "they can separate two methods whose intervals overlap."
    ),
    "tied": "A paired test cannot tell this method from the best one on these samples.",
    "about as good": "Shown to trail the best method by less than the margin: by default a tenth of its lead.",
    "worse": "A paired test shows that this method is worse than the recommended one.",
    "rejected": "Shown to fail a sanity check, or not to beat a control.",
    "grid pointing": "Images of different classes are tiled. The map of each class must lie on that class's own tile.",
    "weight randomisation": "All weights are drawn anew. The map must change, or it does not depend on the model.",
    "head randomisation": "The last layer is drawn anew. The map must change, or it does not depend on the class.",
    "evidence": "The positive part of a map: the pixels that raise the class's score, weighted by how much.",
    "confidence": "The model's probability for the class that it predicts, or its raw score if it has none.",
    "accuracy": "Of the samples with this label, the fraction that the model classifies correctly.",
    "precision": "Of the samples with this prediction, the fraction that have it as their label.",
    "mean map": (
        "The mean evidence of all samples that the model assigns to a class, in multiples of the uniform level. "
        "Objects move between images and blur out, so a sharp spot suggests a tag or a watermark."
    ),
    "on object": "The fraction of the evidence for the predicted class that lies inside the object mask.",
    "object area": "The fraction of the image that the object mask covers. A uniform map puts this much on the object.",
    "off the object": "The object has under half of the evidence, and less than its fraction of the image.",
    "truth": "The exact map, which is known for synthetic data.",
    "pooled": "The mean of runs that differ only in their seed, with an interval over the seeds.",
}
METHOD_DEFINITIONS = {
    "shap": "Partition SHAP: divides the score among nested boxes, by replacing combinations of them with a fill.",
    "cpda": "Contextual prediction difference analysis: classifies each window of the image on its own.",
    "pda": "Prediction difference analysis: the drop in the score when a window is resampled from its surroundings.",
    "occlusion": "Occlusion: the mean drop in the score when a window over the pixel is replaced with a fill.",
    "lime": "LIME: the weights of a linear model that is fitted to the scores of images with superpixels removed.",
    "kernel-shap": "Kernel SHAP: Shapley values of superpixels, estimated by a weighted regression.",
    "gradient-shap": "Gradient SHAP: the mean gradient times the difference from random background images.",
    "deep-shap": "Deep SHAP: propagates the difference from background images back through the layers.",
    "gradient": "The gradient of the class's logit with respect to the pixels.",
    "guided-backprop": "Guided backpropagation: the gradient, with only positive values passed back through each ReLU.",
    "integrated-gradients": "Integrated gradients: the gradient, summed on the path from the mean colour.",
    "smoothgrad": "SmoothGrad: the mean gradient over noisy copies of the image.",
    "gradcam": "Grad-CAM: the channels of a late feature map, weighted by their mean gradient.",
    "gradcam-pp": "Grad-CAM++: Grad-CAM with channel weights from the positive gradients at each position.",
    "smooth-gradcam-pp": "Smooth Grad-CAM++: Grad-CAM++ with gradients averaged over noisy copies of the image.",
    "eigencam": "Eigen-CAM: the first principal component of a late feature map. It is the same for every class.",
    "layercam": "LayerCAM: a feature map, weighted by its positive gradient at each position.",
    "scorecam": "Score-CAM: the channels of a feature map, each weighted by the score of the image that it masks.",
    "rise": "RISE: the mean of smooth random masks, each weighted by the score of the masked image.",
    "hsic": "HSIC: how strongly the score depends on each cell, over quasi-random masks. It has no sign.",
    "rollout": "Attention rollout: the product of a transformer's attention matrices. It is the same for every class.",
    "chefer": "Chefer et al.: a transformer's attention, weighted by its gradient and accumulated over the blocks.",
    "libra": "LibraGrad: input times gradient in each transformer block, with a backward pass that sums to the logit.",
    "mask-ascent": "Mask ascent: optimises a map so that its top pixels keep the score and the rest do not.",
    "fastshap": "FastSHAP: a network that was trained to predict the Shapley values of this model in one pass.",
    "cxplain": "CXPlain: a network that was trained to predict how much the loss rises when each cell is removed.",
    "maps": "Maps that another tool computed.",
    "zero": "A control: zero everywhere.",
    "random": "A control: uniform noise.",
    "centre": "A control: a Gaussian in the middle of the image, where photographers put the object.",
}
"""By built-in name. ``shap`` stands for the family ``shap-<perturbation>``."""
NAMES_BY_CLASS = {
    **{getattr(cls, "cache_name", name): name for name, cls in EXPLAINERS.items()},
    PartitionShap.cache_name: "shap",
    "ArrayMaps": "maps",
}


def describe_method(entry: MethodEntry) -> str:
    """Define the method of ``entry`` by its stored class, because its label can be any text."""
    class_name = str(entry.options.get("class"))
    if class_name == "Function":
        return "A function of this run's author."
    if class_name == "Captum":
        return f"The attribution class {entry.options.get('class_name')} of the library captum."
    is_plugin = "source" in entry.options
    if is_plugin or NAMES_BY_CLASS.get(class_name) not in METHOD_DEFINITIONS:
        return f"The plug-in class {class_name}." if "class" in entry.options else "A plug-in."
    is_surrogate = entry.training is not None and entry.training.explains_surrogate
    return METHOD_DEFINITIONS[NAMES_BY_CLASS[class_name]] + " Its maps explain a surrogate of the model." * is_surrogate


def describe_score(name: str) -> str:
    """Define the score ``name``, including its fill.

    >>> describe_score("pointing")
    "How often the map's peak lies on the object."
    """
    base_name, fill = split_score_name(name)
    definition = METRIC_DESCRIPTIONS.get(base_name, "A score of a plug-in metric.")
    return definition if fill is None else f"{definition} The scoring fill is {fill}."


def build_glossary(manifest: Manifest) -> dict[str, str]:
    """Define each method, scored perturbation and score of a run, by its name."""
    subjects = [metric.subject for metric in manifest.metrics.values() if metric.subject]
    return {
        **dict.fromkeys(subjects, "A perturbation: a rule for what replaces the pixels that are removed."),
        **{name: describe_score(name) for name in manifest.get_score_sources()},
        **{label: describe_method(entry) for label, entry in manifest.methods.items()},
    }
