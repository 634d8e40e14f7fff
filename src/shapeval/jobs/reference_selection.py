"""Rebuild a run's reference set from the data. A run stores which images it used, but not their pixels."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from shapeval.data import Data, Item, SampleLoadFailure
from shapeval.errors import ShapevalError
from shapeval.hashing import hash_json
from shapeval.reference import Reference
from shapeval.storage import RunDirectory
from shapeval.storage.identity import hash_reference_image

MAX_SEARCHED_ITEM_COUNT = 1024


def build_reference(
    data: Data, items: Sequence[Item], on_failure: Callable[[SampleLoadFailure], None] | None = None
) -> tuple[Reference, list[str]]:
    """Build a reference set from the first readable ``items``, and return it with the hashes of their names."""
    failed_names = set()

    def record_failure(failure: SampleLoadFailure) -> None:
        failed_names.add(failure.name)
        if on_failure is not None:
            on_failure(failure)

    reference = data.build_reference(record_failure, items)
    sources = [item.name for item in items if item.name not in failed_names][: data.reference_size]
    return reference, [hash_json(name) for name in sources]


def find_reference_items(data: Data, run_directory: RunDirectory) -> list[Item] | None:
    """Return the items of the run's reference set, so that added images do not change it, or None if one is missing."""
    candidates = data.list_reference_candidates()
    entry = run_directory.read_manifest().reference
    if entry is not None:
        keys = entry.sources
        items_by_key = {hash_json(item.name): item for item in candidates}
    else:  # Version 0.1 stored the pixels in place of the names.
        stored = run_directory.read_reference()
        keys = [] if stored is None or stored.images is None else list(map(hash_reference_image, stored.images))
        items_by_key = {}
        for item in candidates[:MAX_SEARCHED_ITEM_COUNT]:
            if items_by_key.keys() >= set(keys):
                break
            with suppress(ShapevalError):
                items_by_key.setdefault(hash_reference_image(data.read_pixels(item)), item)
    return [items_by_key[key] for key in keys] if keys and items_by_key.keys() >= set(keys) else None
