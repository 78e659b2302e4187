"""The manual, the manuals of earlier releases, and the examples run as written."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit.cli import main
from tests.support.processes import REPOSITORY_PATH

PAGES = [*REPOSITORY_PATH.glob("*.md"), *REPOSITORY_PATH.glob("docs/*.md")]
RELEASE_COMMITS = {"0.1.0": "f24ecaf", "0.2.0": "77ca9e5"}


def check_readme(variables):
    assert variables["run"].is_complete and Path("ensemble.keras").exists()


def check_components(variables):
    assert variables["weights"][0] > 0.9 and Path("ensemble.keras").exists()


def check_augmentation(variables):
    batch, original = variables["batch"], variables["x"][:32]
    assert batch.dtype == np.uint8 and batch.shape == original.shape
    assert not np.array_equal(batch, original)
    assert variables["run"].predictions.score("accuracy").value > 0.5


def check_models(variables):
    assert variables["run"].predictions.score("accuracy").value > 0.9


def check_schedule_and_monitor(variables):
    assert float(variables["flowers"](500)) == pytest.approx(4e-4)
    assert variables["monitor"].best_epoch == 3


def check_scores(variables):
    predictions = variables.get("predictions") or variables["mine"]
    assert predictions.score("accuracy").value == pytest.approx(2 / 3)


# The serving example of docs/deploying.md needs an export, so tests/test_inference.py runs it.
PAGE_CHECKS = {
    "README.md": check_readme,
    "docs/augmentation.md": check_augmentation,
    "docs/components.md": check_components,
    "docs/models.md": check_models,
    "docs/schedule-and-monitor.md": check_schedule_and_monitor,
    "docs/scores.md": check_scores,
}


def extract_code(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))


def read_released_file(version, path):
    command = ["git", "-C", REPOSITORY_PATH, "show", f"{RELEASE_COMMITS[version]}:{path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        pytest.skip("needs the repository's history")
    return result.stdout


def parse_commands(text):
    """Parse each command line in `text` without running it, and return their number."""
    lines = re.findall(r"^ensemblekit (.*)", text.replace("\\\n", ""), re.M)
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.commands[name].make_context(name, arguments)
    return len(lines)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGE_CHECKS)
def test_current_and_released_python_examples_run(page, dataset_path, tmp_path, monkeypatch):
    versions = ["0.2.0", "0.1.0"] if page == "docs/components.md" else ["0.2.0"]
    texts = [(REPOSITORY_PATH / page).read_text()]
    texts += [read_released_file(version, page) for version in versions]
    for index, code in enumerate(dict.fromkeys(map(extract_code, texts))):
        shutil.copytree(dataset_path / "train", tmp_path / str(index) / "photos")
        monkeypatch.chdir(tmp_path / str(index))
        variables = {}
        exec(code, variables)
        PAGE_CHECKS[page](variables)


def test_every_page_with_python_examples_is_checked():
    pages = [page for page in PAGES if extract_code(page.read_text())]
    paths = {page.relative_to(REPOSITORY_PATH).as_posix() for page in pages}
    assert paths == {*PAGE_CHECKS, "docs/deploying.md"}


def test_documented_commands_parse():
    assert parse_commands("\n".join(page.read_text() for page in PAGES)) > 15


def test_released_commands_parse():
    names = ["command-line", "competitions", "deploying", "devices", "tutorial", "your-own-models"]
    texts = [read_released_file("0.2.0", f"docs/{name}.md") for name in names]
    assert parse_commands("\n".join(texts)) > 15


def test_links_and_anchors_exist():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_binary_example_scores_every_variant(dataset_path, monkeypatch, capsys):
    arguments = [str(dataset_path / "train"), "red", "blue", "--epochs", "1"]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    runpy.run_path(str(REPOSITORY_PATH / "examples/binary.py"))
    assert capsys.readouterr().out.count(" accuracy ") == 7
