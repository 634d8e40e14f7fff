"""FastSHAP and CXPlain against exact answers, and the validation of their checkpoints."""

import shutil
from itertools import product
from math import comb

import pytest
import torch
from captum.attr import FeatureAblation
from learned_helpers import create_module, fit_on_images, train_checkpoint
from query_helpers import draw_uniform
from torch import nn

import shapeval
from shapeval import Perturbation, ShapevalError
from shapeval.evaluation import Step
from shapeval.explainers.cell_networks import CellGrid
from shapeval.explainers.learned import CXPlain, FastShap
from shapeval.models.fastshap import FastShapOptions, SurrogateModule, draw_shapley_coalitions
from shapeval.perturbations import get_perturbation
from shapeval.reference import Reference
from shapeval.sample import Sample

CELL_INDICES = torch.arange(9).view(3, 3).repeat_interleave(2, 0).repeat_interleave(2, 1)


class Negative(Perturbation):
    def filler(self, image, reference):
        return lambda removed: 1 - image


def create_classifier(seed=0, class_count=3, mean=0.5):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, class_count, bias=False))
    return shapeval.Classifier(module, mean=[mean], std=0.1)


def draw_images(count, seed=0):
    return draw_uniform(count, 1, 9, seed=seed)[:, :, CELL_INDICES]


def explain(classifier, images, explainer, **options):
    return shapeval.explain(classifier, images, explainer, progress=False, **options).values


def sum_cells(maps):
    return nn.functional.avg_pool2d(maps, 2, divisor_override=1).flatten(-2)


def enumerate_shapley_values(classifier, image, perturbation):
    """Return ``(K, 9)`` from all 512 coalitions."""
    coalitions = list(product((False, True), repeat=9))
    images = get_perturbation(perturbation)(image, ~torch.tensor(coalitions)[:, CELL_INDICES])
    scores = dict(zip(coalitions, classifier(images), strict=True))
    values = torch.zeros(9, 3, dtype=torch.float64)
    for coalition, cell in product(coalitions, range(9)):
        if not coalition[cell]:
            joined = (*coalition[:cell], True, *coalition[cell + 1 :])
            values[cell] += (scores[joined] - scores[coalition]) / (9 * comb(8, sum(coalition)))
    return values.T.float()


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    return {
        method: train_checkpoint(directory / f"{method}.ckpt", method, create_classifier(), draw_images(4), grid=3)
        for method in ("fastshap", "cxplain")
    }


def test_coalition_sizes_follow_shapley_kernel():
    coalitions = draw_shapley_coalitions(40_000, 5, torch.Generator().manual_seed(0))
    assert coalitions[:20_000].equal(~coalitions[20_000:])
    frequencies = coalitions[:20_000].sum(1).bincount(minlength=6) / 20_000
    assert frequencies.tolist() == pytest.approx([0, 0.3, 0.2, 0.2, 0.3, 0], abs=0.01)


def test_grid_preserves_sum_of_unequal_cells():
    grid = CellGrid((7, 5), (3, 2))
    maps = grid.spread_values(torch.arange(6.0))
    assert [maps[grid.cell_indices == cell].sum().item() for cell in range(6)] == pytest.approx(range(6))
    assert CellGrid((224, 224)).shape == (14, 14)
    with pytest.raises(ShapevalError, match=r"grid=\[8, 8\] must .* fit the image of 7 x 5"):
        CellGrid((7, 5), 8)


def test_fastshap_converges_to_shapley_values_of_all_coalitions(tmp_path):
    classifier = create_classifier()
    images = draw_images(2)
    options = {"grid": 3, "perturbation": "mdp", "coalitions": 2048, "lr": 1e-3}
    path = train_checkpoint(tmp_path / "a.ckpt", "fastshap", classifier, images, 100, **options)
    actual = sum_cells(explain(classifier, images, FastShap(checkpoint=path), target=[0, 1, 2]))
    expected = torch.stack([enumerate_shapley_values(classifier, image, "mdp") for image in images])
    assert (actual - expected).norm() < 0.08 * (expected - expected.mean(-1, keepdim=True)).norm()
    torch.testing.assert_close(actual.sum(-1), expected.sum(-1), atol=1e-5, rtol=0)


def test_fastshap_loss_falls_on_new_images_of_linear_model(tmp_path):
    weights = draw_uniform(6, 6, seed=1) - 0.5
    classifier = shapeval.Classifier(lambda pixels: (pixels * weights).sum((2, 3)) * 1000, [0], 1, head="scores")
    new_images = draw_images(8, seed=2)
    options = {"grid": 3, "perturbation": "grey", "coalitions": 8, "lr": 5e-3}
    path = train_checkpoint(tmp_path / "a.ckpt", "fastshap", classifier, draw_images(32), 80, new_images, **options)
    explainer = FastShap(checkpoint=path)
    assert explainer.record.summary.loss_ratio < 0.05
    assert explainer.record.summary.evaluation_count == 80 * 32 * (8 + 1 + 3) + 8 * (8 + 1 + 1)
    expected = sum_cells((new_images - 0.5) * weights * 1000)
    assert (sum_cells(explain(classifier, new_images, explainer)) - expected).norm() < 0.25 * expected.norm()


@pytest.mark.parametrize("spec", ["mean", "marginal", "road", "telea", "blur-3", {"name": "mdp-cell", "cell": 2}])
def test_fastshap_sums_to_score_range_of_training_game(tmp_path, spec):
    classifier = create_classifier()
    references = draw_images(4) / 2
    path = train_checkpoint(tmp_path / "a.ckpt", "fastshap", classifier, references, 1, perturbation=spec, coalitions=2)
    images = draw_images(2, seed=1)
    maps = explain(classifier, images, FastShap(checkpoint=path), target=[2, 0])  # It has no reference set.
    everything = torch.ones(1, 6, 6, dtype=torch.bool)
    for image, values in zip(images, maps, strict=True):
        empty = classifier(get_perturbation(spec)(image, everything, Reference.from_images(references))).mean(0)
        expected = (classifier(image[None])[0] - empty)[[2, 0]]
        assert values.sum((1, 2)).tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_fastshap_requires_users_perturbation_as_option(tmp_path):
    classifier = create_classifier()
    images = draw_images(2)
    path = train_checkpoint(
        tmp_path / "a.ckpt", "fastshap", classifier, images, 1, perturbation=f"{__name__}.Negative", output="logit"
    )
    with pytest.raises(ShapevalError, match="trained with a user's perturbation"):
        FastShap(checkpoint=path)
    with pytest.raises(ShapevalError, match="is not the one that the checkpoint"):
        FastShap(checkpoint=path, perturbation="mean")
    maps = explain(classifier, images, FastShap(checkpoint=path, perturbation=Negative()), target=0, output="logit")
    expected = classifier.compute_logits(images) - classifier.compute_logits(1 - images)
    assert maps.sum((1, 2, 3)).tolist() == pytest.approx(expected[:, 0].tolist(), abs=1e-5)


def test_surrogate_imitates_classifier_and_is_explained(tmp_path):
    classifier = create_classifier()
    images = draw_images(8)
    expected = classifier(images)
    module = create_module("fastshap", classifier, images, grid=3, perturbation="black")
    surrogate_module = SurrogateModule(module.example, FastShapOptions(grid=3, perturbation="black", surrogate_lr=0.01))
    fit_on_images(surrogate_module, images, 60)
    surrogate = surrogate_module.surrogate
    assert classifier(images).equal(expected)
    black = torch.zeros_like(images[:1])
    prior = expected.mean(0)  # The best answer when nothing is visible.
    assert (surrogate(black) - prior).norm() < (classifier(black) - prior).norm() / 2

    module.use_surrogate(surrogate, surrogate_module.evaluation_count)
    fit_on_images(module, images, 1).save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    explainer = FastShap(checkpoint=tmp_path / "a.ckpt")
    assert explainer.record.summary.explains_surrogate
    totals = explain(classifier, images, explainer, target=1).sum((1, 2, 3))
    assert totals.tolist() == pytest.approx((surrogate(images) - surrogate(black))[:, 1].tolist(), abs=1e-5)


def compute_ablation_shares(classifier, images, targets):
    ablation = FeatureAblation(lambda pixels: classifier(pixels).log())
    increases = ablation.attribute(images, 0.5, targets, feature_mask=CELL_INDICES[None, None])
    increases = increases[:, 0, ::2, ::2].flatten(1).clamp(min=1e-7)
    return (increases / increases.sum(1, keepdim=True)).float()


def test_cxplain_targets_equal_feature_ablation():
    classifier = create_classifier()
    images = draw_images(4)
    module = create_module("cxplain", classifier, images, output="logit", grid=3, perturbation="grey")
    fit_on_images(module, images, 1)
    labels = [2, 0, 1, None]
    results = module.run_tasks(module.create_target_task, [Sample("a", image) for image in images], labels)
    expected = compute_ablation_shares(classifier, images, [2, 0, 1, int(classifier(images)[3].argmax())])
    torch.testing.assert_close(torch.stack([shares for (shares,) in results]), expected, atol=1e-5, rtol=0)


def test_cxplain_learns_targets_that_it_computes_once(tmp_path):
    classifier = create_classifier()
    images = draw_images(4)
    path = train_checkpoint(tmp_path / "a.ckpt", "cxplain", classifier, images, 80, grid=3, perturbation="grey")
    explainer = CXPlain(checkpoint=path)
    expected = compute_ablation_shares(classifier, images, classifier(images).argmax(1))
    torch.testing.assert_close(sum_cells(explain(classifier, images, explainer))[:, 0], expected, atol=0.03, rtol=0)
    summary = explainer.record.summary
    assert summary.evaluation_count == 4 * 10 + 80 * 4 * 3 + 4
    assert summary.break_even_image_count == 112  # 1,004 evaluations, and each image saves 9.


def test_storage_key_follows_content_and_not_path(checkpoints, tmp_path):
    copied_path = shutil.copy(checkpoints["fastshap"], tmp_path / "copy.ckpt")
    key = Step("a", FastShap(checkpoint=checkpoints["fastshap"])).key
    assert Step("a", FastShap(checkpoint=copied_path)).key == key
    train_checkpoint(copied_path, "fastshap", create_classifier(), draw_images(4), 2, grid=3)
    assert Step("a", FastShap(checkpoint=copied_path)).key != key


@pytest.mark.parametrize("explainer_class", [FastShap, CXPlain])
def test_explainer_rejects_other_classifier_and_shape(checkpoints, explainer_class):
    explainer = explainer_class(checkpoint=checkpoints[explainer_class.method_name])
    with pytest.raises(ShapevalError, match=r"another classifier.* differ in their weights"):
        explain(create_classifier(seed=1), draw_images(1), explainer)
    with pytest.raises(ShapevalError, match="differ in their normalisation or code"):
        explain(create_classifier(mean=0.4), draw_images(1), explainer)
    with pytest.raises(ShapevalError, match=r"shape \(1, 6, 6\), but the image has \(1, 4, 9\)"):
        explain(create_classifier(), draw_uniform(1, 1, 4, 9), explainer)


def test_explainers_reject_unsupported_targets(checkpoints, tmp_path):
    classifier = create_classifier()
    images = draw_images(1)
    least_likely = int(classifier(images).argmin())
    with pytest.raises(ShapevalError, match="cxplain has one map per image"):
        explain(classifier, images, CXPlain(checkpoint=checkpoints["cxplain"]), target=least_likely)
    with pytest.raises(ShapevalError, match="explains output='probability', but got 'logit'"):
        explain(classifier, images, FastShap(checkpoint=checkpoints["fastshap"]), output="logit")
    path = train_checkpoint(tmp_path / "a.ckpt", "fastshap", classifier, images, 1, top_classes=2)
    with pytest.raises(ShapevalError, match=f"Class {least_likely} is not among"):
        explain(classifier, images, FastShap(checkpoint=path), target=least_likely)


def test_explainer_rejects_other_files(checkpoints, tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.ckpt")
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "weights.ckpt")
    messages = {
        tmp_path: "is not a file",
        tmp_path / "pickled.ckpt": "Weights only load failed",
        tmp_path / "weights.ckpt": "it holds no learned explainer",
        checkpoints["cxplain"]: "it belongs to cxplain",
    }
    for path, message in messages.items():
        with pytest.raises(ShapevalError, match=message):
            FastShap(checkpoint=path)


def test_cxplain_is_scored_by_stability_but_not_by_randomisation(checkpoints):
    explainer = CXPlain(checkpoint=checkpoints["cxplain"])
    images = draw_images(12, seed=3)
    run = shapeval.evaluate(create_classifier(), images, [explainer], ["stability", "randomisation"], progress=False)
    assert run.failures.empty
    assert set(run.scores.loc[run.scores["method"] == "CXPlain", "metric"]) == {"stability"}
