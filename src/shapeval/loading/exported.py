"""Models that are stored with their graph: ONNX, ``torch.export`` and TorchScript."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapeval.classifier.network import pad_batch
from shapeval.errors import ShapevalError, summarize_error
from shapeval.inference.onnx_runtime import create_session
from shapeval.loading.zoo import ClassifierArguments


class OnnxModel:
    """Run an ONNX file on the CPU. It has no gradients and no layers, so only methods that need scores apply."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.session = create_session(path)
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type != "tensor(float)":
            signature = ", ".join(f"{item.type} {item.shape}" for item in inputs)
            raise ShapevalError(f"'{path}' must take one float32 input (N, C, H, W), but takes {signature}.")
        self.input_name = inputs[0].name
        self.input_shape = [side if isinstance(side, int) else None for side in inputs[0].shape]
        if self.input_shape[3] in (1, 3) and self.input_shape[1] not in (1, 3):
            raise ShapevalError(f"'{path}' takes channels last, {inputs[0].shape}. Export it with (N, C, H, W) inputs.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __call__(self, images: Tensor) -> Tensor:
        if images.requires_grad:
            raise RuntimeError("an ONNX model has no gradients")
        batch_size = self.input_shape[0] or len(images)
        feeds = [
            {self.input_name: pad_batch(batch, batch_size).cpu().contiguous().numpy()}
            for batch in images.split(batch_size)
        ]
        try:
            outputs = [torch.from_numpy(self.session.run(None, feed)[0]) for feed in feeds]
        except Exception as error:  # ONNX Runtime's exception types derive from Exception alone.
            raise RuntimeError(summarize_error(error)) from error
        return torch.cat(outputs)[: len(images)].to(images.device)


def is_exported_model(path: Path) -> bool:
    """Return whether ``path`` holds a graph. A TorchScript archive can have any suffix."""
    if path.suffix in (".onnx", ".pt2"):
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_exported_model(path: Path, trust_code: bool) -> tuple[Callable[[Tensor], Any], ClassifierArguments]:
    """Load the model and, if the file declares it, its input size.

    Raises:
        ShapevalError: If the file cannot be loaded, or it can carry code and ``trust_code`` is false.
    """
    if not path.is_file():
        raise ShapevalError(f"The model file '{path}' does not exist.")
    if path.suffix != ".onnx" and not trust_code:
        raise ShapevalError(
            f"'{path}' is a TorchScript or torch.export file, which can run code when it is loaded. "
            "If you trust its source, pass trust_code=True (--model.trust_code true)."
        )
    try:
        if path.suffix == ".onnx":
            model: Any = OnnxModel(path.absolute())
            shape = model.input_shape
        elif path.suffix == ".pt2":
            model = torch.export.load(path).module()
            shape = model.graph.find_nodes(op="placeholder")[0].meta["val"].shape
        else:
            return torch.jit.load(path, "cpu").eval(), {}
    except ShapevalError:
        raise
    except Exception as error:  # Each deserializer has its own exception types.
        raise ShapevalError(f"Cannot load the model '{path}': {summarize_error(error)}") from error
    return model, {"size": tuple(shape[2:])} if all(isinstance(side, int) for side in shape[2:]) else {}
