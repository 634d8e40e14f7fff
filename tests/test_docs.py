"""The examples of the current and the released docs run as written, with a small network in place of timm's."""

import ast
import importlib
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from cli_helpers import REPOSITORY_ROOT, run_cli
from my_models import Net
from PIL import Image

from shapeval.commands.settings import JobCLI

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = [
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted(DOCS_DIRECTORY.glob("*.md")),
]
RELEASED_PAGE_PATHS = sorted((REPOSITORY_ROOT / "tests/fixtures/released-examples").glob("*/*.md"))
MODULE_HEADER_PATTERN = re.compile(r"# (\w+\.py)\n")
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class FakeTimmModel(Net):
    def __init__(self, name, pretrained=False, num_classes=None, **_):
        super().__init__(num_classes or 1000)
        self.num_classes = num_classes or 1000
        self.pretrained_cfg = timm.get_pretrained_cfg(name).to_dict()

    def reset_classifier(self, num_classes):
        self[-1] = torch.nn.Linear(4, num_classes)
        self.num_classes = num_classes


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize((300, 240), Image.Resampling.NEAREST).save(path)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Change to a directory that holds the files that the examples read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timm, "create_model", FakeTimmModel)
    rng = np.random.default_rng(0)
    for name in ("cat/0", "dog/1"):
        save_image(f"photos/{name}.jpg", rng.integers(0, 256, (4, 5, 3)))
        save_image(f"masks/{name}.png", np.eye(4, 5) * 255)
        Path("their_maps", name).parent.mkdir(parents=True)
        np.save(f"their_maps/{name}.npy", rng.random((7, 7)))
    save_image("cat.jpg", rng.integers(0, 256, (4, 5, 3)))

    pets_directory = Path("data/oxford-iiit-pet")
    for split, image_indices in [("trainval", range(8)), ("test", range(8, 10))]:
        lines = []
        for class_id, breed in enumerate(["Bengal", "beagle"], start=1):
            for image_index in image_indices:
                name = f"{breed}_{image_index}"
                save_image(pets_directory / f"images/{name}.jpg", rng.integers(0, 256, (4, 5, 3)))
                save_image(pets_directory / f"annotations/trimaps/{name}.png", 2 - np.eye(4, 5))
                lines.append(f"{name} {class_id} {class_id} 1\n")
        (pets_directory / f"annotations/{split}.txt").write_text("".join(lines))
    Path("classes.txt").write_text("cat\ndog\n")
    torch.save(Net().state_dict(), "weights.pt")


def extract_examples(page_path):
    """Yield each Python block as a string, and the arguments of each ``shapeval`` command as a list."""
    for language, code in CODE_BLOCK_PATTERN.findall(page_path.read_text()):
        if language == "python":
            yield code
            continue
        for line in code.replace("\\\n", " ").splitlines():
            tokens = shlex.split(line, comments=True)
            if tokens[:1] == ["shapeval"]:
                yield tokens[1:]


def run_examples(examples):
    """Run one page's examples in order. A Python block that starts with ``# name.py`` is saved as that module."""
    namespace = {"__name__": "example"}
    for example in examples:
        if isinstance(example, str):
            module_header = MODULE_HEADER_PATTERN.match(example)
            if module_header:
                Path(module_header[1]).write_text(example)
                importlib.invalidate_caches()
            else:
                exec(example, namespace)
        elif "--trainer.devices" in example:
            assert JobCLI(example[0], [*example[1:], "--trainer.accelerator=cpu"]).trainer.world_size > 1
        else:
            assert run_cli(*example) == 0, example


def is_prerequisite(example, later_example):
    """Return whether ``later_example`` may use a variable, a module or the run directory that ``example`` creates."""
    if isinstance(example, str):
        return isinstance(later_example, str) or MODULE_HEADER_PATTERN.match(example) is not None
    return "--out" in example and Path(example[example.index("--out") + 1]).parts[0] in str(later_example)


def select_uncovered_examples(examples, covered_examples):
    """Return the ``examples`` that are not in ``covered_examples``, with their prerequisites, in order."""
    selected_examples = []
    for example in reversed(examples):
        if example not in covered_examples or any(is_prerequisite(example, later) for later in selected_examples):
            selected_examples.insert(0, example)
    return selected_examples


def list_anchors(page_path):
    """Return the fragment identifiers that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK_PATTERN.sub("", page_path.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize(
    "page_path", [path for path in PAGE_PATHS if any(extract_examples(path))], ids=lambda path: path.name
)
def test_docs_examples_run(page_path):
    run_examples(extract_examples(page_path))


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize("page_path", RELEASED_PAGE_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_released_examples_run(page_path):
    """An example that is still in the current docs runs in ``test_docs_examples_run``, and is not repeated."""
    released_examples = list(extract_examples(page_path))
    assert released_examples
    current_examples = [example for path in PAGE_PATHS for example in extract_examples(path)]
    run_examples(select_uncovered_examples(released_examples, current_examples))


def test_select_uncovered_examples_keeps_prerequisites():
    unrelated_command = ["evaluate", "--out", "other"]
    required_command = ["evaluate", "--out", "sweep/small"]
    examples = ["import shapeval", unrelated_command, required_command, "shapeval.load_run('sweep/small')", "pass"]
    covered_examples = [*examples[:3], "pass"]
    assert select_uncovered_examples(examples, covered_examples) == [examples[0], required_command, examples[3]]
    assert select_uncovered_examples(examples, examples) == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_docs_relative_links_resolve(page_path):
    broken_links = []
    for relative_path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page_path.read_text()):
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append((relative_path, anchor))
    assert broken_links == []


def test_readme_links_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    assert [path.name for path in DOCS_DIRECTORY.glob("*.md") if f"(docs/{path.name})" not in readme] == []


def test_generated_pages_are_current():
    pages = runpy.run_path(str(DOCS_DIRECTORY / "generate.py"))["render_pages"]()
    for name, content in pages.items():
        assert (DOCS_DIRECTORY / name).read_text() == content, f"docs/{name} is out of date. Run `make docs`."


def test_troubleshooting_messages_occur_in_source():
    source_strings = "\n".join(
        node.value
        for directory in ("src", "callbacks")
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r"^\| `(.+?)` \|", (DOCS_DIRECTORY / "troubleshooting.md").read_text(), re.MULTILINE)
    assert messages
    fragments = [fragment.strip() for message in messages for fragment in message.split("...")]
    assert [fragment for fragment in fragments if fragment not in source_strings] == []
