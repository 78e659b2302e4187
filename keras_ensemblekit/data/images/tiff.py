"""TIFF decoding with tifffile, which returns raw samples that are interpreted here."""

import io
import math
from collections.abc import Sequence

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from keras_ensemblekit.data.images.conversion import apply_orientation, get_max_value
from keras_ensemblekit.data.images.formats import MAX_PIXELS, check_dimensions

_MAX_DECODED_BYTES = 4 * MAX_PIXELS
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# The numbers of bands, without alpha, that each color model is read with.
_BAND_COUNTS: dict[int, Sequence[int]] = {
    PHOTOMETRIC.MINISBLACK: (1, 3),  # GDAL and NumPy users write RGB as three grayscale bands.
    PHOTOMETRIC.MINISWHITE: (1,),
    PHOTOMETRIC.PALETTE: (1,),
    PHOTOMETRIC.RGB: range(3, 2**16),  # Bands after the third, such as infrared, are not color.
    PHOTOMETRIC.YCBCR: (3,),
    PHOTOMETRIC.SEPARATED: (4,),
}
_PILLOW_MODES: dict[int, str] = {PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.SEPARATED: "CMYK"}


def decode_tiff(data: bytes) -> np.ndarray:
    """Decode a single-image TIFF to upright grayscale or RGB, followed by alpha if it has one."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = _get_only_page(file)
        color_bands, alpha_band = _select_bands(page)
        check_dimensions(page.imagelength, page.imagewidth)
        if page.nbytes > _MAX_DECODED_BYTES:
            raise ValueError(f"{page.nbytes:,} bytes exceeds the limit of {_MAX_DECODED_BYTES:,}")
        segment_ends = np.add(page.dataoffsets, page.databytecounts)
        if segment_ends.max() > len(data) and not page.is_contiguous:  # tifffile pads tiles.
            raise ValueError("corrupt (the file is truncated)")
        samples = _read_samples(page)
        image = _convert_color_model(page, samples[..., color_bands])
        if alpha_band is not None:
            image = _append_alpha(page, image, samples[..., alpha_band, None])
        return apply_orientation(image, page.tags.valueof("Orientation"))


def _get_only_page(file: tifffile.TiffFile) -> tifffile.TiffPage:
    """Return the page of the image. Thumbnails, overviews and masks are not counted."""
    all_pages = (page.aspage() for page in file.pages)
    pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)]
    page_count = sum(page.imagedepth for page in pages)
    if page_count == 1:  # ImageJ stores the planes of a large stack after its only page.
        page_count = file.series[0].size // pages[0].size or 1
    if page_count != 1:
        raise ValueError(f"a TIFF with {page_count} pages; save one image in each file")
    return pages[0]


def _select_bands(page: tifffile.TiffPage) -> tuple[list[int], int | None]:
    """Return the indices of the color bands, and of the alpha band if there is one."""
    first_extra_band = page.samplesperpixel - len(page.extrasamples)
    extra_bands = enumerate(page.extrasamples, first_extra_band)
    alpha_bands = [band for band, band_type in extra_bands if band_type in _ALPHA_TYPES]
    color_bands = [band for band in range(page.samplesperpixel) if band not in alpha_bands]
    if len(color_bands) not in _BAND_COUNTS.get(page.photometric, ()):
        raise ValueError(
            f"a TIFF with {page.samplesperpixel} bands of type "
            f"{PHOTOMETRIC(page.photometric).name}; save it as grayscale or RGB"
        )
    if page.photometric == PHOTOMETRIC.RGB:
        color_bands = color_bands[:3]
    return color_bands, alpha_bands[0] if alpha_bands else None


def _read_samples(page: tifffile.TiffPage) -> np.ndarray:
    """Return (height, width, bands). Samples of under 8 bits are scaled, except indices."""
    # The axes are (planar bands, depth, height, width, interleaved bands).
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    if samples.dtype.kind == "c":
        raise ValueError(f"a TIFF with {samples.dtype} samples; save it as grayscale or RGB")
    bit_count = page.bitspersample
    if isinstance(bit_count, int) and bit_count < 8 and page.photometric != PHOTOMETRIC.PALETTE:
        return np.rint(samples * np.float32(255 / (2**bit_count - 1))).astype("uint8")
    return samples


def _convert_color_model(page: tifffile.TiffPage, bands: np.ndarray) -> np.ndarray:
    """Convert the color bands to grayscale or RGB."""
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or _is_jpeg_rgb(page):
        return bands
    if page.photometric == PHOTOMETRIC.MINISWHITE and bands.dtype.kind == "u":
        return (2 ** max(page.bitspersample, 8) - 1) - bands
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        # The standard specifies 16-bit entries, but some programs write 8-bit ones.
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return palette.T.astype("uint8").take(bands[..., 0], axis=0)
    if page.photometric in _PILLOW_MODES and bands.dtype == np.uint8:
        size = (page.imagewidth, page.imagelength)
        image = Image.frombytes(_PILLOW_MODES[page.photometric], size, bands.tobytes())
        return np.asarray(image.convert("RGB"))
    raise ValueError(
        f"a TIFF with {bands.dtype} samples of type {PHOTOMETRIC(page.photometric).name}; "
        "save it as grayscale or RGB"
    )


def _is_jpeg_rgb(page: tifffile.TiffPage) -> bool:
    """Return whether the JPEG codec has already converted the page's YCbCr samples to RGB."""
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    return is_jpeg and is_interleaved and page.photometric == PHOTOMETRIC.YCBCR


def _append_alpha(page: tifffile.TiffPage, colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Concatenate `colors` and `alpha`. Premultiplied colors are divided by the opacity first."""
    if colors.dtype != alpha.dtype:
        raise ValueError(f"a TIFF with {alpha.dtype} alpha and a palette; save it as RGB")
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples and alpha.any():
        max_value = get_max_value(alpha.dtype)
        straight = colors / np.where(alpha > 0, alpha / np.float32(max_value), math.inf)
        if colors.dtype.kind != "f":
            straight = np.rint(straight).clip(max=max_value)
        colors = straight.astype(colors.dtype)
    return np.concatenate([colors, alpha], axis=-1)
