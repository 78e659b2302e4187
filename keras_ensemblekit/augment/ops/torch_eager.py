"""The transforms for PyTorch in eager mode, which fuses nothing.

On a GPU the cost is the number of kernels. So the parameters are sampled on the host, and each
transform is a few native operations on the whole batch.
"""

import numpy as np
import torch

from keras_ensemblekit.augment.config import DISABLED, AugmentationConfig
from keras_ensemblekit.augment.ops import graph_color, host
from keras_ensemblekit.augment.sampling.boxes import Boxes, ErasingPatch
from keras_ensemblekit.augment.sampling.mixing import MixingParameters, mix_labels
from keras_ensemblekit.augment.sampling.parameters import sample_parameters
from keras_ensemblekit.augment.sampling.trivial import TrivialParameters
from keras_ensemblekit.augment.value_range import resolve_value_range

_PADDING_MODES = {"reflect": "reflection", "nearest": "border", "constant": "zeros"}


def is_supported(config: AugmentationConfig, images: torch.Tensor) -> bool:
    """Return whether `apply_transforms` can run. `grid_sample` has no wrapping mode."""
    return _is_numpy_compatible(images) or not config.resamples or config.fill_mode != "wrap"


def apply_transforms(
    config: AugmentationConfig,
    images: torch.Tensor,
    labels: torch.Tensor | None,
    random_values: np.ndarray,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Augment a channels-last batch on its device, preserving its dtype, and mix its labels."""
    if _is_numpy_compatible(images):  # OpenCV is faster, and needs less memory.
        host_labels = None if labels is None else labels.numpy(force=True)
        output, mixed = host.apply_transforms(config, images.numpy(), host_labels, random_values)
        return torch.from_numpy(output), None if mixed is None else torch.from_numpy(mixed)

    dtype = images.dtype
    if images.is_floating_point():
        config = resolve_value_range(config, images.detach())
    _, height, width, channel_count = images.shape
    means = None
    if config.contrast != DISABLED:
        means = images.mean((1, 2), dtype=torch.float32).numpy(force=True)
    parameters = sample_parameters(np, config, random_values, (height, width), channel_count, means)

    if parameters.warp_matrices is not None:
        transform_geometry = _warp_images if config.resamples else _flip_images
        images = transform_geometry(config, images, parameters.warp_matrices)
    if parameters.trivial is not None:
        images = _apply_color_operations(config, images, parameters.trivial)
    if parameters.color_matrices is not None:
        images = _transform_colors(config, images.float(), parameters.color_matrices)
    images = _round_and_cast(images, dtype)
    for patch in parameters.erasing_patches:
        images = _erase_patch(config, images, patch)
    if (mixing := parameters.mixing) is not None:
        images = _mix_images(config, images, mixing)
        if labels is not None:
            mixing = mixing._replace(
                partner_weight=_upload(mixing.partner_weight, labels),
                uses_partner_label=_upload(mixing.uses_partner_label, labels),
            )
            labels = mix_labels(torch, mixing, labels)
    return images.contiguous(), labels


def _is_numpy_compatible(images: torch.Tensor) -> bool:
    return images.is_cpu and images.dtype == torch.float32 and not images.requires_grad


def _upload(values: np.ndarray, reference: torch.Tensor) -> torch.Tensor:
    """Copy `values` to the device of `reference`, without waiting for queued kernels."""
    values = values.astype("float32") if values.dtype.kind == "f" else values
    return torch.from_numpy(values).to(reference.device, non_blocking=reference.is_cuda)


def _round_and_cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    needs_rounding = values.is_floating_point() and not dtype.is_floating_point
    return (values.round() if needs_rounding else values).to(dtype)


def _flip_images(
    config: AugmentationConfig, images: torch.Tensor, matrices: np.ndarray
) -> torch.Tensor:
    for direction, row, axis in (("horizontal", 0, 2), ("vertical", 1, 1)):
        if direction in config.flip:
            is_flipped = _upload(matrices[:, row, row, None, None, None] < 0, images)
            images = torch.where(is_flipped, images.flip(axis), images)
    return images


def _warp_images(
    config: AugmentationConfig, images: torch.Tensor, matrices: np.ndarray
) -> torch.Tensor:
    _, height, width, _ = images.shape
    # In the coordinates of `grid_sample`, -1 and 1 are the outer edges of the image.
    pixel_size = 2 / np.array([width, height], "float32")
    x_step, y_step, origin = _upload(matrices.transpose(2, 0, 1) * pixel_size, images)[:, :, None]
    origin = origin + _upload(pixel_size / 2 - 1, images)
    coordinates = torch.arange(max(height, width), device=images.device)[:, None]
    row_starts = torch.addcmul(origin, y_step, coordinates[:height])
    grid = row_starts[:, :, None] + (x_step * coordinates[:width])[:, None]

    low, high = config.value_range
    planes = images.float().permute(0, 3, 1, 2)
    fill = low if config.fill_mode == "constant" else 0  # `grid_sample` pads with zeros.
    warped = torch.nn.functional.grid_sample(
        planes - fill if fill else planes,
        grid,
        padding_mode=_PADDING_MODES[config.fill_mode],
        align_corners=False,
    )
    return (warped + fill if fill else warped).permute(0, 2, 3, 1).clamp(low, high)


def _apply_color_operations(
    config: AugmentationConfig, images: torch.Tensor, parameters: TrivialParameters
) -> torch.Tensor:
    """Apply each operation once, to the images that have it. `images` is overwritten."""
    for operation in graph_color.COLOR_OPERATIONS:
        if (host_indices := np.flatnonzero(parameters.operation == operation)).size:
            indices = _upload(host_indices, images)
            strengths = _upload(parameters.strength[host_indices], images)
            images[indices] = graph_color.apply_color_operation(
                operation, config.value_range, images[indices], strengths
            )
    return images


def _transform_colors(
    config: AugmentationConfig, images: torch.Tensor, host_matrices: np.ndarray
) -> torch.Tensor:
    matrices = _upload(host_matrices[:, None, None], images)
    output = matrices[..., -1]
    if config.mixes_channels:  # A matrix product with an inner size of 3 is slower.
        for channel in range(images.shape[3]):
            output = torch.addcmul(output, images[..., channel, None], matrices[..., channel])
    else:
        output = torch.addcmul(output, images, matrices[..., :1, 0])
    return output.clamp(*config.value_range)


def _fill_boxes(images: torch.Tensor, boxes: Boxes, fill: torch.Tensor) -> torch.Tensor:
    _, height, width, _ = images.shape
    top, bottom, left, right = (edge[:, None] for edge in boxes)
    rows, columns = np.arange(height, dtype="float32"), np.arange(width, dtype="float32")
    row_mask = _upload((rows >= top) & (rows < bottom), images)
    column_mask = _upload((columns >= left) & (columns < right), images)
    return torch.where(row_mask[:, :, None, None] & column_mask[:, None, :, None], fill, images)


def _erase_patch(
    config: AugmentationConfig, images: torch.Tensor, patch: ErasingPatch
) -> torch.Tensor:
    if config.has_noise_fill:
        seed = int(patch.fill[:1].view("uint32").sum())
        generator = torch.Generator(images.device).manual_seed(seed)
        fill = torch.empty(images.shape, device=images.device)
        fill.uniform_(*config.value_range, generator=generator)
    else:
        fill = _upload(patch.fill[:, None, None], images)
    return _fill_boxes(images, patch.boxes, _round_and_cast(fill, images.dtype))


def _mix_images(
    config: AugmentationConfig, images: torch.Tensor, mixing: MixingParameters
) -> torch.Tensor:
    partners = images.flip(0)
    if config.mixup:
        opacity = _upload(mixing.opacity[:, None, None, None], images)
        blend = torch.lerp(images.float(), partners.float(), opacity)
        images = _round_and_cast(blend, images.dtype)
    return _fill_boxes(images, mixing.boxes, partners) if config.cutmix else images
