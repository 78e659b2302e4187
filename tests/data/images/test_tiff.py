"""A TIFF in any layout gives the pixels that were written, or an error."""

import io
import itertools

import numpy as np
import pytest
import tifffile

from keras_ensemblekit.data.images.decoders import decode_image
from tests.support.images import make_images

PHOTO = make_images(1)[0][0]
DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32")
DTYPES += ("float16", "float32", "float64")
LOSSLESS_COMPRESSIONS = (None, "zlib", "lzw", "zstd", "lzma", "packbits")
# The color model, the band count, the extra samples, and the expected bands or error.
BAND_LAYOUTS = [
    ("minisblack", 1, [], [0]),
    ("minisblack", 2, ["unassalpha"], [0, 1]),
    ("minisblack", 2, ["unspecified"], "2 bands"),
    ("minisblack", 3, ["unspecified"] * 2, [0, 1, 2]),
    ("minisblack", 4, ["unspecified"] * 3, "4 bands"),
    ("minisblack", 13, ["unspecified"] * 12, "13 bands"),
    ("rgb", 3, [], [0, 1, 2]),
    ("rgb", 4, ["unspecified"], [0, 1, 2]),
    ("rgb", 4, ["unassalpha"], [0, 1, 2, 3]),
    ("rgb", 5, ["unspecified", "unassalpha"], [0, 1, 2, 4]),
    ("cielab", 3, [], "CIELAB"),
]


def write_tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def decode_rgb(data):
    image = decode_image(data, keep_alpha_and_depth=True)
    return image if image.shape[2] < 3 else np.dstack([image[..., 2::-1], image[..., 3:]])


@pytest.mark.parametrize(("photometric", "band_count", "extra_samples", "expected"), BAND_LAYOUTS)
def test_random_layouts(photometric, band_count, extra_samples, expected, rng):
    for dtype, is_planar, is_tiled in itertools.product(DTYPES, (False, True), (False, True)):
        shape = (*rng.integers(1, 40, 2), band_count)
        samples = rng.uniform(0, 127, shape).astype(dtype)
        compression = rng.choice(LOSSLESS_COMPRESSIONS)
        supports_predictor = compression not in (None, "packbits") and dtype != "uint64"
        options = {
            "photometric": photometric,
            "compression": compression,
            "predictor": supports_predictor and bool(rng.integers(2)),
            "byteorder": rng.choice(["<", ">"]),
            "bigtiff": bool(rng.integers(2)),
            "metadata": rng.choice([None, {}]),
            "tile": (16, 32) if is_tiled else None,
            "rowsperstrip": int(rng.integers(1, 20)),
        }
        if band_count == 1:
            data = write_tiff(samples[..., 0], **options)
        else:
            data = write_tiff(
                samples.transpose(2, 0, 1) if is_planar else samples,
                planarconfig="separate" if is_planar else "contig",
                extrasamples=extra_samples,
                **options,
            )
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=expected):
                decode_rgb(data)
        else:
            np.testing.assert_array_equal(decode_rgb(data), samples[..., expected], str(options))


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "jpegxl", "webp", "png", "lerc"])
def test_image_codecs(compression):
    decoded = decode_rgb(write_tiff(PHOTO, photometric="rgb", compression=compression))
    assert np.abs(decoded.astype(float) - PHOTO).mean() < 8


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bit_count", [1, 2, 4, 8, 12, 16])
def test_grayscale_bit_depths(photometric, bit_count, rng):
    max_value = 2**bit_count - 1
    dtype = "bool" if bit_count == 1 else "uint8" if bit_count <= 8 else "uint16"
    samples = rng.integers(max_value + 1, size=(9, 13)).astype(dtype)
    expected = samples * 1.0 if photometric == "minisblack" else max_value - samples * 1.0
    decoded = decode_rgb(write_tiff(samples, photometric=photometric, bitspersample=bit_count))
    np.testing.assert_allclose(decoded[..., 0], expected * max(255 / max_value, 1))


def test_palette(rng):
    palette = rng.integers(256, size=(256, 3), dtype="uint16")
    data = write_tiff(PHOTO[..., 0], photometric="palette", colormap=palette.T * 257)
    np.testing.assert_array_equal(decode_rgb(data), palette[PHOTO[..., 0]])


def test_premultiplied_alpha_is_undone():
    samples = np.dstack([PHOTO // 2, np.full((64, 64), 128, "uint8")])
    decoded = decode_rgb(write_tiff(samples, photometric="rgb", extrasamples=["assocalpha"]))
    np.testing.assert_allclose(decoded[..., :3].astype(float), PHOTO, atol=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": None}, {"volumetric": True}, {"truncate": True}, {"imagej": True}],
    ids=str,
)
def test_multiple_pages_are_rejected(options):
    with pytest.raises(ValueError, match="5 pages"):
        decode_rgb(write_tiff(np.stack([PHOTO[..., 0]] * 5), photometric="minisblack", **options))


def test_overviews_are_not_pages():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PHOTO[::4, ::4], subfiletype=tifffile.FILETYPE.REDUCEDIMAGE)
        writer.write(PHOTO)
        writer.write(PHOTO[::2, ::2], subfiletype=tifffile.FILETYPE.REDUCEDIMAGE)
    np.testing.assert_array_equal(decode_rgb(file.getvalue()), PHOTO)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"tile": (16, 16)}], ids=str)
def test_truncated_file_is_rejected(options):
    data = write_tiff(PHOTO, **options)
    with pytest.raises(ValueError, match=r"corrupt|failed to read"):
        decode_rgb(data[: len(data) // 2])


def test_complex_samples_are_rejected():
    with pytest.raises(ValueError, match="complex64"):
        decode_rgb(write_tiff(np.ones((4, 5), "complex64")))
