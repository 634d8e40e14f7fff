"""The page in Chromium, on runs of the real evaluator and on one whose names are markup."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from patch_dataset import create_patch_classifier, create_patch_images
from run_builders import (
    CLASS_NAMES,
    FLAKY_METHOD,
    MARKUP_SAMPLE_NAMES,
    UNREADABLE_SAMPLE_NAME,
    build_run,
    write_run_report,
)
from torch import nn

import shapeval
from shapeval.data import Task
from shapeval.plotting import compute_colour_limit, render_map_tile

playwright = pytest.importorskip("playwright.sync_api")
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
METRICS = [{"name": "relevance_gain", "steps": 2}]
ANIMALS = ["cat", "wildcat", "dog", "fox"]
READ_VIEW_SCRIPT = """() => [
  location.hash,
  document.querySelector("dialog[open]")?.innerText,
  document.querySelector(".view.active").innerText,
  [...document.querySelectorAll("select, input")]
    .filter((input) => input.checkVisibility())
    .map((input) => input.value),
]"""
READ_PIXELS_SCRIPT = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium_path, args=OFFLINE_BROWSER_FLAGS)
        yield browser
        browser.close()


def evaluate_with_report(path, model, images, methods, metrics=METRICS, **options):
    """Evaluate without ``out``, which would also draw figures, and write the report to ``path``."""
    run = shapeval.evaluate(model, images, methods, metrics, precision="fp32", progress=False, **options)
    return run, write_run_report([run], path)


@pytest.fixture(scope="module")
def large_report(browser, tmp_path_factory):
    """200 samples, which is more than have pictures, of 40 classes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 40))
    images = torch.rand(200, 3, 8, 8)
    labels = model((images - 0.5) / 0.1).argmax(1)
    labels[::4] = (labels[::4] + 1) % 40
    path = tmp_path_factory.mktemp("large")
    return evaluate_with_report(
        path, shapeval.Classifier(model, 0.5, 0.1), images, ["gradient", "centre"], labels=labels
    )


def fail_on_zero(images, targets):
    if images[0, 0, 0, 0] == 0:
        raise RuntimeError("cannot open /home/private/cache.bin")
    return images[:, 0]


@pytest.fixture(scope="module")
def flawed_report(browser, tmp_path_factory):
    """Samples 0 and 4 are dogs that the model calls cats, sample 1 has its mask off the patch, and a method fails."""
    images, labels, masks = create_patch_images(20)
    labels[[0, 4]] = 2
    masks[1] = ~masks[1]
    images[11, 0, 0, 0] = 0
    classifier = shapeval.Classifier(create_patch_classifier().network.model, 0, 1, class_names=ANIMALS)
    methods = ["gradcam", fail_on_zero, "random"]
    path = tmp_path_factory.mktemp("flawed")
    return evaluate_with_report(path, classifier, images, methods, [*METRICS, "mass"], labels=labels, masks=masks)


@contextmanager
def open_page(browser, path, address="", width=1280, **options):
    """Yield the page, then assert that it requested only its own file and logged no error or warning."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    problems = []
    requests = set()
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    try:
        page.goto(f"{path.as_uri()}#{address}")
        yield page
        assert page.evaluate("[...document.images].every(image => !image.complete || image.naturalWidth > 0)")
    finally:
        page.close()
        assert problems == []
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {path.as_uri()}


@contextmanager
def assert_history_restores_views(page):
    """Assert that a reload keeps the view after the block's one step, and that Back and Forward switch between both."""
    view_before = page.evaluate(READ_VIEW_SCRIPT)
    yield
    view_after = page.evaluate(READ_VIEW_SCRIPT)
    assert view_after[1:] != view_before[1:]
    for navigate, expected in (page.reload, view_after), (page.go_back, view_before), (page.go_forward, view_after):
        navigate()
        page.evaluate("new Promise(requestAnimationFrame)")  # The hashchange event is asynchronous.
        assert page.evaluate(READ_VIEW_SCRIPT) == expected


def select_option(page, name, value):
    page.select_option(f"[name={name}]:visible >> nth=-1", value)


def click_link(page, name):
    page.locator("a:visible").get_by_text(name, exact=True).first.click()


def list_visible_samples(page):
    return page.locator("#sample-list .sample").all_text_contents()


def save_export(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return Path(download.value.path())


def test_large_run_lists_sorts_and_exports_every_sample(browser, large_report):
    run, path = large_report
    gains = run.tabulate_score("relevance_gain")["gradient"].sort_values()
    with open_page(browser, path, "view=samples") as page:
        assert page.inner_text("output") == "200 of 200 samples, 150 with pictures"
        page.get_by_role("button", name="Show more").press("Enter")
        assert list_visible_samples(page) == list(gains.index[:50])
        assert page.evaluate("document.activeElement.textContent") == gains.index[25]

        exported = pd.read_csv(save_export(page, "Save samples as CSV"), dtype={"name": str}).set_index("name")
        np.testing.assert_allclose(exported["relevance_gain/gradient"], gains, rtol=1e-5)
        with assert_history_restores_views(page):
            select_option(page, "show", "worst")
        assert list_visible_samples(page) == list(gains.index[:20])

        select_option(page, "metric", "deletion")
        page.get_by_role("link", name="centre (control)").press("Enter")
        assert list_visible_samples(page) == list(run.tabulate_score("deletion")["centre"].nlargest(20).index)
        assert page.evaluate("document.activeElement.textContent") == "centre (control)"

        name = page.evaluate("getCurrentRun().samples.find((sample) => !sample.card).name")
        page.goto(f"{path.as_uri()}#view=samples&sample={name}")
        playwright.expect(page.locator("dialog")).to_contain_text("has scores but no pictures here")
        score = page.locator("dialog tbody td").first.inner_text().replace("\N{MINUS SIGN}", "-")
        assert float(score) == pytest.approx(gains[name], abs=1e-3)


def test_confusion_matrix_of_many_classes_leads_to_samples(browser, large_report):
    run, path = large_report
    (label, prediction), names = max(
        run.samples.query("not correct").groupby(["label", "prediction"]).groups.items(), key=lambda item: len(item[1])
    )
    with open_page(browser, path, "view=classes") as page:
        assert page.locator(".matrix tbody tr").count() == 14
        assert "It shows 14 of 40 classes" in page.inner_text(".confusion")
        select_option(page, "class", label)
        row = page.locator(".matrix tbody tr", has=page.locator(f"th a:text-is('{label}')"))
        assert (
            sum(int(text or 0) for text in row.locator("td").all_inner_texts()) == (run.samples["label"] == label).sum()
        )
        with assert_history_restores_views(page):
            row.get_by_role("link", name=f"and the prediction {prediction}").first.click()
        assert sorted(list_visible_samples(page)) == sorted(names)


def test_filters_are_exact_and_explain_empty_results(browser, flawed_report):
    _, path = flawed_report
    with open_page(browser, path, "view=samples&order=name") as page:
        select_option(page, "label", "cat")
        assert list_visible_samples(page) == ["8", "12", "16"]
        with assert_history_restores_views(page):
            select_option(page, "show", "misclassified")
        assert "2 samples misclassified, and 3 samples with the label “cat”" in page.inner_text(".empty")
        select_option(page, "label", "")
        assert list_visible_samples(page) == ["0", "4"]
        select_option(page, "show", "off-object")
        assert list_visible_samples(page) == ["1"]
        select_option(page, "show", "failed")
        assert list_visible_samples(page) == ["11"]
        page.fill("[name=search]", "cat")
        assert "No sample has “cat” in its name" in page.inner_text(".empty")

        click_link(page, "Clear the filters")
        select_option(page, "method", "fail_on_zero")
        for order in "worst", "best":
            select_option(page, "order", order)
            assert list_visible_samples(page)[-1] == "11"
        click_link(page, "11")
        assert "fail_on_zero failed: RuntimeError: cannot open cache.bin" in page.inner_text("dialog")
    assert "/home/private" not in path.read_text()


def test_misclassified_filter_explains_labels_that_are_not_model_classes(browser, tmp_path):
    classifier = shapeval.Classifier(create_patch_classifier().network.model, 0, 1, class_names=ANIMALS)
    images = create_patch_images(2)[0]
    _, path = evaluate_with_report(tmp_path, classifier, images, ["gradcam"], [], labels=["Bengal", "Bengal"])
    with open_page(browser, path, "view=samples&show=misclassified") as page:
        assert "such as “Bengal”, are not the model's classes" in page.inner_text(".empty")
        click_link(page, "Classes")
        assert page.locator(".matrix thead span").all_text_contents() == ["cat", "wildcat"]


def test_rankings_export_and_define_their_terms(browser, flawed_report):
    run, path = flawed_report
    expected = run.rankings[0].table
    with open_page(browser, path) as page:
        page.locator(".term:visible", has_text="scoring fill").focus()
        assert "What replaces the pixels" in page.inner_text("#tooltip")
        page.locator(".term:visible", has_text="gradcam").last.hover()
        assert page.inner_text("#tooltip").startswith("Grad-CAM")

        exported = pd.read_csv(save_export(page, "Save relevance_gain as CSV"), index_col="method")
        np.testing.assert_allclose(exported[["mean", "low", "high"]], expected[["mean", "low", "high"]], rtol=1e-5)
        assert "\nfail\\_on\\_zero & $" in save_export(page, "Save relevance_gain as LaTeX").read_text()
        texts = set(ElementTree.parse(save_export(page, "Save relevance_gain as SVG")).getroot().itertext())
        assert {"fail_on_zero", "random (control)", "relevance_gain: mean and 95% interval, higher is better"} <= texts

        click_link(page, "Scores")
        assert save_export(page, "Save summary as LaTeX").read_text() == run.to_latex()
        curve = pd.read_csv(save_export(page, "Save deletion (lower is better) as CSV")).query("method == 'gradcam'")
        np.testing.assert_allclose(curve.iloc[:, 2], run.curves()["deletion"]["gradcam"], rtol=1e-5)


def test_viewer_draws_true_maps_of_each_target_with_values(browser, tmp_path):
    data = Task("spatial", samples=20, limit=3)
    methods = [{"name": "shap-mdp", "max_evals": 20}, "zero"]
    options = {"target": [0, 1], "output": "logit"}
    run, path = evaluate_with_report(tmp_path, data.build_generator(), data, methods, ["residual", *METRICS], **options)
    sample = run.requested_samples[0]
    with open_page(browser, path, "view=samples&layout=maps&order=index") as page:
        with assert_history_restores_views(page):
            page.get_by_role("link", name=f"Enlarge shap-mdp of {sample}").nth(1).click()
        dialog = page.locator("dialog")
        assert dialog.locator("figcaption").all_text_contents() == ["image", "truth", "shap-mdp"]
        assert dialog.locator("polyline").count() == 2

        truth = run.truth(sample)[1].numpy()
        canvas = dialog.locator("canvas[aria-label=truth][data-painted]")
        pixels = np.reshape(canvas.evaluate(READ_PIXELS_SCRIPT), (*truth.shape, 4))[..., :3]
        np.testing.assert_allclose(pixels, render_map_tile(run.image(sample), truth, "map"), atol=6)
        box = canvas.bounding_box()
        assert box["width"] > 300
        row, column = np.unravel_index(np.abs(truth).argmax(), truth.shape)
        canvas.hover(
            position={
                "x": (column + 0.5) / truth.shape[1] * box["width"],
                "y": (row + 0.5) / truth.shape[0] * box["height"],
            }
        )
        readout = dialog.locator(".value", has_text="≈").first.inner_text()
        assert float(readout[2:].replace("\N{MINUS SIGN}", "-")) == pytest.approx(truth[row, column], rel=0.06)

        select_option(page, "scale", "method")
        limit = max(compute_colour_limit(values) for name in run.samples.index for values in run.maps(name, "shap-mdp"))
        assert float(dialog.locator(".colour-bar span").last.inner_text().lstrip("≥")) == pytest.approx(limit, rel=0.06)
        dialog.get_by_label("truth", exact=True).first.press("Space")
        assert dialog.locator("figcaption").all_text_contents() == ["image", "shap-mdp"]
        assert page.evaluate("document.activeElement.type") == "checkbox"
        page.keyboard.press("ArrowRight")
        assert dialog.locator("h2").inner_text().startswith(run.requested_samples[1])
        page.fill("[name=opacity]", "25")
        page.reload()
        assert dialog.locator("canvas").evaluate("canvas => getComputedStyle(canvas).opacity") == "0.25"
        page.keyboard.press("Escape")
        page.wait_for_url(lambda url: "sample=" not in url)
        assert not dialog.is_visible()


def test_comparison_marks_controls_and_unfinished_runs(browser, large_report, flawed_report, tmp_path):
    unfinished_run = build_run(tmp_path / "unfinished", sample_count=3, completed_count=2)
    path = write_run_report([flawed_report[0], large_report[0], unfinished_run], tmp_path)
    with open_page(browser, path) as page:
        rows = page.locator(".comparison").first.locator("tbody .name").all_inner_texts()
        assert {"gradcam", "random (control)", "centre (control)"} <= set(rows)
        assert page.locator(".control .best").count() == 0
        with assert_history_restores_views(page):
            click_link(page, "unfinished")
        assert "2 of 4 samples" in page.inner_text(".run-heading:visible")
        assert page.inner_text(".run-heading:visible .badge") == "unfinished"
        click_link(page, "Samples")
        assert page.inner_text("output") == "2 of 2 samples"
        with assert_history_restores_views(page):
            select_option(page, "run", flawed_report[0].name)
        assert page.inner_text("output") == "20 of 20 samples"


def test_run_of_first_format_gets_every_view(browser, tmp_path):
    run = shapeval.load_run(Path(__file__).parents[1] / "fixtures" / "format-1")
    expected_texts = {"Scores": "delta_f", "Classes": "Confusion matrix", "Run": "shapeval train", "Samples": "2 of 2"}
    with open_page(browser, write_run_report([run], tmp_path)) as page:
        for tab, expected_text in expected_texts.items():
            click_link(page, tab)
            assert expected_text in page.inner_text(".view.active")
        click_link(page, "spatial-0018")
        assert page.locator("dialog canvas").count() == 3


def test_every_view_escapes_names_and_fits_dark_phone(browser, tmp_path):
    path = write_run_report([build_run(tmp_path / "<em>toy")], tmp_path)
    with open_page(browser, path, width=360, color_scheme="dark") as page:
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 24)"
        assert page.locator(".view.active th", has_text="evaluations").is_visible()
        text = ""
        for view in "scores", "classes", "failures", "run", "summary", "samples":
            page.click(f"nav [data-view={view}]")
            text += page.inner_text("body")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        click_link(page, "Maps")
        page.locator("#sample-list .sample").first.click()
        assert page.locator("dialog").evaluate("dialog => dialog.scrollWidth") == 360
        names = [*MARKUP_SAMPLE_NAMES, *CLASS_NAMES, FLAKY_METHOD, "<em>toy", UNREADABLE_SAMPLE_NAME, "<i>no luck</i>"]
        assert [name for name in names if name not in text] == []
        assert page.locator("b, i, u, s, em, [onerror]").count() == 0
        assert page.title() == "<em>toy · shapeval"
        assert (
            page.evaluate("""formatCsv({ columns: ["=1+1", 'a,"b"'], rows: [[-1, null]] })""")
            == '\'=1+1,"a,""b"""\n-1,\n'
        )
