"""The stages of the duplicate search that need thumbnails."""

from collections.abc import Callable

import numpy as np

from keras_ensemblekit.data.duplicates import dct, texture
from keras_ensemblekit.data.duplicates.components import Component
from keras_ensemblekit.data.duplicates.fingerprints import MEMORY_BUDGET, SMALL_IMAGE_SIZE
from keras_ensemblekit.data.duplicates.graph import Edges, Level, list_duplicate_sets
from keras_ensemblekit.data.duplicates.keypoints import Keypoints
from keras_ensemblekit.data.duplicates.verification import (
    MAX_MATCH_DISTANCE,
    NO_MATCH,
    Comparison,
    compare_thumbnails,
    get_orientation_transform,
    replace_fill,
)
from keras_ensemblekit.data.lazy_array import LazyArray, allocate_array
from keras_ensemblekit.utils.progress import show_progress
from keras_ensemblekit.utils.threads import run_in_threads

_MAX_UNSHIFTED_DCT_DISTANCE = 0.1  # Closer images are aligned by their orientation alone.

# Distances of aligned thumbnails. Resampling alone causes the first, so a smaller one proves no
# more. Shrinking fine print without averaging causes the second.
_RESAMPLING_DISTANCE = 0.01
_MAX_ALIASED_DISTANCE = 0.35
# Limits for a keypoint match, as fractions of the radius of the neighborhood.
_MAX_MATCH_RELATIVE_DISTANCE = 1 / 6
_MAX_CONFIRMED_RELATIVE_DISTANCE = 1 / 16

# From this size on, an image's keypoints can find all their neighbors within its own component.
_MIN_SATURATED_SIZE = 3

_TASKS_PER_STEP = 16
_MIN_STEPS_WITH_PROGRESS = 32


class ThumbnailMatcher:
    """Finds and verifies matches between unique images.

    Args:
        dct_descriptors: One for each image.
        thumbnails: One for each image, of `THUMBNAIL_DTYPE`.
    """

    def __init__(self, dct_descriptors: np.ndarray, thumbnails: LazyArray) -> None:
        self._image_count = len(thumbnails)
        self._dct_descriptors = dct_descriptors
        self._thumbnails = thumbnails
        self._keypoints = Keypoints.allocate(self._image_count)
        self._textures = allocate_array(
            (self._image_count, texture.DESCRIPTOR_LENGTH), "int8", MEMORY_BUDGET
        )
        self._comparisons: dict[tuple[int, int], Comparison] = {}

    def extend_graph(self, dct_edges: Edges) -> Edges:
        """Verify the confirmed `dct_edges`, and add the edges of all other matches."""
        _map_in_threads("Searching for near-duplicates", self._describe_image, self._image_count)
        texture_edges, radii = texture.match_textures(self._textures)
        coarse_edges = self._verify_confirmed_edges(dct_edges).concatenate(texture_edges)

        indices = np.arange(self._image_count)
        edges = self._add_keypoint_edges(coarse_edges, indices, indices, radii)
        ids = edges.group_images(self._image_count)
        saturated_indices = np.flatnonzero(np.bincount(ids)[ids] >= _MIN_SATURATED_SIZE)
        edges = self._add_keypoint_edges(edges, saturated_indices, ids, radii)
        components = self._compare_components(edges)

        is_frame = np.zeros(self._image_count, bool)
        for component in components:
            is_frame[component.members] = component.is_scene
        is_keypoint_edge = np.arange(len(edges.levels)) >= len(coarse_edges.levels)
        # Distinct frames match like copies. Only the DCT matcher compares them with each other.
        is_in_scene = is_frame[edges.pairs[0]]
        edges.levels[is_in_scene] = edges.levels[is_in_scene].clip(max=Level.PROBABLE)
        edges.levels[is_in_scene & is_keypoint_edge] = Level.SIMILAR
        # A keypoint match that does not stand out from its neighborhood only joined a component.
        is_weak = is_keypoint_edge & (edges.relative_distances > _MAX_MATCH_RELATIVE_DISTANCE)
        copy_edges = [component.to_edges() for component in components if component.is_copy_set]
        return edges.select(~is_weak).concatenate(*copy_edges)

    def _describe_image(self, index: int) -> None:
        [(pixels, (height, width))] = self._thumbnails[index : index + 1]
        if min(height, width) >= SMALL_IMAGE_SIZE and self._dct_descriptors[index].any():
            pixels = replace_fill(pixels)
            self._keypoints.detect(index, pixels, width / height)
            self._textures[index] = texture.compute_descriptor(pixels)

    def _verify_confirmed_edges(self, edges: Edges) -> Edges:
        """Lower the level of each confirmed edge whose thumbnails show a difference."""
        levels = edges.levels.copy()
        indices = np.flatnonzero(levels == Level.CONFIRMED)
        for index, comparison in zip(indices, self._compare_pairs(edges.pairs[:, indices])):
            if comparison.distance > _MAX_ALIASED_DISTANCE:
                levels[index] = Level.SIMILAR
            elif not comparison.is_confirmed:
                levels[index] = Level.PROBABLE
        return edges._replace(levels=levels)

    def _add_keypoint_edges(
        self, edges: Edges, indices: np.ndarray, group_ids: np.ndarray, radii: np.ndarray
    ) -> Edges:
        """Append the verified matches among the images at `indices`, across `group_ids`."""
        for rank, candidates in enumerate(self._keypoints.propose_candidates(indices, group_ids).T):
            pairs = np.stack([np.arange(self._image_count), candidates])[:, candidates >= 0]
            pairs = np.unique(np.sort(pairs, axis=0), axis=1)
            # The best candidate can strengthen a connection. Later ones must make a new one.
            ids = edges.group_images(self._image_count, Level.SIMILAR if rank else Level.PROBABLE)
            pairs = pairs[:, ids[pairs[0]] != ids[pairs[1]]]
            comparisons = self._compare_pairs(pairs)
            distances = np.array([comparison.distance for comparison in comparisons])
            pair_radii = radii[pairs].min(axis=0).clip(_RESAMPLING_DISTANCE)
            relative_distances = (distances + _RESAMPLING_DISTANCE) / pair_radii
            # Such an edge joins no group, but it shows its component that a scene changes.
            relative_distances[[comparison.is_changed_scene for comparison in comparisons]] = np.inf
            are_confirmed = np.array([comparison.is_confirmed for comparison in comparisons], bool)
            are_confirmed &= relative_distances <= _MAX_CONFIRMED_RELATIVE_DISTANCE
            levels = np.where(are_confirmed, Level.CONFIRMED, Level.SIMILAR)
            new_edges = Edges(pairs, relative_distances, levels)
            edges = edges.concatenate(new_edges.select(distances <= MAX_MATCH_DISTANCE))
        return edges

    def _compare_components(self, edges: Edges) -> list[Component]:
        """Compare the images of each component with its most connected one."""
        degrees = np.bincount(edges.pairs.ravel(), minlength=self._image_count)
        probable_ids = edges.group_images(self._image_count, Level.PROBABLE)
        member_lists = [
            members
            for members in list_duplicate_sets(edges.group_images(self._image_count))
            if len(members) > dct.NEIGHBOR_COUNT or np.ptp(probable_ids[members]) > 0
        ]

        def compare_component(index: int) -> Component:
            members = member_lists[index]
            sizes = self._thumbnails[members]["size"]
            center = members[degrees[members].argmax()]
            component = Component(
                center=center,
                others=members[members != center],
                dataset_fraction=len(members) / self._image_count,
                has_one_size=bool((sizes == sizes[0]).all()),
            )
            while batch := component.get_next_batch():
                component.comparisons += self._compare_pairs(np.array(batch).T)
            return component

        return _map_in_threads("Comparing similar images", compare_component, len(member_lists))

    def _compare_pairs(self, pairs: np.ndarray) -> list[Comparison]:
        """Align and compare the thumbnails of `pairs`, of shape (2, pairs). Results are cached."""
        pairs = np.sort(pairs, axis=0)
        keys = [(first, second) for first, second in pairs.T.tolist()]
        distances, orientations = dct.compute_distances(self._dct_descriptors, pairs)

        def compare_pair(index: int) -> Comparison:
            key = keys[index]
            if key not in self._comparisons:
                transform: np.ndarray | None
                if distances[index] <= _MAX_UNSHIFTED_DCT_DISTANCE:
                    transform = get_orientation_transform(orientations[index])
                elif (transform := self._keypoints.estimate_transform(*key)) is None:
                    return NO_MATCH
                thumbnails = self._thumbnails[pairs[:, index]]
                self._comparisons[key] = compare_thumbnails(thumbnails, transform)
            return self._comparisons[key]

        return _map_in_threads("Comparing similar images", compare_pair, len(keys))


def _map_in_threads[T](title: str, task: Callable[[int], T], task_count: int) -> list[T]:
    """Return `task(index)` for each index below `task_count`, and show the progress."""
    if task_count <= _TASKS_PER_STEP:
        return list(map(task, range(task_count)))
    starts = range(0, task_count, _TASKS_PER_STEP)
    results: list[list[T]] = [[] for _ in starts]

    def run_step(step: int) -> None:
        results[step] = list(map(task, range(task_count)[starts[step] :][:_TASKS_PER_STEP]))
        advance()

    with show_progress(title, len(starts), len(starts) >= _MIN_STEPS_WITH_PROGRESS) as advance:
        run_in_threads(run_step, len(starts))
    return [result for step_results in results for result in step_results]
