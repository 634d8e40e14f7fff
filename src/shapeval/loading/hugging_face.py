"""Image classifiers and zero-shot models of the transformers library. No code from a repository is run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from shapeval.classifier import ClassIndex, Preprocessing, ResizeCrop
from shapeval.errors import ShapevalError, import_extra, summarize_error
from shapeval.images import load_pixels
from shapeval.loading.zoo import IMAGENET_CLASS_COUNT, ClassifierArguments, build_imagenet_class_index

HUB_PREFIX = "hf/"
ZERO_SHOT_HEADS = {"clip": "softmax", "siglip": "multilabel"}
PROBLEM_HEADS = {"multi_label_classification": "multilabel", "regression": "scores"}
PROMPT_TEMPLATE = "This is a photo of {}."
"""The default of transformers' zero-shot pipeline."""
SQUASHED_CONVNEXT_SIDE = 384
MAX_MEAN_PIXEL_ERROR = 0.002
LOAD_OPTIONS = {"trust_remote_code": False}


class ZeroShotClassifier(nn.Module):
    """A CLIP or SigLIP image tower, with the class names' text embeddings as its last layer."""

    def __init__(self, model: Any, text_embeddings: Tensor) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self.head = nn.Linear(text_embeddings.shape[1], len(text_embeddings))
        self.head.weight.data = text_embeddings * model.logit_scale.detach().exp()
        self.head.bias.data.fill_(float(model.logit_bias.detach()) if hasattr(model, "logit_bias") else 0)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(nn.functional.normalize(self.projection(self.vision_model(images).pooler_output), dim=1))


def is_hugging_face_model(name: str) -> bool:
    """Return whether ``name`` is ``hf/<repository>``, or a directory that ``save_pretrained`` has written."""
    return name.startswith(HUB_PREFIX) or Path(name, "config.json").expanduser().is_file()


def create_hugging_face_model(name: str, class_names: Sequence[str] | None) -> tuple[nn.Module, ClassifierArguments]:
    """Load a model with its preprocessing and class names. A CLIP or SigLIP model classifies into ``class_names``.

    Raises:
        ShapevalError: If the model cannot be loaded, needs remote code or is not a classifier.
    """
    transformers = import_extra("transformers", "hf")
    source = str(Path(name).expanduser()) if Path(name).expanduser().is_dir() else name.removeprefix(HUB_PREFIX)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Missing weights become an error below.
    try:
        config = transformers.AutoConfig.from_pretrained(source, **LOAD_OPTIONS)
        processor = transformers.AutoImageProcessor.from_pretrained(source, **LOAD_OPTIONS)
        is_fine_tuned = any("Classification" in architecture for architecture in config.architectures or ())
        if config.model_type in ZERO_SHOT_HEADS and not is_fine_tuned:
            module = _create_zero_shot_model(transformers, source, class_names)
            arguments: ClassifierArguments = {"head": ZERO_SHOT_HEADS[config.model_type]}
        else:
            module = _load_complete_model(transformers.AutoModelForImageClassification, source)
            head = PROBLEM_HEADS.get(config.problem_type, "softmax" if config.num_labels > 1 else "binary")
            arguments = {"head": head, "class_names": None if head == "binary" else _build_class_index(config.id2label)}
        return module, arguments | _convert_processor(processor, getattr(config, "num_channels", 3))
    except ShapevalError:
        raise
    except Exception as error:  # The hub client and the model classes raise many types.
        raise ShapevalError(f"Cannot load the model '{name}': {summarize_error(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load_complete_model(auto_class: Any, source: str) -> Any:
    # A config may name an attention kernel on the hub, which is code.
    model, info = auto_class.from_pretrained(
        source, attn_implementation="eager", output_loading_info=True, dtype=torch.float32, **LOAD_OPTIONS
    )
    missing_keys = sorted(key for key in info["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing_keys:
        raise ShapevalError(
            f"The model '{source}' is not a trained classifier: it has no weights for '{missing_keys[0]}'. "
            "Choose a model that is fine-tuned on classes."
        )
    return model.eval()


@torch.no_grad()
def _create_zero_shot_model(transformers: Any, source: str, class_names: Sequence[str] | None) -> nn.Module:
    if not class_names:
        raise ShapevalError(f"'{source}' is a zero-shot model. Pass its classes as class_names (--model.class_names).")
    model = _load_complete_model(transformers.AutoModel, source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **LOAD_OPTIONS)
    # SigLIP reads its last token, so it needs the padding that it was trained with.
    tokens = tokenizer(
        [PROMPT_TEMPLATE.format(name) for name in class_names],
        padding="max_length" if model.config.model_type == "siglip" else True,
        max_length=model.config.text_config.max_position_embeddings,
        truncation=True,
        return_tensors="pt",
    )
    features = model.text_model(tokens["input_ids"], tokens.get("attention_mask")).pooler_output
    return ZeroShotClassifier(
        model, nn.functional.normalize(getattr(model, "text_projection", nn.Identity())(features))
    )


def _build_class_index(names_by_index: dict[int, str]) -> ClassIndex:
    synonyms = [names_by_index[index].split(", ") for index in range(len(names_by_index))]
    if len(synonyms) == IMAGENET_CLASS_COUNT:
        imagenet = build_imagenet_class_index()
        match_count = sum(index in imagenet.find_indices(names[0]) for index, names in enumerate(synonyms))
        if match_count > 0.99 * IMAGENET_CLASS_COUNT:  # It also knows the WordNet IDs.
            return imagenet
    return ClassIndex([", ".join(names) for names in synonyms], synonyms)


def _convert_processor(processor: Any, channel_count: int) -> ClassifierArguments:
    """Translate an image processor's settings, and verify the result against the processor itself."""
    size = dict(processor.size)
    side = size.get("shortest_edge")
    resize = (side, side) if side else (size["height"], size["width"])
    crop = resize
    mode = "cover" if side else "squash"
    if side and getattr(processor, "crop_pct", None):  # ConvNeXt's processor, which ResNets use too.
        mode = "cover" if side < SQUASHED_CONVNEXT_SIDE else "squash"
        resize = (int(side / processor.crop_pct),) * 2 if mode == "cover" else resize
    elif getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    resize_crop = ResizeCrop(size=crop, resize=resize, mode=mode, interpolation=interpolation, floors_origin=True)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ((torch.tensor(values, dtype=torch.float64) / scale).expand(channel_count) for values in statistics)

    preprocessing = Preprocessing.from_arguments(mean.tolist(), std.tolist(), resize_crop)
    gradient = Image.radial_gradient("L").resize((413, 290))
    probe = gradient if channel_count == 1 else Image.merge("RGB", [gradient.rotate(angle) for angle in (0, 40, 80)])
    expected = processor(probe, return_tensors="pt")["pixel_values"][0] * std.view(-1, 1, 1) + mean.view(-1, 1, 1)
    actual = load_pixels(probe, preprocessing)
    if actual.shape != expected.shape or (actual - expected).abs().mean() > MAX_MEAN_PIXEL_ERROR:
        raise ShapevalError(
            f"The preprocessing of {type(processor).__name__} is not a resize, a centre crop and a normalisation. "
            "Wrap the model in shapeval.Classifier with your own mean, std and size."
        )
    return {"mean": list(preprocessing.mean), "std": list(preprocessing.std), "size": resize_crop}
