"""Models from transformers, exported files and Lightning checkpoints."""

import pytest
import torch
from assertions import assert_close_to_peak
from cli_helpers import FAST_OPTIONS, run_cli
from lightning import LightningModule, Trainer
from patch_dataset import PatchNet, create_patch_classifier, create_patch_images
from PIL import Image
from torch import nn

import shapeval
from shapeval.images import load_pixels

IMAGES = create_patch_images(3)[0]
OCCLUSION = {"name": "occlusion", "patch": 8, "stride": 8}
TINY_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray((IMAGES[0] * 255).byte().permute(1, 2, 0).numpy()).resize((103, 64)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def compute_probabilities(classifier, photo):
    probabilities = classifier(load_pixels(photo, classifier.preprocessing)[None])[0]
    return dict(zip(classifier.classes.names, probabilities.tolist(), strict=True))


def save_resnet(transformers, path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], id2label=dict(enumerate("abc"))
    )
    transformers.ResNetForImageClassification(config).save_pretrained(path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(path)


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_transformers_classifier_matches_pipeline(transformers, tmp_path, photo, architecture):
    if architecture == "resnet":
        save_resnet(transformers, tmp_path)
    else:
        config = transformers.ViTConfig(**TINY_TOWER, image_size=32, patch_size=8, initializer_range=0.3, num_labels=3)
        transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
        transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    expected = transformers.pipeline("image-classification", str(tmp_path))(str(photo))
    actual = compute_probabilities(shapeval.load(tmp_path), photo)
    assert actual == pytest.approx({entry["label"]: entry["score"] for entry in expected}, abs=3e-3)
    assert shapeval.explain(tmp_path, photo, "gradient").values.shape == (1, 1, 32, 32)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_classifier_matches_model(transformers, tmp_path, photo, family):
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"?": 0, "cat": 1, "dog": 3, ".": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    config = getattr(transformers, f"{family}Config")(
        text_config=TINY_TOWER | {"vocab_size": 5, "max_position_embeddings": 10, "eos_token_id": 4},
        vision_config=TINY_TOWER | {"image_size": 32, "patch_size": 8},
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    size = (
        {"size": {"shortest_edge": 32}, "crop_size": 32} if family == "CLIP" else {"size": {"height": 32, "width": 32}}
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(**size)
    for part in model, tokenizer, processor:
        part.save_pretrained(tmp_path)
    with pytest.raises(shapeval.ShapevalError, match="Pass its classes as class_names"):
        shapeval.load(tmp_path)
    prompts = ["This is a photo of cat.", "This is a photo of dog."]
    inputs = tokenizer(prompts, padding="max_length", max_length=10, return_tensors="pt", return_token_type_ids=False)
    logits = model(**inputs, **processor(Image.open(photo), return_tensors="pt")).logits_per_image[0]
    expected = logits.softmax(0) if family == "CLIP" else logits.sigmoid()
    actual = compute_probabilities(shapeval.load(tmp_path, class_names=["cat", "dog"]), photo)
    assert list(actual.values()) == pytest.approx(expected.tolist(), abs=3e-3)


def test_backbone_and_remote_code_are_rejected(transformers, tmp_path):
    save_resnet(transformers, tmp_path)
    transformers.ResNetModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(shapeval.ShapevalError, match="is not a trained classifier"):
        shapeval.load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(shapeval.ShapevalError, match="Cannot load the model"):
        shapeval.load(tmp_path)
    assert not (tmp_path / "executed").exists()


def export_model(directory, suffix):
    path = directory / f"model{suffix}"
    model = PatchNet().eval()
    if suffix == ".onnx":
        torch.onnx.export(model, (IMAGES[:2],), path, verbose=False)
    elif suffix == ".pt2":
        torch.export.save(torch.export.export(model, (IMAGES[:2],)), path)
    else:
        torch.jit.trace(model, IMAGES).save(path)
    return path


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".pt"])
def test_exported_model_gives_map_of_module(tmp_path, suffix):
    path = export_model(tmp_path, suffix)
    if suffix != ".onnx":
        with pytest.raises(shapeval.ShapevalError, match="can run code when it is loaded"):
            shapeval.load(path, mean=0, std=1)
    with pytest.raises(shapeval.ShapevalError, match="Preprocessing is never guessed"):
        shapeval.load(path, trust_code=True)
    classifier = shapeval.load(path, mean=0, std=1, trust_code=True)
    for method in [OCCLUSION] if suffix == ".onnx" else [OCCLUSION, "gradient"]:
        expected = shapeval.explain(create_patch_classifier(), IMAGES, method).values
        assert_close_to_peak(shapeval.explain(classifier, IMAGES, method).values, expected, 1e-4)
    with pytest.raises(shapeval.ShapevalError, match="A CAM"):
        shapeval.explain(classifier, IMAGES, "gradcam")


def test_onnx_model_runs_from_command_line_and_resumes(tmp_path, photo):
    arguments = ["explain", photo, "--model", export_model(tmp_path, ".onnx"), "--model.mean=0", "--model.std=1"]
    arguments += ["--out", tmp_path / "run", *FAST_OPTIONS]
    assert "needs gradients" in run_cli(*arguments, "--method=gradient")
    for _ in range(2):
        assert run_cli(*arguments, "--method=occlusion") == 0
    assert not (tmp_path / "run" / "replaced").exists()
    assert shapeval.load_run(tmp_path / "run").maps("photo.png", "occlusion").shape == (1, 32, 32)


class ConfigurableNet(LightningModule):
    def __init__(self, class_count, scale=1.0, backbone=None):
        super().__init__()
        self.save_hyperparameters(ignore="backbone")
        self.backbone = backbone or nn.Identity()
        self.head = nn.Linear(3, class_count)

    def forward(self, images):
        return self.hparams.scale * self.head(self.backbone(images).mean((2, 3)))

    def test_step(self, batch):
        return None


def test_checkpoint_hyperparameters_are_used(tmp_path):
    model = ConfigurableNet(5, scale=7.0)
    trainer = Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.test(model, torch.utils.data.DataLoader(IMAGES), verbose=False)
    path = tmp_path / "model.ckpt"
    trainer.save_checkpoint(path)
    options = {"class_path": f"{__name__}.ConfigurableNet", "weights": path, "mean": 0, "std": 1}
    torch.testing.assert_close(shapeval.load(**options).compute_logits(IMAGES), model(IMAGES))
    torch.testing.assert_close(
        shapeval.load(**options, init_args={"scale": 14}).compute_logits(IMAGES), 2 * model(IMAGES)
    )

    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"] |= {
        "_class_path": options["class_path"],
        "backbone": {"class_path": "torch.nn.Tanh"},
    }
    checkpoint["hyper_parameters"]["data_directory"] = tmp_path
    torch.save(checkpoint, path)
    with pytest.raises(shapeval.ShapevalError, match=r"would import 'torch\.nn\.Tanh'"):
        shapeval.load(**options)
    trusted = shapeval.load(path, mean=0, std=1, trust_code=True)
    torch.testing.assert_close(trusted.compute_logits(IMAGES), model(IMAGES.tanh()))
