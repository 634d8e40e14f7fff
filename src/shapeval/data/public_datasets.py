"""The base class of public datasets, which are read in their official directory layout."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from shapeval.classifier import ClassIndex
from shapeval.data.image_files import ImageFileData, ImageFileItem
from shapeval.errors import ShapevalError, summarize_error


class PublicDataset(ImageFileData):
    """Read a public dataset with object masks.

    Args:
        root: The dataset's directory, or its parent.
        download: Whether to download missing files into root. This works only for datasets that need no account.
        masks: Whether to require and read the object masks.
    """

    directory_name: ClassVar[str]
    """The name of the dataset's directory."""
    required_paths: ClassVar[tuple[str, ...]]
    """The images and annotations, relative to the dataset's directory."""
    mask_directory: ClassVar[str]
    """The directory of the masks, relative to the dataset's directory."""
    download_instructions: ClassVar[str]
    """The end of the error message for missing files."""

    def __init__(self, root: str | None = None, download: bool = False, masks: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.download = download
        self.masks = masks

    @abstractmethod
    def read_object_mask(self, item: ImageFileItem) -> np.ndarray:
        """Convert the dataset's annotation of ``item`` to ``(H, W)`` bool, true on the object."""

    def download_files(self, directory: Path) -> None:
        """Download and extract the dataset into ``directory``. A dataset that needs an account does nothing."""

    def read_mask(self, item: ImageFileItem) -> np.ndarray | None:
        return self.read_object_mask(item) if self.masks else None

    def match_classes(self, classes: ClassIndex) -> dict[str, int]:
        """Ignore a partial match with a model that has another number of classes: it was trained on other data."""
        candidates = {label: classes.find_indices(label) for label in self.class_names or ()}
        if all(len(indices) == 1 for indices in candidates.values()):
            return {label: indices[0] for label, indices in candidates.items()}
        return super().match_classes(classes) if len(classes) == len(candidates) else {}

    def create_item(self, name: str, label: str) -> ImageFileItem:
        """Create the item of the image at the relative path ``name``."""
        return ImageFileItem(name, label, path=self.directory / name)

    @cached_property
    def directory(self) -> Path:
        """The dataset's directory. The first access downloads it if requested, and checks that it is complete."""
        if self.root is None:
            raise ShapevalError(f"Set --data.root to the directory that contains '{self.directory_name}'.")
        root = Path(self.root).expanduser()
        directory = root / self.directory_name
        root_is_dataset = root.name == self.directory_name or (root / self.required_paths[-1]).exists()
        if root_is_dataset and not directory.is_dir():
            directory = root
        if self.download:
            self._download_if_incomplete(directory)
        missing_paths = self._list_missing_paths(directory)
        if missing_paths:
            hint = " To run without masks, set --data.masks false." if missing_paths == [self.mask_directory] else ""
            raise ShapevalError(f"'{directory}' lacks {', '.join(missing_paths)}. {self.download_instructions}{hint}")
        return directory

    def _list_missing_paths(self, directory: Path) -> list[str]:
        paths = [*self.required_paths, self.mask_directory] if self.masks else self.required_paths
        return [path for path in paths if not (directory / path).exists()]

    def _download_if_incomplete(self, directory: Path) -> None:
        from filelock import FileLock

        # The marker exists while another rank is downloading, and after an interrupted download or extraction.
        marker_path = directory / ".unfinished"
        if not self._list_missing_paths(directory) and not marker_path.exists():
            return
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory / ".lock"):
                if self._list_missing_paths(directory) or marker_path.exists():
                    marker_path.touch()
                    self.download_files(directory)
                    marker_path.unlink()
        except (OSError, RuntimeError, EOFError) as error:
            raise ShapevalError(
                f"Cannot download into '{directory}' ({summarize_error(error)}). {self.download_instructions}"
            ) from error
