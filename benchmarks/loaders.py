"""Check the model loaders against their own libraries on real photos, and time the loaders and annotation readers."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from harness import DEFAULT_IMAGE_DIRECTORY, Settings, compute_correlation, measure_seconds, print_header, print_row
from processes import measure_process

import shapeval
from shapeval.images import load_pixels, read_image
from shapeval.inference import Predictor

HUB_MODELS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
OCCLUSION = {"name": "occlusion", "patch": 56, "stride": 28}


def compare_hub_models(settings: Settings) -> None:
    import transformers

    paths = settings.list_images(8)
    print_header("Model", "Load, s", "Largest difference from the pipeline", "Backend of a long job", "CAM")
    for name in HUB_MODELS:
        seconds, classifier = measure_seconds(shapeval.load, f"hf/{name}")
        pipeline = transformers.pipeline("image-classification", name)
        errors = []
        for path in paths:
            actual = classifier(load_pixels(path, classifier.preprocessing)[None])[0].topk(5).values
            errors.append(float((actual - torch.tensor([entry["score"] for entry in pipeline(str(path))])).abs().max()))
        predictor = Predictor(classifier, load_pixels(paths[0], classifier.preprocessing))
        predictor.expect_evaluations("fp32", "scores", 10**6)
        with predictor.activate():
            backend = predictor.get_backend()
        cam = shapeval.explain(classifier, paths[0], "gradcam")
        print_row(name, f"{seconds:.1f}", f"{max(errors):.1g}", backend.name, tuple(cam.values.shape))


def compare_exported_models(settings: Settings) -> None:
    classifier = settings.load_classifier("resnet18")
    preprocessing = classifier.preprocessing
    model = classifier.network.model
    example = (torch.zeros(2, 3, 224, 224),)
    path = settings.list_images(1)[0]
    seconds, expected = measure_seconds(shapeval.explain, classifier, path, OCCLUSION)
    print_header("ResNet-18", "Load, s", "50 evaluations, s", "Correlation with the module's map")
    print_row("the module", "", f"{seconds:.1f}", "")
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(model, example, Path(directory, "model.onnx"), verbose=False, external_data=False)
        torch.export.save(torch.export.export(model, example), Path(directory, "model.pt2"))
        torch.jit.trace(model, example).save(Path(directory, "model.pt"))
        options = {"mean": preprocessing.mean, "std": preprocessing.std, "size": preprocessing.resize_crop}
        for file in sorted(Path(directory).iterdir()):
            load_seconds, exported = measure_seconds(lambda: shapeval.load(file, trust_code=True, **options))  # noqa: B023
            seconds, actual = measure_seconds(shapeval.explain, exported, path, OCCLUSION)
            correlation = compute_correlation(actual.values, expected.values)
            print_row(file.suffix, f"{load_seconds:.1f}", f"{seconds:.1f}", f"{correlation:.6f}")


def time_annotation_readers(settings: Settings) -> None:
    """Time a whole command on 2 images of a table, with and without a COCO file of 7 boxes per image."""
    print_header("Images", "CSV, s", "CSV and COCO, s")
    for count in 100, 100_000:
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            photo = root / "photo.png"
            read_image(settings.list_images(1)[0]).resize((320, 240)).save(photo)
            for index in range(count):
                (root / f"{index}.png").symlink_to(photo)
            (root / "labels.csv").write_text("path,label\n" + "".join(f"{i}.png,class{i % 10}\n" for i in range(count)))
            images = [{"id": index, "file_name": f"{index}.png", "width": 320, "height": 240} for index in range(count)]
            boxes = [{"image_id": index // 7, "bbox": [10, 20, 100, 50]} for index in range(7 * count)]
            (root / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes}))
            command = [
                "-m",
                "shapeval",
                "evaluate",
                "--data.root",
                root / "labels.csv",
                "--data.limit=2",
                "--wandb=disabled",
            ]
            command += ["--model.name=test_resnet", "--model.pretrained=false", "--methods=[zero]", "--metrics=[]"]
            options = [["--out", root / "first"], ["--out", root / "second", "--data.boxes", root / "boxes.json"]]
            print_row(f"{count:,}", *(f"{measure_process([*command, *extra])[0]:.1f}" for extra in options))


EXPERIMENTS = {"hub": compare_hub_models, "exported": compare_exported_models, "readers": time_annotation_readers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY, help="a directory of images")
    args = parser.parse_args()
    for name in args.experiments:
        EXPERIMENTS[name](Settings(args.photos, "cpu"))


if __name__ == "__main__":
    main()
