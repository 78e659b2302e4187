"""Decoding of datasets: formats, transparency, bit depth, limits and errors."""

import io
import json
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data import lazy_array
from keras_ensemblekit.data.images import decoding
from keras_ensemblekit.data.images.decoding import BASIC_PREPARATION, Preparation
from keras_ensemblekit.data.images.formats import has_image_content
from keras_ensemblekit.data.sources.records import ImageRecord
from tests.support.images import make_images, write_class_directories

PHOTO = make_images(1)[0][0]
PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM")


def create_record(path):
    return ImageRecord(id=str(path), path=Path(path))


def decode_file(path, preparation=None):
    decoded = decoding.decode_images([create_record(path)], [(64, 64)], preparation)
    assert not decoded.errors
    return decoded.pixels[64, 64][:][0].astype(float)


@pytest.fixture
def decoded_files(monkeypatch):
    """The bytes of each file that is decoded during the test."""
    files, decode_image = [], decoding.decode_image

    def record_call(data, *arguments):
        files.append(data)
        return decode_image(data, *arguments)

    monkeypatch.setattr(decoding, "decode_image", record_call)
    return files


@pytest.mark.parametrize("preparation", [None, BASIC_PREPARATION])
@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *((image_format, "RGB") for image_format in PILLOW_FORMATS),
        ("JPEG", "CMYK"),
        *(("PNG", mode) for mode in ("P", "L", "RGBA")),
        *(("TIFF", mode) for mode in ("1", "P", "CMYK", "YCbCr")),
    ],
)
def test_format_is_detected_by_content_and_matches_pillow(image_format, mode, preparation):
    Image.fromarray(PHOTO).convert(mode).save("image", image_format)
    assert has_image_content("image")
    assert np.abs(decode_file("image", preparation) - Image.open("image").convert("RGB")).mean() < 2


def test_other_files_have_no_image_content():
    contents = {"a": b"", "b": b"BMW,Audi\n" * 9, "c": b"P1 cat\n", "d": b"\0\0\0\x18ftypmp42"}
    contents |= {"DICOMDIR": bytes(128) + b"DICM", "photo.NEF": b"MM\0*"}
    for name, content in contents.items():
        Path(name).write_bytes(content)
    assert not any(map(has_image_content, [*contents, "missing", "."]))


@pytest.mark.parametrize("preparation", [None, BASIC_PREPARATION])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif", "a.tif"])
def test_exif_orientation_is_applied(name, preparation):
    for orientation in range(1, 9):
        image = Image.fromarray(PHOTO)
        image.getexif()[ExifTags.Base.Orientation] = orientation
        image.save(name, exif=image.getexif(), speed=10)
        expected = np.asarray(ImageOps.exif_transpose(image))
        assert np.abs(decode_file(name, preparation) - expected).mean() < 10, orientation
        assert (np.abs(PHOTO.astype(float) - expected).mean() < 20) == (orientation == 1)


@pytest.mark.parametrize("preparation", [None, BASIC_PREPARATION])
def test_heic_is_decoded_upright(preparation):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = pillow_heif.from_bytes("RGB", (64, 64), PHOTO.tobytes())
    file.save("image", quality=-1, chroma=444, exif=exif.tobytes())
    assert has_image_content("image")
    assert np.abs(decode_file("image", preparation) - np.rot90(PHOTO, -1)).mean() < 2


@pytest.mark.parametrize(
    ("package", "content"),
    [("pillow_heif", b"\0\0\0\x18ftypheic"), ("pydicom", bytes(128) + b"DICM")],
    ids=["heic", "dicom"],
)
def test_missing_library_error_names_the_extra(monkeypatch, package, content):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "keras_ensemblekit.data.images.dicom", raising=False)
    Path("image").write_bytes(content)
    with pytest.raises(InputError, match=rf"{package}.*\[formats\]"):
        decode_file("image")


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.gif", "a.tif"])
@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0), (128, 255)])
def test_foreground_is_visible_on_transparent_background(name, foreground, background):
    drawing = np.full((64, 64, 4), (foreground, foreground, foreground, 0), "uint8")
    drawing[20:40, :, 3] = 255
    Image.fromarray(drawing).save(name, lossless=True)
    assert decode_file(name)[[0, 30], 9].tolist() == [[background] * 3, [foreground] * 3]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "color_key.png"])
def test_grayscale_foreground_is_visible_on_transparent_background(name):
    drawing = np.zeros((64, 64, 2), "uint8")
    drawing[20:40] = 1, 255
    if name == "color_key.png":
        Image.fromarray(drawing[..., 0]).save(name, transparency=0)
    else:
        Image.fromarray(drawing).save(name)
    assert decode_file(name)[[0, 30], 9].tolist() == [[255] * 3, [1] * 3]


def test_black_and_white_foreground_gets_gray_background():
    drawing = np.zeros((64, 64, 4), "uint8")
    drawing[:10], drawing[50:] = (0, 0, 0, 255), 255
    Image.fromarray(drawing).save("a.png")
    assert decode_file("a.png")[[0, 30, 60], 9, 0].tolist() == [0, 128, 255]


def test_basic_preparation_matches_cv2_imread():
    drawing = np.zeros((64, 64, 4), "uint8")
    drawing[20:40, :, 3] = 255
    files = {"photo.png": PHOTO, "drawing.png": drawing, "12_bit.png": PHOTO.astype("uint16") * 16}
    for name, image in files.items():
        cv2.imwrite(name, image)
    records = list(map(create_record, files))
    decoded = decoding.decode_images(records, [(16, 16)], BASIC_PREPARATION)
    expected = [cv2.resize(cv2.imread(name), (16, 16))[..., ::-1] for name in files]
    np.testing.assert_array_equal(decoded.pixels[16, 16][:], expected)
    assert (decoded.fingerprints["digest"] == 0).tolist() == [False, True, False]
    assert decoding.decode_images(records, [], None).fingerprints["digest"].all()


def test_blank_dataset_is_rejected():
    write_class_directories("blank", np.zeros((4, 8, 8, 3), "uint8"), [0, 1, 0, 1])
    with pytest.raises(InputError, match="All 4 images"):
        load_images("blank").pixels(8)
    write_class_directories("colors", np.eye(3, dtype="uint8")[:, None, None] * 200, [0, 1, 2])
    assert len(load_images("colors").pixels(8)) == 3


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high"),
    [
        *(("png", "uint16", 0, 2**bit_count - 1) for bit_count in (8, 10, 12, 16)),
        ("tif", "uint16", 0, 4095),
        ("tif", "uint16", 29_000, 31_000),
        ("tif", "int16", -1000, 3000),
        ("tif", "float32", 0, 1),
        ("tif", "float32", -5, 5),
    ],
)
def test_high_bit_depth_images_share_one_stored_range(suffix, dtype, low, high):
    ramp = np.tile(np.linspace(0, 1, 64), (64, 1))
    Path("data").mkdir()
    for name, gain in (("bright", 1), ("dim", 0.25)):
        cv2.imwrite(f"data/{name}.{suffix}", (low + (high - low) * gain * ramp).astype(dtype))
    images = load_images("data")
    np.testing.assert_allclose(images.pixels(64)[:][..., 0], [255 * ramp, 64 * ramp], atol=1.5)
    stored = Preparation.from_config(json.loads(json.dumps(images.preparation.get_config())))
    assert stored == images.preparation
    np.testing.assert_array_equal(
        decode_file(f"data/dim.{suffix}", stored), images.pixels(64)[:][1]
    )


def test_high_bit_depth_image_for_an_8_bit_model_ignores_the_other_files():
    dark_photo = PHOTO // 3
    files = {
        "16_bit.png": dark_photo.astype("uint16") * 257,
        "12_bit.png": dark_photo.astype("uint16") * 16,
        "8_bit.png": dark_photo.astype("uint16"),
        "float.tif": dark_photo.astype("float32") / 255,
    }
    for name, image in files.items():
        cv2.imwrite(name, image[..., ::-1])
    decoded = decoding.decode_images(list(map(create_record, files)), [(64, 64)], Preparation())
    assert decoded.preparation == Preparation()
    for name, image in zip(files, decoded.pixels[64, 64][:]):
        np.testing.assert_array_equal(image, decode_file(name, Preparation()))
        np.testing.assert_allclose(image.astype(float), dark_photo, atol=1)


def test_hot_pixels_and_nan_do_not_affect_the_range():
    image = np.tile(np.linspace(0, 1, 64, dtype="float32"), (64, 1))
    image[5, 5], image[9, 9] = 1e6, np.nan
    cv2.imwrite("a.tif", image)
    assert load_images("a.tif").preparation.intensity_range == (0, 1)
    assert decode_file("a.tif")[[5, 9], [5, 9], 0].tolist() == [255, 0]


def test_unreadable_files_are_listed_together_or_skipped():
    path = write_class_directories("data", *make_images(6))
    jpeg = cv2.imencode(".jpg", PHOTO)[1].tobytes()
    contents = {"cut": jpeg[: len(jpeg) * 3 // 4], "empty": b"", "html": b"<html>"}
    for name, content in contents.items():
        (path / f"green/{name}.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"(?s)3 of 9.*cut\.jpg.*empty\.jpg.*html\.jpg"):
        load_images(path).pixels(8)
    images = load_images(path, skip_unreadable=True)
    labels = images.labels  # Read before the pixels, which must not change the selection.
    brightest_channels = images.pixels(8)[:].mean(axis=(1, 2)).argmax(axis=1)
    assert len(images) == 6 and (labels == 2 - brightest_channels).all()


@pytest.mark.parametrize("size", [(30_000, 30_000), (900_000, 2)])
def test_oversized_image_is_rejected_before_any_decoding(size, decoded_files):
    header = b"IHDR" + struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    path = write_class_directories("data", *make_images(6))
    (path / "red/z.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk)
    with pytest.raises(InputError, match=rf"z\.png: {size[0]} x {size[1]} pixels exceeds"):
        load_images(path).pixels(8)
    assert not decoded_files
    images = load_images(path, skip_unreadable=True)
    assert len(images) == 6 and images.fingerprints["digest"].all()


def test_corrupt_files_are_decoded_or_reported(rng):
    paths = []
    for image_format in PILLOW_FORMATS:
        Image.fromarray(PHOTO).save(buffer := io.BytesIO(), image_format)
        for _ in range(25):
            length = rng.choice([12, 40, 200, 10**6])
            content = np.frombuffer(buffer.getvalue(), "uint8")[:length].copy()
            content[rng.integers(min(len(content), 200), size=2)] = rng.integers(256, size=2)
            paths.append(Path(f"{len(paths)}.jpg"))
            paths[-1].write_bytes(content.tobytes())
    records = list(map(create_record, paths))
    decoded = decoding.decode_images(records, [(8, 8)], None, skip_unreadable=True)
    is_decoded = decoded.original_sizes.all(axis=1)
    assert is_decoded.any() and set(np.flatnonzero(~is_decoded)) == set(decoded.errors)


def test_each_image_is_decoded_once_and_spills_to_disk(dataset_path, decoded_files, monkeypatch):
    monkeypatch.setattr(lazy_array, "MEMORY_BUDGET", 100)
    images = load_images(dataset_path / "test")
    images.decode((8, 8), (16, 16))
    assert images[2:5].pixels(16)[:].shape == (3, 16, 16, 3) and len(decoded_files) == len(images)
    [array] = images.pixels(8).arrays
    assert isinstance(array, np.memmap) and not isinstance(array.filename, str | Path)


def test_thumbnail_keeps_the_aspect_ratio():
    Image.fromarray(PHOTO).resize((800, 400)).save("a.jpg", quality=95)
    thumbnail = decoding.decode_thumbnail(create_record("a.jpg"), 64)
    expected = Image.open("a.jpg").resize((64, 32), Image.BILINEAR)
    assert np.abs(thumbnail.astype(float) - expected).mean() < 2
    with pytest.raises(InputError, match=r"missing\.jpg"):
        decoding.decode_thumbnail(create_record("missing.jpg"), 64)
