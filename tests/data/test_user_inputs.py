"""Tables, boxes, datasets, channels, crops and regions, as users bring them."""

import json

import numpy as np
import pytest
import tifffile
import torch
from cli_helpers import FAST_OPTIONS, run_cli
from lightning import LightningDataModule, LightningModule, Trainer
from patch_dataset import PatchNet, create_patch_classifier, create_patch_images
from PIL import ExifTags, Image, ImageOps
from query_helpers import compute_channel_means, draw_uniform, explain_scores
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.datasets import ImageFolder

import shapeval
from shapeval.batches import split_batch
from shapeval.callbacks import Explain
from shapeval.classifier import Preprocessing
from shapeval.data import Data, Folder, Item
from shapeval.images import load_pixels
from shapeval.sample import Sample

IMAGES, LABELS, MASKS = create_patch_images(6)
TABLE = "path,label,split\r\ncafé 1.png,chat tigré,test\r\nb.png,no,Training\r\n"
MODEL_ARGUMENTS = ["--model.class_path=patch_dataset.PatchNet", "--model.mean=0", "--model.std=1"]


def list_table_items(path):
    data = Folder(str(path)).with_split_settings(0, training=False)
    return [(item.name, item.label) for split in ("test", "train") for item in data.get_items(split)]


def save_image(path, image):
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "cp1252")),
        TABLE.replace(",", "\t").encode("utf-16"),
        ("sep=;\r\n" + TABLE.replace(",", ";") + ";;\r\n\r\n").encode(),
        TABLE.replace("\r\n", "\r")
        .replace(",", ", ")
        .replace("path", '"File name"')
        .replace("b.png", r".\b.png")
        .encode(),
    ],
)
def test_table_is_read_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    assert list_table_items(tmp_path / "labels.csv") == [("café 1.png", "chat tigré"), ("b.png", "no")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\n", "row 1: expected a header"),
        ("path,breed\na.png,cat\n", "row 1: expected a header"),
        ("path,label\na.png,cat\na.png,dog\n", "row 3: 'a.png' is listed again"),
        ("path,label\na,b.png,cat\n", "row 2: it has 3 cells"),
        ("path,label,split\na.png,cat,later\n", "row 2: the split must be"),
        ("", "is empty"),
    ],
)
def test_invalid_table_names_its_row(tmp_path, content, message):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(shapeval.ShapevalError, match=message):
        list_table_items(tmp_path / "labels.csv")


def test_table_with_masks_is_evaluated_past_missing_file(tmp_path):
    save_image(tmp_path / "a.png", IMAGES[1])
    Image.fromarray(MASKS[1].numpy()).save(tmp_path / "mask.png")
    (tmp_path / "labels.csv").write_text(f"path,label,mask\n{tmp_path}/a.png,1,mask.png\n{tmp_path}/b.png,0,mask.png\n")
    run = shapeval.evaluate(create_patch_classifier(), tmp_path / "labels.csv", ["gradcam"], ["pointing"])
    assert run.samples["correct"].to_dict() == {"a.png": True}
    assert run.mask("a.png").equal(MASKS[1])
    assert run.failures["sample"].tolist() == ["b.png"]


def test_explain_reads_table(tmp_path):
    save_image(tmp_path / "a.png", IMAGES[1])
    (tmp_path / "labels.csv").write_text("path,label\na.png,3\n")
    result = shapeval.explain(create_patch_classifier(), tmp_path / "labels.csv", "zero", target=["predicted", "label"])
    assert (result.names, result.targets.tolist()) == (["a.png"], [[1, 3]])


def write_boxes(directory, box_format):
    """Annotate the columns 24 to 35 and the rows 12 to 19 of a 60 x 40 image."""
    directory.mkdir()
    if box_format == "coco":
        image = {"id": 7, "file_name": "val/photo.png", "width": 60, "height": 40}
        content = {"images": [image], "annotations": [{"image_id": 7, "bbox": [24, 12, 12, 8]}]}
        (directory / "boxes.json").write_text(json.dumps(content))
        return directory / "boxes.json"
    if box_format == "yolo":
        (directory / "photo.txt").write_text("3 0.5 0.4 0.2 0.2\r\n\r\n")
    else:
        box = "<bndbox><xmin>25</xmin><ymin>13</ymin><xmax>36</xmax><ymax>20</ymax></bndbox>"
        size = "<size><width>60</width><height>40</height></size>"
        (directory / "photo.xml").write_text(f"<annotation>{size}<object>{box}</object></annotation>")
    return directory


def save_oriented(path, upright, orientation):
    """Store pixels that display as ``upright``."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    upright.save(path, exif=exif)
    stored = ImageOps.exif_transpose(Image.open(path))
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(path, exif=exif)


class Brightness(shapeval.Explainer):
    def attribute(self, query):
        return query.image[:1]


@pytest.mark.parametrize("mode", ["crop", "fit", "squash"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixel_and_box_survive_round_trip(tmp_path, mode, orientation):
    (tmp_path / "images").mkdir()
    photo = Image.new("RGB", (60, 40))
    photo.putpixel((17, 29), (255, 255, 255))
    save_oriented(tmp_path / "images/photo.png", photo, orientation)
    classifier = shapeval.Classifier(compute_channel_means, 0, 1, size=120, resize_mode=mode)
    values = shapeval.explain(classifier, tmp_path / "images/photo.png", Brightness()).to_original(0)[0]
    assert divmod(int(values.nan_to_num().argmax()), values.shape[1]) == (29, 17)
    assert values.isnan().sum(1).tolist() == [20 if mode == "crop" else 0] * 40

    boxes = write_boxes(tmp_path / "boxes", ["coco", "voc", "yolo"][orientation % 3])
    run = shapeval.evaluate(classifier, tmp_path / "images", [Brightness()], ["mass"], boxes=boxes)
    torch.testing.assert_close(run.to_original("photo.png", "Brightness")[0], values, equal_nan=True)
    expected = torch.zeros(40, 60, dtype=torch.bool)
    expected[12:20, 24:36] = True
    assert (run.record("photo.png").frame.project_to_image(run.mask("photo.png")[None].float())[0] > 0.5).equal(
        expected
    )


@pytest.mark.parametrize(
    ("box_format", "old", "new", "message"),
    [
        ("yolo", "0.5", "30", "line 1 must be"),
        ("voc", "<xmin>25</xmin>", "", "<xmin> is missing"),
        ("coco", "bbox", "box", "'bbox' is missing"),
    ],
)
def test_invalid_boxes_name_cause(tmp_path, box_format, old, new, message):
    Image.new("RGB", (60, 40)).save(tmp_path / "photo.png")
    boxes = write_boxes(tmp_path / "boxes", box_format)
    path = next((tmp_path / "boxes").iterdir())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(shapeval.ShapevalError, match=message):
        shapeval.evaluate(create_patch_classifier(), tmp_path, [], ["mass"], boxes=boxes)


def test_explain_command_shows_crop_and_saves_values(tmp_path):
    Image.new("RGB", (300, 100), "white").save(tmp_path / "wide.png")
    arguments = [
        *MODEL_ARGUMENTS,
        "--model.pretrained=false",
        "--model.size=30",
        "--method=centre",
        "--out",
        tmp_path / "run",
    ]
    assert run_cli("explain", tmp_path / "wide.png", *arguments) == 0
    values = np.load(next(tmp_path.glob("run/pictures/*.npz")))["centre"]
    np.testing.assert_array_equal(values, shapeval.load_run(tmp_path / "run").maps("wide.png", "centre"))
    overview = np.asarray(Image.open(next(tmp_path.glob("run/samples/*/overview.png"))))
    assert (overview[15, :, 0] == 255).tolist() == [False] * 10 + [True] * 10 + [False] * 10
    assert "crop of the photo" in (tmp_path / "run/report.html").read_text()


ELEMENTS = [
    {"image": (image - 0.5) / 0.25, "label": int(label), "mask": mask, "path": f"/private/scans/{index}.png"}
    for index, (image, label, mask) in enumerate(zip(IMAGES, LABELS, MASKS, strict=True))
]


class NormalisedPatchNet(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = PatchNet()

    def forward(self, images):
        return self.model(images * 0.25 + 0.5)

    def test_step(self, batch):
        return None


class ValidationOnlyModule(LightningDataModule):
    def val_dataloader(self):
        return DataLoader(torch.utils.data.Subset(ELEMENTS, range(6)), batch_size=4, shuffle=True)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (TensorDataset(IMAGES, LABELS, MASKS), "2"),
        (DataLoader(ELEMENTS, 4, collate_fn=lambda batch: default_collate(batch)), "2.png"),
        (ValidationOnlyModule(), "2.png"),
    ],
)
def test_torch_data_keeps_pixels_labels_masks_and_names(source, name):
    classifier = shapeval.Classifier(NormalisedPatchNet(), 0.5, 0.25)
    run = shapeval.evaluate(classifier, source, ["gradcam"], ["pointing"])
    torch.testing.assert_close(run.image(name), IMAGES[2], rtol=0, atol=0.003)
    assert run.mask(name).equal(MASKS[2])
    assert run.samples["correct"].tolist() == [True] * 6
    result = shapeval.explain(classifier, source, "gradcam", target="label")
    assert (result.names[2], result.targets[:, 0].tolist()) == (name, LABELS.tolist())


def test_subset_of_image_folder_keeps_class_names_and_survives_corrupt_file(tmp_path):
    names = ["red", "green", "blue", "yellow"]
    for name, image in zip(names, IMAGES, strict=False):
        (tmp_path / name).mkdir()
        save_image(tmp_path / name / "0.png", image)
    (tmp_path / "red/1.png").write_bytes(b"corrupt")
    dataset = torch.utils.data.Subset(ImageFolder(tmp_path), range(5))
    run = shapeval.evaluate(shapeval.Classifier(PatchNet(), 0, 1, class_names=names), dataset, ["zero"], [])
    assert run.samples["correct"].tolist() == [True] * 4
    assert run.failures["sample"].tolist() == ["3"]


def test_dataset_range_is_never_misread():
    classifier = shapeval.Classifier(PatchNet(), 0.5, 0.25)
    with pytest.raises(shapeval.ShapevalError, match="may be pixels or normalised"):
        shapeval.explain(classifier, TensorDataset(IMAGES * 1.05), "zero")
    result = shapeval.explain(classifier, TensorDataset(IMAGES * 4095), "zero", value_range=(0, 4095))
    torch.testing.assert_close(result.images, IMAGES)


def test_tuple_fields_are_recognised():
    mask = MASKS[0].numpy()
    assert split_batch((Image.new("RGB", (32, 32)), 3, mask)).masks is mask
    fields = split_batch((IMAGES[0], MASKS[0], "a.png"))
    assert (fields.labels, fields.names) == (None, "a.png")


def test_annotation_shared_by_two_images_is_rejected(tmp_path):
    for name in "cat", "dog":
        (tmp_path / name).mkdir()
        Image.new("RGB", (60, 40)).save(tmp_path / name / "photo.png")
    with pytest.raises(shapeval.ShapevalError, match="match the same annotation"):
        Folder(str(tmp_path), boxes=str(write_boxes(tmp_path / "boxes", "yolo"))).with_split_settings(0, False)


def test_callback_reads_mapping_batches(tmp_path):
    callback = Explain(0.5, 0.25, ["gradcam"], ["pointing"], out=tmp_path)
    trainer = Trainer(callbacks=[callback], logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.test(NormalisedPatchNet(), DataLoader(ELEMENTS, 4), verbose=False)
    assert callback.run.tabulate_score("pointing")["gradcam"].to_dict() == {
        f"scans/{index}.png": 1 for index in range(6)
    }


class RequiredArgumentData(Data):
    def __init__(self, count: int, **kwargs):
        super().__init__(**kwargs)
        self.count = count

    def items(self, split):
        return [Item(str(index)) for index in range(self.count)]

    def read(self, item):
        return Sample(item.name, IMAGES[int(item.name)])


def test_data_subclass_takes_required_argument(tmp_path):
    arguments = [*MODEL_ARGUMENTS, "--model.pretrained=false", "--methods=[zero]", "--metrics=[]", *FAST_OPTIONS]
    arguments += ["--out", tmp_path, "--data", f"{__name__}.RequiredArgumentData"]
    assert "count" in run_cli("evaluate", *arguments)
    assert run_cli("evaluate", *arguments, "--data.count=2") == 0
    assert len(shapeval.load_run(tmp_path).samples) == 2


@pytest.mark.parametrize("channel_count", [2, 4, 13])
@pytest.mark.parametrize("layout", ["pages.tif", "samples.tif", "first.npy", "last.npy"])
def test_bands_keep_full_precision(tmp_path, channel_count, layout):
    values = (draw_uniform(channel_count, 20, 24) * 4095).numpy().astype(np.uint16)
    if layout.endswith(".npy"):
        np.save(tmp_path / layout, values if layout == "first.npy" else values.transpose(1, 2, 0))
    elif layout == "pages.tif":
        tifffile.imwrite(tmp_path / layout, values, photometric="minisblack")
    else:
        tifffile.imwrite(tmp_path / layout, values.transpose(1, 2, 0), photometric="minisblack", planarconfig="contig")
    classifier = shapeval.Classifier(compute_channel_means, [0] * channel_count, 1, display_channels=[1])
    result = shapeval.explain(classifier, tmp_path / layout, "zero", value_range=(0, 4095))
    np.testing.assert_allclose(result.images[0], values / 4095, atol=1e-6)
    assert result.display_images.equal(result.images[:, 1:2])


def test_bands_run_through_whole_evaluation(tmp_path):
    images = draw_uniform(3, 5, 16, 16)
    for index, image in enumerate(images):
        np.save(tmp_path / f"{index}.npy", image.numpy())
    model = nn.Sequential(nn.Conv2d(5, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    classifier = shapeval.Classifier(model, [0.5] * 5, 0.25, size=16, display_channels=[4, 2, 0])
    methods = [
        "gradcam",
        {"name": "cpda", "patch": 8},
        *({"name": name, "max_evals": 20} for name in ("lime", "shap-telea")),
    ]
    run = shapeval.evaluate(classifier, tmp_path, methods, out=tmp_path / "run")
    assert run.failures.empty
    torch.testing.assert_close(run.image("1.npy"), images[1, [4, 2, 0]], rtol=0, atol=0.002)


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_follows_rescale_and_window(tmp_path, interpretation):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(np.array([[0, 1000, 1050, 2000]], np.uint16), interpretation, 12)
    dataset.update({"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 50.5, "WindowWidth": 101})
    dataset.save_as(tmp_path / "scan.dcm", enforce_file_format=True)
    pixels = load_pixels(tmp_path / "scan.dcm", Preprocessing.from_arguments([0], 1)).flatten()
    assert (1 - pixels if interpretation == "MONOCHROME1" else pixels).tolist() == [0, 0, 0.5, 1]


def test_heic_is_decoded(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 100, 50))).save(tmp_path / "photo.heic", quality=95)
    pixels = load_pixels(tmp_path / "photo.heic", Preprocessing.from_arguments(0, 1))
    assert (pixels.mean((1, 2)) * 255).tolist() == pytest.approx([200, 100, 50], abs=3)


@pytest.mark.parametrize("method", ["shap-black", "kernel-shap", "lime"])
def test_regions_get_their_exact_contributions(method):
    regions = (draw_uniform(32, 32) * 5).long() * 10
    weights = draw_uniform(3, 32, 32, seed=1)
    options = {} if method == "shap-black" else {"perturbation": "black"}
    values = explain_scores(
        lambda x: (x * weights).sum((1, 2, 3))[:, None], IMAGES[:1], method, regions=regions, **options
    ).values
    for label in regions.unique():
        is_inside = regions == label
        expected = float((IMAGES[0] * weights)[:, is_inside].sum()) / (1 if method == "lime" else int(is_inside.sum()))
        assert values[0, 0][is_inside].unique().tolist() == pytest.approx(
            [expected], rel=0.03 if method == "lime" else 1e-4
        )


def test_changed_region_file_recomputes_maps(tmp_path):
    for name in "images", "regions":
        (tmp_path / name).mkdir()
    save_image(tmp_path / "images/a.png", IMAGES[0])
    for mask in MASKS[:2]:
        Image.fromarray(mask.numpy()).resize((64, 64)).save(tmp_path / "regions/a.png")
        options = {"regions": tmp_path / "regions", "out": tmp_path / "run"}
        values = shapeval.evaluate(create_patch_classifier(), tmp_path / "images", ["shap-grey"], [], **options).maps(
            "a.png", "shap-grey"
        )
        assert (values[0] == values[0][mask][0]).equal(mask)


def test_every_positive_label_is_explained():
    classifier = shapeval.Classifier(lambda x: compute_channel_means(x) - 0.5, 0, 1, head="multilabel")
    images = torch.tensor([[0.1, 0.9, 0.2], [0.7, 0.1, 0.8]])[:, :, None, None].expand(-1, -1, 8, 8)
    result = shapeval.explain(classifier, images, "gradient", target="positive")
    assert (result.targets.tolist(), result.target_counts) == ([[1, 1], [2, 0]], [1, 2])
    run = shapeval.evaluate(classifier, images, ["gradient"], target="positive")
    assert run.failures.empty
    assert [run.record(name).targets for name in "01"] == [[1], [2, 0]]
    with pytest.raises(shapeval.ShapevalError, match="needs independent outputs"):
        shapeval.explain(create_patch_classifier(), IMAGES, "zero", target="positive")


def test_regression_model_gets_recommendation():
    model = nn.Sequential(PatchNet(), nn.Linear(4, 1))
    model[1].weight.data.fill_(1)
    dataset = TensorDataset(create_patch_images(16)[0], 30 * draw_uniform(16))
    run = shapeval.evaluate(shapeval.Classifier(model, 0, 1, head="scores"), dataset, ["gradcam"])
    assert run.failures.empty
    assert (run.recommendation.best, run.recommendation.decided) == ("gradcam", True)


def test_contrast_explains_difference_of_logits(tmp_path):
    classifier = create_patch_classifier()
    options = {"target": ["predicted", "label"], "labels": [0, 3], "output": "logit"}
    result = shapeval.explain(classifier, IMAGES[:2], "gradient", **options)
    images = IMAGES[1:2].clone().requires_grad_()
    logits = classifier.network(images)[0]
    torch.testing.assert_close(result.contrast[1], torch.autograd.grad(logits[1] - logits[3], images)[0][0].sum(0))
    assert (result.target_counts, bool(result.contrast[0].any())) == ([1, 2], False)
    assert "class 1, not class 3" in result.plot().to_bytes("svg").decode()
    shapeval.evaluate(classifier, IMAGES[:2], ["gradient"], [], out=tmp_path, **options)
    assert (tmp_path / "report.html").read_text().count(", not class 3") == 1
