import io
import warnings
from itertools import product
from math import factorial

import pytest
import torch

from shapeval.data import SPLITS, Flowers, Folder, ImageDataModule, ImageNetS50, Pets, SHAPEval, Task
from shapeval.errors import ShapevalError

TASKS = ["colour", "spatial", "saturated", "interaction"]


def configure_data(data, seed=0):
    return data.with_split_settings(seed, training=True)


def make_datamodule(data):
    return ImageDataModule(data, data.build_generator().classes)


def load_split(data, split):
    pixels, labels = zip(*make_datamodule(data).build_labelled_loader(split), strict=True)
    return torch.cat(pixels), torch.cat(labels)


@pytest.mark.parametrize(
    ("name", "grey_levels", "sizes"), [("L", range(256), [179, 26, 51]), ("T", range(50, 201), [106, 15, 30])]
)
def test_shapeval_has_one_flat_image_per_grey_level(name, grey_levels, sizes):
    data = configure_data(SHAPEval(name))
    splits = [load_split(data, split) for split in SPLITS]
    assert [len(labels) for _, labels in splits] == sizes
    pixels, labels = map(torch.cat, zip(*splits, strict=True))
    levels = (pixels[:, 0, 0, 0] * 255).round()
    assert sorted(levels.tolist()) == list(grey_levels)
    assert torch.equal(pixels, (levels / 255).view(-1, 1, 1, 1).expand(-1, 1, 20, 256))
    assert torch.equal(labels, (levels >= 127).long())
    assert torch.equal(data.build_generator()(pixels).argmax(1), labels)


def test_shapeval_generator_labels_mean_just_below_127_as_dark():
    image = torch.full((1, 1, 20, 256), 127 / 255)
    image[0, 0, 3, 5] = 126 / 255
    assert SHAPEval().build_generator()(image).argmax() == 0


def test_shapeval_labels_noisy_images_by_their_mean():
    data = configure_data(SHAPEval("T", samples=600, noise=20))
    pixels, labels = load_split(data, "train")
    levels = (pixels * 255).round().double()
    assert len(labels) == pytest.approx(420, abs=1)
    assert torch.equal(labels, (levels.mean((1, 2, 3)) >= 127).long())
    assert float(levels.std((1, 2, 3)).mean()) == pytest.approx(20, abs=0.2)


def test_shapeval_ramp_and_shuffles_have_ground_truth():
    samples = list(make_datamodule(configure_data(SHAPEval(shuffles=4))).test_dataloader())
    ramp, *shuffles = samples
    assert [sample.name for sample in samples] == ["ramp", "shuffle-1", "shuffle-2", "shuffle-3", "shuffle-4"]
    assert torch.equal(ramp.image, (torch.arange(256) / 255).expand(1, 20, 256))
    assert len({sample.digest for sample in samples}) == 5
    for sample in shuffles:
        blocks = (sample.image[0, 0] * 255).round().view(16, 16).tolist()
        assert sorted(blocks) == torch.arange(256).view(16, 16).tolist()
    for sample in samples:
        bright = (sample.image[0] * 255 - 127.5) / 127.5
        torch.testing.assert_close(sample.truth, torch.stack([-bright, bright]))
        assert sample.label is None
    assert (
        configure_data(SHAPEval(limit=2, shuffles=9)).select_test_items()
        == configure_data(SHAPEval()).select_test_items()[:2]
    )
    assert (
        configure_data(SHAPEval(), seed=1).select_test_items()[1] != configure_data(SHAPEval()).select_test_items()[1]
    )


def test_shapeval_reference_equals_training_split():
    data = configure_data(SHAPEval("T", limit=1))
    reference = data.build_reference()
    pixels, _ = load_split(data, "train")
    assert sorted(reference.images[:, 0, 0, 0].tolist()) == sorted(pixels[:, 0, 0, 0].tolist())
    assert float(reference.colour) == pytest.approx(float(pixels.mean()))
    assert reference.cell == 1


@pytest.mark.parametrize("name", TASKS)
def test_task_is_balanced_and_labelled_by_generator(name):
    data = configure_data(Task(name, samples=1000, batch_size=700))
    pixels, labels = load_split(data, "train")
    reference = data.build_reference()
    scores = data.build_generator()(pixels)
    assert torch.equal(scores.argmax(1), labels)
    assert torch.equal(scores[:, 0], -scores[:, 1])
    assert 0.44 < labels.float().mean() < 0.56
    assert reference.cell == 8
    assert len(reference.images) == 256
    assert torch.equal(reference.images, (reference.images * 255).round().byte() / 255)
    assert (reference.colour - 0.5).abs().max() > 0.08


def test_colour_task_scores_grey_differently_from_mean():
    """The generator must score mid-grey differently from the mean colour, so that the two fills are distinguishable."""
    data = configure_data(Task("colour", samples=100))
    levels = data.game.levels[0] / 255
    cells = torch.cat([levels, torch.full((1, 3), 0.5)]).float()
    *scores, grey = data.build_generator()(cells[..., None, None].expand(-1, -1, 24, 32))[:, 1]
    assert abs(torch.stack(scores).mean() - grey) > torch.stack(scores).std()


def compute_brute_force_shapley(generator, image, levels, players):
    """Compute the Shapley values of the cells ``players`` by enumerating all coalitions and all removed levels."""
    cells = image[:, ::8, ::8].flatten(1).T

    def compute_coalition_value(kept):
        draws = list(product(*(cells[cell, None] if cell in kept else levels[cell] for cell in players)))
        batch = cells.repeat(len(draws), 1, 1)
        batch[:, players] = torch.stack([torch.stack(draw) for draw in draws])
        images = torch.nn.functional.interpolate(batch.mT.unflatten(2, (3, 4)), scale_factor=8)
        return float(generator(images)[:, 1].mean())

    count = len(players)
    values = torch.zeros(12, dtype=torch.float64)
    coalitions = [
        frozenset(cell for cell, bit in zip(players, bits, strict=True) if bit)
        for bits in product([0, 1], repeat=count)
    ]
    coalition_values = {kept: compute_coalition_value(kept) for kept in coalitions}
    for kept, cell in product(coalitions, players):
        if cell not in kept:
            weight = factorial(len(kept)) * factorial(count - len(kept) - 1) / factorial(count)
            values[cell] += weight * (coalition_values[kept | {cell}] - coalition_values[kept])
    return values


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("colour", [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]),
        ("spatial", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]),
        ("saturated", [[0, 3, 5, 10, 11], [1, 2], [4, 6], [7, 8, 9]]),
        ("interaction", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]),
    ],
)
def test_task_ground_truth_equals_brute_force(name, blocks):
    """Twelve cells need 5^12 evaluations, so the test first checks that the blocks are additive, then solves each."""
    data = configure_data(Task(name, samples=100, limit=3))
    generator = data.build_generator()
    levels = data.game.levels / 255
    first, second = data.build_reference().images[:60].split(30)
    summed_differences = 0
    for block in blocks:
        block_mask = torch.isin(torch.arange(12), torch.tensor(block)).view(3, 4).float().kron(torch.ones(8, 8)).bool()
        summed_differences += generator(torch.where(block_mask, second, first)) - generator(first)
    torch.testing.assert_close(summed_differences, generator(second) - generator(first), atol=1e-4, rtol=0)
    for sample in make_datamodule(data).test_dataloader():
        values = sum(compute_brute_force_shapley(generator, sample.image, levels, block) for block in blocks)
        expected = (values / values.abs().max()).view(3, 4).float().kron(torch.ones(8, 8))
        torch.testing.assert_close(sample.truth, torch.stack([-expected, expected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TASKS)
def test_task_cells_are_independent_and_uniform_over_levels(name):
    data = configure_data(Task(name, samples=1500, batch_size=2000))
    cells = load_split(data, "train")[0][..., ::8, ::8].flatten(2).mT
    for cell, levels in enumerate(data.game.levels / 255):
        for level, count in zip(*levels.unique(dim=0, return_counts=True), strict=True):
            frequency = (cells[:, cell] == level).all(1).float().mean()
            assert float(frequency) == pytest.approx(int(count) / len(levels), abs=0.06)
    assert (torch.corrcoef(cells[..., 0].T) - torch.eye(12)).abs().max() < 0.13


@pytest.mark.parametrize("data", [SHAPEval(), *(Task(name, samples=20) for name in TASKS)], ids=["ramp", *TASKS])
def test_generator_is_differentiable_and_traces_without_warnings(data):
    network = configure_data(data).build_generator().network
    pixels = data.build_reference().images[:2].clone().requires_grad_()
    assert torch.autograd.grad(network(pixels)[:, 1].sum(), pixels)[0].abs().sum() > 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.onnx.export(network, (pixels.detach(),), io.BytesIO(), dynamo=False)
    assert not [warning for warning in caught if warning.category is torch.jit.TracerWarning]


def test_identity_depends_only_on_options_that_change_images():
    assert SHAPEval(limit=1, batch_size=3, workers=2).identity() == SHAPEval().identity()
    datasets = [SHAPEval(), SHAPEval("T"), SHAPEval(noise=1), SHAPEval(samples=99), Task(), Task("spatial")]
    assert len({str(data.identity()) for data in datasets}) == len(datasets)


@pytest.mark.parametrize(
    ("create_data", "message"),
    [
        (lambda: SHAPEval("X"), "Unknown range 'X'"),
        (lambda: SHAPEval(noise=-1), "noise must be at least 0"),
        (lambda: SHAPEval(limit=0), "limit must be at least 1"),
        (lambda: Task("color"), "Did you mean colour"),
        (lambda: Task(samples=2), "samples must be at least 10"),
    ],
)
def test_synthetic_data_rejects_invalid_options(create_data, message):
    with pytest.raises(ShapevalError, match=message):
        create_data()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (Folder(), {"name": "folder"}),
        (Pets(), {"name": "pets"}),
        (Flowers(), {"name": "flowers"}),
        (ImageNetS50(), {"name": "imagenets50"}),
        (SHAPEval(), {"name": "shapeval", "range": "L", "samples": None, "noise": 0.0}),
        (Task(), {"name": "task", "task": "colour", "samples": 3000}),
    ],
)
def test_identity_equals_format_1(data, expected):
    assert repr(data.identity()) == repr(expected)
    assert "cache_name" in vars(type(data))
