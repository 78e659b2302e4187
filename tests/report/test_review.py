"""The label review, in Chromium on a local file."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import keras_ensemblekit as ek
from keras_ensemblekit.report.page import Report
from tests.support.images import write_image

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 700}}
CLASS_NAMES = ["<img src=x onerror=alert(1)>", '=SUM(1,"é")', "__proto__"]
ISSUE_COUNT = 4
IMAGE_COUNT = 30

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs Chromium on PATH"),
]


def predict_images(images):
    """Predict each image's true class, which differs from the label of the first few."""
    indices = np.array([int(sample_id.split("_")[1]) for sample_id in images.ids])
    true_classes = [images.class_names.index(CLASS_NAMES[index % 3]) for index in indices]
    confidence = 0.99 - indices[:, None] / 1000
    values = np.where(np.eye(3)[true_classes], confidence, (1 - confidence) / 2)
    return ek.Predictions(images.ids, values, images.task, images.labels)


def get_image_id(index):
    return f"@_{index:02}_<!--<script>'\",.png"


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("review"), np.random.default_rng(0)
    rows = [("file", "label")]
    for index in range(IMAGE_COUNT):
        write_image(
            directory / get_image_id(index), rng.integers(256, size=(20, 60, 3), dtype="u1")
        )
        rows.append((get_image_id(index), CLASS_NAMES[(index + (index < ISSUE_COUNT)) % 3]))
    with (directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def report_path(table_path, tmp_path_factory):
    images = ek.load_images(table_path)
    predictions, path = predict_images(images), tmp_path_factory.mktemp("report") / "report.html"
    test = replace(predictions, ids=[f"test/{sample_id}" for sample_id in predictions.ids])
    report = Report(out_of_fold=predictions, training_images=images, test=test)
    report.save(path)
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser, report_path):
    """The report with empty storage. A script error, an alert or a request fails the test."""
    problems = []
    with browser.new_context(viewport=VIEWPORTS["desktop"], offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("requestfailed", lambda request: problems.append(request))
        page.goto(report_path.as_uri())
        yield page
    assert not problems


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download_corrections(page):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(download.value.suggested_filename)
    with Path("corrections.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_image_is_enlarged_undistorted_and_fits_the_viewport(page, viewport):
    page.set_viewport_size(VIEWPORTS[viewport])
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORTS[viewport]["width"]
    thumbnail = page.locator(".card img").first
    thumbnail.click()
    enlarged = page.locator("#viewer img")
    for image in (thumbnail, enlarged):
        assert image.evaluate("image => image.naturalWidth / image.naturalHeight") == 3
        expect(image).to_have_css("object-fit", "contain")
    assert enlarged.bounding_box()["width"] > 2 * thumbnail.bounding_box()["width"]
    expect(page.locator("#viewer-id")).to_have_text(get_image_id(0))
    expect(page.locator("#viewer-prediction")).to_have_text(CLASS_NAMES[0])
    expect(page.locator("#viewer-confidence")).to_contain_text("0.990")
    for control in ("#accept", "#reject", "#next", "#close"):
        expect(page.locator(control)).to_be_in_viewport(ratio=1)
    page.click("#accept")
    expect(page.locator("#viewer-id")).to_have_text(get_image_id(1))


def test_keyboard_marks_survive_a_reload_and_are_downloaded(page):
    page.locator(".card").first.focus()
    press_keys(page, "Enter", "a", "r", "a", "ArrowLeft", "u", "Control+a", "ArrowRight")
    page.fill("#other-label", "not a class")
    press_keys(page, "Enter")
    expect(page.locator("#progress")).to_have_text("Reviewed: 2.")
    page.fill("#other-label", "")
    page.keyboard.type(CLASS_NAMES[2])
    press_keys(page, "Enter", "Escape")
    page.reload()
    expected_marks = [f"Changed to {CLASS_NAMES[0]}", "Label kept", "", "Changed to __proto__"]
    expect(page.locator("[data-title='Label issues'] .mark")).to_have_text(expected_marks)
    assert download_corrections(page) == [
        ["id", "label", "corrected_label"],
        [f"'{get_image_id(0)}", f"'{CLASS_NAMES[1]}", CLASS_NAMES[0]],
        [f"'{get_image_id(1)}", CLASS_NAMES[2], CLASS_NAMES[2]],
        [f"'{get_image_id(3)}", f"'{CLASS_NAMES[1]}", CLASS_NAMES[2]],
    ]


def test_applied_corrections_are_not_listed_and_stay_in_the_next_download(page, table_path):
    page.locator(".card").first.click()
    press_keys(page, "a", "r", "Escape")
    first_rows = download_corrections(page)
    images = ek.load_images(table_path, corrections="corrections.csv")
    assert images.task.decode(images.labels[:2]) == [CLASS_NAMES[0], CLASS_NAMES[2]]
    Report(out_of_fold=predict_images(images), training_images=images).save("second.html")
    page.goto(Path("second.html").absolute().as_uri())
    expect(page.locator(".card")).to_have_count(ISSUE_COUNT - 2)
    page.locator(".card").first.click()
    press_keys(page, "a", "Escape")
    *previous_rows, new_row = download_corrections(page)
    assert previous_rows == first_rows
    assert new_row[0] == f"'{get_image_id(2)}"


def test_confusion_cell_opens_its_images_and_test_labels_are_read_only(page):
    page.locator(".error .cell").get_by_text("2", exact=True).first.click()
    expect(page.locator("#viewer-label")).to_have_text(CLASS_NAMES[1])
    expect(page.locator("#viewer-id")).to_have_text(f"test/{get_image_id(0)}")
    press_keys(page, "a", "ArrowRight")
    expect(page.locator("#viewer-id")).to_have_text(f"test/{get_image_id(3)}")
    expect(page.locator("#accept")).to_be_hidden()
    expect(page.locator("#download")).to_be_disabled()
    press_keys(page, "Escape")
    page.click("summary")
    page.locator("details .error .cell").first.click()
    press_keys(page, "r")
    expect(page.locator("#progress")).to_have_text("Reviewed: 1.")
