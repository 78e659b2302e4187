"""DICOM decoding."""

import io

import numpy as np
import pytest

from keras_ensemblekit.data.images.decoders import decode_image
from tests.support.images import make_images

pydicom = pytest.importorskip("pydicom")

PHOTO = make_images(1)[0][0]
GRAY = PHOTO[..., :1]


def write_dicom(values, photometric="MONOCHROME2", bit_count=8, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values.squeeze(), photometric, bit_count)
    dataset.update(attributes)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def test_8_bit_grayscale_and_rgb():
    np.testing.assert_array_equal(decode_image(write_dicom(GRAY), True), GRAY)
    np.testing.assert_array_equal(decode_image(write_dicom(PHOTO, "RGB"), True), PHOTO[..., ::-1])


@pytest.mark.parametrize("bit_count", [10, 12, 16])
def test_bit_depth_and_inversion_give_the_same_pixels(bit_count):
    max_value = 2**bit_count - 1
    values = np.rint(GRAY / 255 * max_value).astype("uint16")
    for photometric, stored in (("MONOCHROME2", values), ("MONOCHROME1", max_value - values)):
        data = write_dicom(stored, photometric, bit_count)
        np.testing.assert_allclose(decode_image(data, True) / 257, GRAY, atol=0.2)
        np.testing.assert_allclose(decode_image(data, False)[..., :1] * 1.0, GRAY, atol=1)


def test_rescale_gives_physical_units():
    data = write_dicom(GRAY.astype("int16"), bit_count=16, RescaleSlope=2, RescaleIntercept=-1024)
    np.testing.assert_array_equal(decode_image(data, True), GRAY * 2.0 - 1024)


def test_multiple_frames_are_rejected():
    with pytest.raises(ValueError, match="5 frames"):
        decode_image(write_dicom(np.stack([GRAY] * 5)), True)


def test_truncated_file_is_rejected():
    with pytest.raises(ValueError, match="bytes"):
        decode_image(write_dicom(GRAY)[:-100], True)
