"""The one place that batches images, selects a backend, retries after out-of-memory errors and counts evaluations."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from shapeval.classifier import Classifier, Output
from shapeval.classifier.classifier import NON_FINITE_MESSAGE
from shapeval.classifier.contract import translate_model_errors
from shapeval.classifier.function_modes import GradientEnforcer
from shapeval.classifier.modes import set_fp32_precision, use_eval_mode
from shapeval.classifier.network import is_quantized
from shapeval.errors import ShapevalError, make_unknown_name_error, summarize_error
from shapeval.inference.backend_cache import IMAGE_PIXELS, BackendCache
from shapeval.inference.backends import Backend, Purpose
from shapeval.inference.precision import ComputePrecision
from shapeval.inference.scheduler import ScoreRequest, ScoreTask, run_lockstep
from shapeval.transfer import require_supported_device

T = TypeVar("T")
OUT_OF_MEMORY_MESSAGE = "The device ran out of memory on a batch of one image."
SCORE_METHOD_HINT = "The shap-* methods, cpda and occlusion need only its scores."
MAX_BATCH_SIZE = 65_536
MAX_DEFAULT_BATCH_SIZE = 1024
CUDA_BATCH_SIZE = 256
"""At 224 px. A GPU is fastest when it is full."""
SMALL_CUDA_BATCH_SIZE = 50
"""One round of Partition SHAP, or the default number of points of a gradient method."""
CPU_BATCH_SIZE = 8
"""At 224 px. A CPU is fastest while the activations stay in its cache."""


def get_default_batch_size(image_shape: Sequence[int], device: torch.device) -> int:
    """Return the number of images per forward pass: a power of two that suits the device and the image size."""
    batch_size = CUDA_BATCH_SIZE if device.type == "cuda" else max(CPU_BATCH_SIZE, torch.get_num_threads())
    fitting_count = max(1, batch_size * IMAGE_PIXELS // (image_shape[-2] * image_shape[-1]))
    return min(MAX_DEFAULT_BATCH_SIZE, 1 << (fitting_count.bit_length() - 1))


class Predictor:
    """Run a classifier on images of one shape, for one job. The model must not change while it is in use.

    Args:
        classifier: The model to run.
        example_image: An image ``(C, H, W)``. It gives the shape, and the device for a model that has no weights.
        output: Whether scores are probabilities or logits.
        batch_size: Images per forward pass. By default it suits the device.
        on_batch: Called with the size of every batch.

    Attributes:
        precision: The precision in effect, set by :meth:`use_precision`.
        evaluation_count: The number of images sent through the model, without padding and verification.
        setup_seconds: The time spent on building backends, which is part of no method's cost.
        backends: The backends in use, by precision and purpose.

    Raises:
        ShapevalError: If ``output`` or ``batch_size`` is invalid, the device is neither the CPU nor CUDA, or the
            model violates its contract.
    """

    def __init__(
        self,
        classifier: Classifier,
        example_image: Tensor,
        output: Output = "probability",
        batch_size: int | None = None,
        on_batch: Callable[[int], None] = lambda image_count: None,
    ) -> None:
        if output not in get_args(Output):
            raise make_unknown_name_error("output", output, get_args(Output))
        if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise ShapevalError(f"batch_size must be at least 1 and at most {MAX_BATCH_SIZE:,}, but got {batch_size}.")
        self.classifier = classifier
        self.device = require_supported_device(classifier.device or example_image.device)
        with torch.inference_mode(False):
            self.example_image = example_image.to(self.device, copy=True)
        self.output = output
        self.on_batch = on_batch
        self.precision: ComputePrecision = "fp32"
        self.evaluation_count = 0
        self.setup_seconds = 0.0
        self.backends: dict[tuple[ComputePrecision, Purpose], Backend] = {}
        self.backend_cache = BackendCache(classifier.network)
        self._host_pool: ThreadPoolExecutor | None = None
        try:
            with self.activate():
                classifier.verify_model(self.example_image)
        except torch.OutOfMemoryError:
            raise ShapevalError(OUT_OF_MEMORY_MESSAGE) from None
        batch_size = classifier.network.contract.fixed_batch_size or batch_size
        default_size = get_default_batch_size(example_image.shape, self.device)
        # By whether gradients are needed: a backward pass keeps every activation.
        self._batch_sizes = {False: batch_size or default_size, True: batch_size or max(1, default_size // 2)}
        self._has_explicit_batch_size = batch_size is not None
        self._expected_counts: dict[tuple[ComputePrecision, Purpose], int] = {}
        self._memo: dict[Hashable, Any] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Enter eval mode and IEEE float32, and start the host pool. All other methods need this. It can be nested."""
        if self._host_pool is not None:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(use_eval_mode(self.classifier.network.model))
            stack.enter_context(set_fp32_precision(self.device))
            if self.device.type == "cuda":  # The host pool's threads use the default stream too.
                stream = torch.cuda.default_stream(self.device)
                stream.wait_stream(torch.cuda.current_stream(self.device))
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(stream))
            self._host_pool = ThreadPoolExecutor(torch.get_num_threads(), "shapeval-host")
            try:
                yield
            finally:
                self._host_pool.shutdown(cancel_futures=True)
                self._host_pool = None

    @contextmanager
    def use_precision(self, precision: ComputePrecision) -> Iterator[None]:
        """Compute scores and gradients in ``precision``."""
        previous_precision = self.precision
        self.precision = precision
        try:
            yield
        finally:
            self.precision = previous_precision

    @contextmanager
    def use_output(self, output: Output) -> Iterator[None]:
        """Explain ``output``. It needs new queries, because a query keeps scores."""
        previous_output = self.output
        self.output = output
        try:
            yield
        finally:
            self.output = previous_output

    def expect_evaluations(self, precision: ComputePrecision, purpose: Purpose, evaluation_count: int) -> None:
        """Announce coming work, so that a backend is optimised if the work repays it. Call it between groups."""
        key = precision, purpose
        self._expected_counts[key] = self._expected_counts.get(key, 0) + evaluation_count

    def get_backend(self, purpose: Purpose = "scores") -> Backend:
        """Return the backend for the precision in effect, and build it if needed."""
        key = self.precision, purpose
        while key not in self.backends or key in self._expected_counts:
            start = time.perf_counter()
            batch_size = self.get_batch_size(purpose != "scores")
            try:
                with torch.no_grad(), self._use_tf32(), translate_model_errors(self.example_image[None]):
                    self.backends[key] = self.backend_cache.get_backend(
                        self.example_image, self.precision, purpose, batch_size, self._expected_counts.pop(key, 0)
                    )
            except torch.OutOfMemoryError:
                self.halve_batch_size(purpose != "scores")
            self.setup_seconds += time.perf_counter() - start
        return self.backends[key]

    def get_batch_size(self, differentiable: bool = False) -> int:
        """Return the number of images per forward pass, with or without gradients."""
        return self._batch_sizes[differentiable]

    def fit_batch_size(self, available_count: int) -> None:
        """Use a small default batch on CUDA if only ``available_count`` images are ready at a time.

        Batches are padded there, so a partial batch takes as long as a full one. Call it before the first batch.
        """
        is_small_job = available_count < 2 * self._batch_sizes[False]
        if self.device.type == "cuda" and not self._has_explicit_batch_size and is_small_job:
            self._batch_sizes = {key: min(size, SMALL_CUDA_BATCH_SIZE) for key, size in self._batch_sizes.items()}

    def halve_batch_size(self, differentiable: bool = False) -> None:
        """Halve the batch size for the rest of the job, after an out-of-memory error."""
        if self._batch_sizes[differentiable] == 1:
            raise ShapevalError(OUT_OF_MEMORY_MESSAGE)
        self._batch_sizes[differentiable] //= 2
        self.backends.clear()
        self.backend_cache.release_backends()

    def memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of ``compute``, which runs once per job for each ``key``."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def submit_to_host(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Run ``function`` on the host pool, so that it overlaps with the model."""
        assert self._host_pool is not None, "The predictor is not active."
        return self._host_pool.submit(function, *args)

    def add_evaluations(self, image_count: int) -> None:
        """Count one batch, and notify ``on_batch``."""
        self.evaluation_count += image_count
        self.on_batch(image_count)

    def map_batches(
        self, item_count: int, process: Callable[[slice], T], differentiable: bool = True, copy_count: int = 1
    ) -> Iterator[T]:
        """Call ``process`` on batch-sized slices of items of ``copy_count`` images, halving them if memory runs out."""
        start = 0
        while start < item_count:
            stop = min(item_count, start + max(1, self.get_batch_size(differentiable) // copy_count))
            try:
                result = process(slice(start, stop))
            except torch.OutOfMemoryError:
                self.halve_batch_size(differentiable)
                continue
            start = stop
            yield result

    def compute_scores(self, requests: Sequence[ScoreRequest]) -> list[Tensor]:
        """Return each request's ``(item_count, T)`` float64 scores on the host. Batches span the requests."""

        def request_scores() -> ScoreTask[list[Tensor]]:
            return (yield requests)

        return run_lockstep(self, [request_scores()])[0]

    def score_batch(self, images: Tensor, row_counts: list[int], targets: list[Tensor | None]) -> list[Tensor]:
        """Queue a forward pass, and return the scores of each run of ``row_counts`` rows for its ``targets``."""
        backend = self.get_backend()
        with torch.no_grad(), self._use_tf32(), translate_model_errors(images):
            # After an out-of-memory error, the images exceed the halved batch size.
            outputs = [backend.forward(batch) for batch in images.split(self.get_batch_size())]
        logits = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        self.classifier.validate_logits(logits, len(images))
        logits = logits.to(self.device)
        scores = self.classifier.convert_logits(logits, self.output)
        if self.precision == "fp16":  # A sigmoid would hide an overflow to infinity.
            scores = scores.where(logits.isfinite(), torch.nan)
        self.add_evaluations(len(images))
        parts = zip(logits.split(row_counts), scores.split(row_counts), targets, strict=True)
        return [
            part_logits.double() if part_targets is None else part_scores.index_select(1, part_targets)
            for part_logits, part_scores, part_targets in parts
        ]

    def recover_scores(self, request: ScoreRequest) -> Tensor:
        """Repeat in float32 a request whose scores were not finite, or raise a ShapevalError if it ran in float32."""
        if self.precision == "fp32":
            raise ShapevalError(NON_FINITE_MESSAGE)
        with self.use_precision("fp32"):
            return self.compute_scores([request])[0]

    def run_differentiable(self, images: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the logits of a backend's ``forward`` for one batch, recorded by autograd."""
        if self.memoize("is_quantized", lambda: is_quantized(self.classifier.network.model)):
            raise ShapevalError(f"This method needs gradients, but the model is quantised. {SCORE_METHOD_HINT}")
        with self._translate_gradient_errors(), GradientEnforcer():
            logits = forward(images)
        self.classifier.validate_logits(logits, len(images))
        self.add_evaluations(len(images))
        return logits

    def compute_gradients(self, logits: Tensor, targets: Tensor, inputs: Tensor, scale: float) -> Iterator[Tensor]:
        """Yield the float32 gradient by ``inputs`` for each column of ``targets``, from one forward pass.

        Args:
            logits: ``(N, K)`` from :meth:`run_differentiable`.
            targets: ``(N, T)``, the classes of each row.
            inputs: The images, or a layer's output.
            scale: The backend's ``gradient_scale``.
        """
        selected = logits.gather(1, targets) * scale
        for column in range(targets.shape[1]):
            with self._translate_gradient_errors():
                is_last = column == targets.shape[1] - 1
                gradient = torch.autograd.grad(selected[:, column].sum(), inputs, retain_graph=not is_last)[0]
            yield gradient.float() if scale == 1 else gradient.float() / scale

    @contextmanager
    def _translate_gradient_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, TypeError) as error:
            self.classifier.compute_logits(self.example_image[None])  # Raises if the model fails without gradients too.
            raise ShapevalError(
                f"This method needs gradients, but torch cannot differentiate the model ({summarize_error(error)}). "
                + SCORE_METHOD_HINT
            ) from error

    def _use_tf32(self) -> Any:
        return set_fp32_precision(self.device, tf32=True) if self.precision == "tf32" else nullcontext()
