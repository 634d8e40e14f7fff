"""``shapeval.evaluate()``, and the recommendation that it returns."""

import gc
import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import IntegratedGradients, LayerGradCam
from cli_helpers import FAST_OPTIONS, REPOSITORY_ROOT, run_cli, start_process, wait_for_exit
from patch_dataset import PatchNet, create_patch_classifier, create_patch_images
from PIL import Image
from query_helpers import draw_uniform

import shapeval

IMAGES, LABELS, MASKS = create_patch_images(40)
OCCLUSION = {"name": "occlusion", "patch": 4, "stride": 2}
GAIN = {"name": "relevance_gain", "steps": 8}


def evaluate_patches(methods, metrics=(GAIN,), count=16, **options):
    return shapeval.evaluate(create_patch_classifier(), IMAGES[:count], methods, metrics, progress=False, **options)


def save_images(directory, count):
    paths = [directory / str(int(label)) / f"{index // 4}.png" for index, label in enumerate(LABELS[:count])]
    for path, image in zip(paths, IMAGES, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
    return paths


def test_recommendation_orders_degraded_maps_and_rejects_wrong_ones():
    good = MASKS.float()
    noise = draw_uniform(*good.shape)
    maps = {"good": good, "noisy": (good + 2 * noise).numpy(), "noisier": good + 5 * noise, "negated": -good}
    run = evaluate_patches([], count=40, maps=maps)
    recommendation = run.recommendation
    assert (recommendation.best, recommendation.worse) == ("good", ["noisy", "noisier"])
    assert list(recommendation.rejected) == ["negated"]
    assert recommendation.decided
    assert str(run).startswith("Use good.")
    assert "negated (rejected)" in run.to_latex()


def test_default_evaluation_writes_recommendation_and_resumes(tmp_path):
    run = evaluate_patches([OCCLUSION, "gradcam"], None, labels=LABELS[:16], masks=MASKS[:16], out=tmp_path)
    assert json.loads((tmp_path / "recommendation.json").read_text()) == asdict(run.recommendation)
    assert run.recommendation.costs == {"occlusion": 15 * 15 + 1, "gradcam": 3}
    assert run.recommendation.cheapest == "gradcam"
    assert run.samples["correct"].all()
    assert run.tabulate_score("grid_pointing")["gradcam"].notna().tolist() == [True] * 6 + [False] * 10
    pd.testing.assert_series_equal(pd.read_csv(tmp_path / "summary.csv")["mean"], run.summary["mean"])
    report = (tmp_path / "report.html").read_text()
    assert report.index(str(run).splitlines()[0]) < report.index("of the model&#39;s evidence lies on the object")
    records = {path: path.stat().st_mtime_ns for path in tmp_path.glob("samples/*/*")}
    evaluate_patches([OCCLUSION, "gradcam"], None, labels=LABELS[:16], masks=MASKS[:16], out=tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("samples/*/*")} == records


def test_method_that_finds_evidence_off_object_is_not_blamed():
    run = evaluate_patches(["gradcam"], [GAIN, "mass"], masks=~MASKS[:16])
    assert (run.recommendation.best, run.recommendation.rejected) == ("gradcam", {})
    assert "the model relies on something other than the object" in run._repr_html_()


def test_model_near_chance_is_headline():
    assert str(evaluate_patches(["gradcam"], labels=LABELS[:16].roll(1))).startswith(
        "The model is near or below chance"
    )


def test_function_is_scored_and_its_cost_counted():
    classifier = create_patch_classifier()

    def differentiate(images, targets):
        logits = classifier.network.model(images.requires_grad_())
        return torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), images)[0]

    run = shapeval.evaluate(classifier, IMAGES[:3], [differentiate, "gradient"], [GAIN], target="top-2")
    torch.testing.assert_close(run.maps("1", "differentiate"), run.maps("1", "gradient"))
    assert run.recommendation.costs["differentiate"] == 2 * 3


def test_captum_methods_work_as_they_are():
    classifier = create_patch_classifier()
    model = classifier.network.model
    methods = [
        {"name": IntegratedGradients(model).attribute, "label": "path"},
        {"name": LayerGradCam(model, model.detect).attribute, "label": "coarse"},
    ]
    run = shapeval.evaluate(classifier, IMAGES[:2], methods, [GAIN])
    expected = IntegratedGradients(model).attribute(IMAGES[1:2], target=1).sum(1)
    torch.testing.assert_close(run.maps("1", "path"), expected.float())
    assert MASKS[1].flatten()[run.maps("1", "coarse").argmax()]


def test_failing_method_is_named():
    def fail_on_blue(images, targets):
        assert targets.item() != 2, "no blue"
        return images[:, 0]

    run = evaluate_patches(["gradcam", fail_on_blue], seed=1)
    assert run.recommendation.errors == {"fail_on_blue": run.failures["error"][0]}
    assert "fail_on_blue failed on 4 samples" in str(run)
    with pytest.raises(shapeval.ShapevalError, match=r"Cannot use <lambda>: .* has the shape"):
        evaluate_patches([lambda images, targets: images[0].permute(1, 2, 0)])


def test_unchecked_best_method_is_qualified_in_headline():
    run = evaluate_patches(["gradient"], [GAIN, "grid_pointing"], maps={"mask": MASKS[:16]})
    assert "no sanity check could run on it" in str(run).splitlines()[0]


def test_recommendation_reports_order_that_changes_with_fill():
    """Black changes the left pixel most, and white the right one. Any change lowers the score."""
    images = torch.tensor([0.9, 0.1]).expand(2, 1, 1, 2)

    def compute_score(batch):
        return -(batch - images[0]).abs().sum((1, 2, 3))[:, None]

    maps = {"left": images[:, 0], "right": 1 - images[:, 0]}
    metric = {"name": "faithfulness", "fills": ["black", "white"], "steps": 2}
    run = shapeval.evaluate(compute_score, images, [], metric, maps=maps)
    assert "The order changes with the fill: left, right under black; right, left under white." in str(run)


def test_earlier_method_does_not_limit_until_decided(tmp_path):
    evaluate_patches([], count=40, maps={"old": MASKS}, limit=16, out=tmp_path)
    noisy = [MASKS + 3 * draw_uniform(*MASKS.shape, seed=seed) for seed in range(2)]
    maps = {"a": noisy[0], "b": noisy[1], "negated": -MASKS.float()}
    options = {"count": 40, "maps": maps, "until_decided": True, "margin": 0.001}
    resumed = evaluate_patches([], out=tmp_path, **options).recommendation
    assert (resumed.sample_count, resumed.best) == (40, evaluate_patches([], **options).recommendation.best)


@pytest.mark.parametrize("labels", [pd.Series([0, None, 2]), torch.tensor([[0.0], [-1], [2]]), ["0", None, "2"]])
def test_labels_may_be_missing(labels):
    run = evaluate_patches(["zero"], count=3, labels=labels, target=np.int64(1))
    assert run.samples["correct"].tolist() == [True, pd.NA, True]


def test_changed_array_is_scored_again(tmp_path):
    for sign in 1, -1:
        run = evaluate_patches([], count=4, maps={"theirs": sign * MASKS[:4].float()}, out=tmp_path)
        assert (sign * run.tabulate_score("relevance_gain")["theirs"] > 0.3).all()


def test_directory_and_paths_give_same_scores(tmp_path):
    paths = save_images(tmp_path, 8)
    order = np.argsort(paths)
    classifier = create_patch_classifier()
    by_path = shapeval.evaluate(classifier, paths, [], [GAIN], maps={"mask": MASKS[:8]}, labels=list("01230123"))
    by_directory = shapeval.evaluate(classifier, tmp_path, [], [GAIN], maps={"mask": MASKS[order]})
    pd.testing.assert_frame_equal(by_path.scores, by_directory.scores)
    pd.testing.assert_frame_equal(by_path.samples, by_directory.samples)


def test_maps_follow_sorted_paths_or_names(tmp_path):
    for name in "cat/0.png", "cat-wild/0.png":
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (32, 32)).save(tmp_path / name)
    maps = {"ordered": MASKS[:2], "named": {"cat-wild/0.png": MASKS[1], "cat/0.png": MASKS[0]}}
    run = shapeval.evaluate(create_patch_classifier(), tmp_path, [], [], maps=maps)
    assert all(run.maps("cat/0.png", label)[0].bool().equal(MASKS[0]) for label in maps)


def test_run_without_out_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = evaluate_patches(["gradcam"], count=2)
    path = run.path
    assert run.maps("0", "gradcam").shape == (1, 32, 32)
    del run
    gc.collect()
    assert not path.exists()
    assert not list(tmp_path.iterdir())


def test_user_text_stays_text_in_latex_notebook_and_charts(tmp_path):
    label = r"<b>a_b & 5% $x$ \input{secret} with a name that is longer than the margin</b>"
    run = evaluate_patches(["gradcam"], maps={label: MASKS[:16]}, out=tmp_path)
    latex = run.to_latex()
    assert r"a\_b \& 5\% \$x\$ \textbackslash{}input\{secret\}" in latex
    assert latex.count(r"\mathbf") >= 1
    assert "<b>" not in run._repr_html_()
    assert run_cli("report", tmp_path, "--latex", "--charts", "svg") == 0
    assert (tmp_path / "summary.tex").read_text() == latex
    charts = list(tmp_path.glob("pictures/charts/*.svg"))
    assert len(charts) == 4
    assert all("a name that is longer than the margin" in chart.read_text() for chart in charts)


def test_until_decided_drops_worse_method_and_stops_early():
    good = MASKS.float()
    maps = {"good": good, "weak": good + 5 * draw_uniform(*good.shape)}
    run = evaluate_patches([], count=40, maps=maps, until_decided=True)
    assert (run.recommendation.best, run.recommendation.decided, len(run.samples)) == ("good", True, 16)
    is_degraded = (torch.arange(40) % 2 == 0).view(-1, 1, 1)
    noisy = good + 3 * draw_uniform(*good.shape, seed=1)
    maps = {"even": noisy.where(is_degraded, good), "odd": good.where(is_degraded, noisy), "negated": -good}
    run = evaluate_patches([], count=40, maps=maps, until_decided=True)
    assert run.tabulate_score("relevance_gain").count()[["even", "odd", "negated"]].tolist() == [40, 40, 16]
    assert (len(run.recommendation.tied), run.recommendation.decided) == (1, False)


def test_until_decided_is_same_on_two_ranks_and_after_resume(tmp_path):
    save_images(tmp_path / "images", 40)
    torch.save(PatchNet().state_dict(), tmp_path / "weights.pt")
    arguments = [
        *("--model.class_path", "patch_dataset.PatchNet", "--model.weights", tmp_path / "weights.pt"),
        *("--model.mean", 0, "--model.std", 1, "--data.root", tmp_path / "images", "--until_decided", "true"),
        *("--methods", "[gradcam, eigencam, random, centre]", *FAST_OPTIONS),
    ]
    assert run_cli("evaluate", *arguments, "--out", tmp_path / "one", "--data.limit", 9) == 0
    assert run_cli("evaluate", *arguments, "--out", tmp_path / "one") == 0
    process = start_process(
        REPOSITORY_ROOT / "evaluate.py", *arguments, "--out=two", "--trainer.devices=2", cwd=tmp_path
    )
    assert "The result was decided after 16 of 40 samples." in wait_for_exit(process)
    one, two = (shapeval.load_run(tmp_path / name) for name in ("one", "two"))
    pd.testing.assert_frame_equal(one.scores, two.scores, atol=1e-4)
    assert (two.recommendation.best, list(two.recommendation.rejected)) == ("gradcam", ["eigencam"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1]}, "4 images, but labels has 2"),
        ({"labels": [0, 1, 2, 9]}, "Class 9 is out of range"),
        ({"labels": [0, 1, "a", 2]}, "all class indices or all names"),
        ({"masks": MASKS[:4] * 0.5}, "0 off the object and 1 on it"),
        ({"maps": {"theirs": MASKS}}, r"4 images, but maps\['theirs'\] has 40"),
        ({"maps": {"theirs": MASKS[:4, :5]}}, r"has the shape \(1, 5, 32\)"),
        ({"maps": {"gradcam": MASKS[:4]}}, "listed twice"),
        ({"target": LABELS[:4]}, "pass the classes as labels"),
        ({"margin": 2}, "margin must be above 0 and at most 1"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(shapeval.ShapevalError, match=message):
        evaluate_patches(["gradcam"], count=4, **options)
