"""Named models from timm and torchvision, with their preprocessing and class names."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shapeval.classifier import ClassIndex, ResizeCrop
from shapeval.classifier.network import list_weighted_layers
from shapeval.errors import ShapevalError, make_unknown_name_error, summarize_error

TORCHVISION_PREFIX = "torchvision/"
TIMM_CROP_MODES = {"center": "cover", "border": "fit", "squash": "squash"}
IMAGENET_CLASS_COUNT = 1000
MAX_EMBEDDING_WIDTH = 4096

ClassifierArguments = dict[str, Any]
"""Keyword arguments of a Classifier: ``mean``, ``std``, ``size``, ``class_names`` and ``head``."""


def is_zoo_model(name: str) -> bool:
    """Return whether ``name`` is an architecture of timm or torchvision, as opposed to a class path or a hub ID."""
    import timm

    return name.startswith(TORCHVISION_PREFIX) or (":" not in name and timm.is_model(name))


def create_zoo_model(name: str, pretrained: bool) -> tuple[nn.Module, ClassifierArguments]:
    """Create a model from timm or torchvision.

    Args:
        name: For example ``resnet18.a1_in1k`` or ``torchvision/resnet50.IMAGENET1K_V1``.
        pretrained: Whether to download the published weights. Without them the classes are unnamed.

    Returns:
        The module in eval mode, and its preprocessing and class names.

    Raises:
        ShapevalError: If ``name`` is unknown, or the download fails.
    """
    try:
        if name.startswith(TORCHVISION_PREFIX):
            module, arguments = _create_torchvision_model(name.removeprefix(TORCHVISION_PREFIX), pretrained)
        else:
            module, arguments = _create_timm_model(name, pretrained)
    except ShapevalError:
        raise
    except Exception as error:  # Each hub client has its own exception types.
        raise ShapevalError(f"Cannot load the model '{name}': {summarize_error(error)}") from error
    if not pretrained:
        arguments["class_names"] = None
    return module.eval(), arguments


def replace_head(module: Any, class_count: int) -> None:
    """Replace the last layer of a timm or torchvision model by a randomly initialised one."""
    if hasattr(module, "reset_classifier"):
        module.reset_classifier(class_count)
        module.num_classes = class_count
        return
    head_name, head = list_weighted_layers(module)[-1]
    if isinstance(head, nn.Linear):
        module.set_submodule(head_name, nn.Linear(head.in_features, class_count))
    else:
        module.set_submodule(head_name, nn.Conv2d(head.in_channels, class_count, 1))


@contextmanager
def _disable_hub_telemetry() -> Iterator[None]:
    """Disable the Hugging Face Hub's telemetry within the block, unless the user has set its environment variable.

    The hub client reads that variable once, on import, so the setting is changed where the client stores it.
    """
    from huggingface_hub import constants

    previous_value = constants.HF_HUB_DISABLE_TELEMETRY
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = previous_value


def _create_timm_model(name: str, pretrained: bool) -> tuple[nn.Module, ClassifierArguments]:
    import timm
    import timm.data
    from torchvision.models import list_models

    is_hub_id = ":" in name
    if not is_hub_id and not timm.is_model(name):
        if name in list_models():
            raise ShapevalError(f"timm has no model '{name}', but torchvision has. Use '{TORCHVISION_PREFIX}{name}'.")
        raise make_unknown_name_error("model", name, timm.list_models())
    with _disable_hub_telemetry():
        module: Any = timm.create_model(name, pretrained=pretrained)
    config = timm.data.resolve_model_data_config(module)
    size = config["input_size"][1:]
    resize_crop = ResizeCrop(
        size=size,
        resize=[math.floor(side / config["crop_pct"]) for side in size],
        mode=TIMM_CROP_MODES[config["crop_mode"]],
        interpolation=config["interpolation"],
    )
    class_names = _build_timm_class_index(module, is_hub_id)
    return module, {"mean": config["mean"], "std": config["std"], "size": resize_crop, "class_names": class_names}


def _build_timm_class_index(module: Any, is_hub_id: bool) -> ClassIndex | None:
    import timm.data

    config = module.pretrained_cfg
    labels = config.get("label_names")
    if not labels:
        subset = timm.data.infer_imagenet_subset(module)
        is_published = not is_hub_id or _get_published_class_count(config) == module.num_classes
        return build_imagenet_class_index(subset) if subset and is_published else None
    if isinstance(labels, dict):  # The keys are indices, as strings after JSON, and may have gaps.
        labels_by_index = {int(index): label for index, label in labels.items()}
        labels = [labels_by_index.get(index, index) for index in range(module.num_classes)]
    labels = [str(label) for label in labels]
    descriptions = config.get("label_descriptions") or {}
    names = [str(descriptions.get(label, label)) for label in labels]
    return ClassIndex(names, [[label, *name.split(", ")] for label, name in zip(labels, names, strict=True)])


def _get_published_class_count(config: dict[str, Any]) -> int | None:
    """Return ``num_classes`` of timm's own weights with the architecture and tag of ``config``, if there are any."""
    import timm

    name = f"{config.get('architecture')}.{config.get('tag')}"
    return timm.get_pretrained_cfg_value(name, "num_classes") if name in timm.list_pretrained() else None


def is_embedding_model(module: nn.Module) -> bool:
    """Return whether ``module`` is a timm model whose published head outputs an embedding, as a CLIP image tower does.

    timm records an embedding's width as ``num_classes``. Its classifiers have 1,000 classes, or 10,000 and more.
    """
    config = getattr(module, "pretrained_cfg", None)
    if config is None or config.get("label_names"):
        return False
    width = _get_published_class_count(config)
    if width is None or width != module.num_classes:
        return False
    return width != IMAGENET_CLASS_COUNT and 0 < width <= MAX_EMBEDDING_WIDTH


def _create_torchvision_model(name: str, pretrained: bool) -> tuple[nn.Module, ClassifierArguments]:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    architectures = models.list_models(models)
    if architecture not in architectures:
        raise make_unknown_name_error("torchvision model", architecture, architectures)
    weights_by_tag = models.get_model_weights(architecture).__members__
    weights = weights_by_tag.get(tag or "DEFAULT")
    if weights is None:
        raise make_unknown_name_error(f"{architecture} weights", tag, weights_by_tag)
    if pretrained:
        module = models.get_model(architecture, weights=weights)
    elif architecture in ("googlenet", "inception_v3"):
        # torchvision sets these options for pretrained weights. A fine-tuned checkpoint needs the same network.
        module = models.get_model(architecture, transform_input=True, aux_logits=True, init_weights=False)
    else:
        module = models.get_model(architecture)
    if hasattr(module, "aux_logits"):
        module.aux_logits = False
        for auxiliary_head in ("AuxLogits", "aux1", "aux2"):
            setattr(module, auxiliary_head, None)
    transform = weights.transforms()
    resize_crop = ResizeCrop(
        size=transform.crop_size * 2, resize=transform.resize_size * 2, interpolation=transform.interpolation.value
    )
    class_names = build_imagenet_class_index()
    return module, {"mean": transform.mean, "std": transform.std, "size": resize_crop, "class_names": class_names}


def build_imagenet_class_index(subset: str = "imagenet-1k") -> ClassIndex:
    """Name each class of an ImageNet ``subset`` by its first lemma, with its other lemmas and wnid as aliases."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    wnids = info.label_names()
    lemmas = [info.label_name_to_description(wnid).split(", ") for wnid in wnids]
    aliases = [[wnid, *names] for wnid, names in zip(wnids, lemmas, strict=True)]
    return ClassIndex([names[0] for names in lemmas], aliases)
