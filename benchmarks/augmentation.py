"""Images a second for each augmentation recipe: this package, its peers, and a plain copy."""

import argparse
import itertools
from functools import partial

import augmentation_peers as peers
import keras
from real_data import load_flowers
from timing import measure_median_seconds, print_header, print_row

from keras_ensemblekit.utils.process import import_keras


def create_graph_candidates(recipe, images):
    """Return this package's functions by name, the peers' by name, and the copy."""
    has_labels = recipe in peers.MIXING_RECIPES
    compile_layer = partial(peers.compile_layers, [peers.create_layer(recipe)], images, has_labels)
    ours = {"ours": compile_layer()}
    if peers.BACKEND == "tensorflow":
        ours["ours, XLA"] = compile_layer(use_xla=True)
    copy = peers.compile_layers([keras.layers.Rescaling(2.0)], images, use_xla=True)
    return ours, peers.create_graph_peers(recipe, images), copy


def create_host_candidates(recipe, images):
    labels = peers.create_one_hot_labels(images) if recipe in peers.MIXING_RECIPES else None
    ours = {"ours": partial(peers.create_layer(recipe).transform, images, labels)}
    return ours, peers.create_host_peers(recipe, images), images.copy


def create_in_place_candidates(recipe, images):
    """Only erasing can work in place, and only timm does so among the peers."""
    layer = peers.create_layer(recipe)
    ours = {"ours": partial(layer.transform, images.copy(), overwrite_input=True)}
    return ours, peers.create_timm_peers(recipe, images, in_place=True), images.copy


PATHS = {
    "graph": create_graph_candidates,
    "host": create_host_candidates,
    "in-place": create_in_place_candidates,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--paths", nargs="+", choices=PATHS, default=list(PATHS), help="implementations to time")
    add("--recipes", nargs="+", choices=peers.RECIPES, default=peers.RECIPES, help="recipes")
    add("--sizes", nargs="+", type=int, default=[32, 224, 512], help="image sizes")
    add("--batch-size", type=int, default=32, help="images in a batch")
    add("--seconds", type=float, default=0.06, help="duration of each of three rounds")
    options = parser.parse_args()
    import_keras()  # It makes malloc keep freed memory, so that page faults favor no library.
    print_header("Path", "Recipe", "px", "÷ fastest peer", "÷ copy", "Images a second")
    for path, size, recipe in itertools.product(options.paths, options.sizes, options.recipes):
        if path == "in-place" and recipe not in ("erasing", "noise"):
            continue
        images = load_flowers(size, limit=options.batch_size)[0]
        ours, others, copy = PATHS[path](recipe, images)
        seconds = measure_median_seconds({**ours, **others, "copy": copy}, 3, options.seconds)
        speeds = {name: len(images) / duration for name, duration in seconds.items()}
        speed = max(speeds[name] for name in ours)
        speedup = f"{speed / max(speeds[name] for name in others):.1f}" if others else "no peer"
        details = "; ".join(f"{name} {value:,.0f}" for name, value in speeds.items())
        print_row(path, recipe, size, speedup, f"{speed / speeds['copy']:.0%}", details)


if __name__ == "__main__":
    main()
