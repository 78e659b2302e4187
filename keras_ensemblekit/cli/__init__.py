"""The `ensemblekit` command. Each subcommand validates its arguments before importing Keras."""

import click

from keras_ensemblekit.cli import build, demo, evaluate, predict, preview, train
from keras_ensemblekit.version import __version__


@click.group(
    commands=[
        demo.demo,
        train.train,
        build.build,
        predict.predict,
        evaluate.evaluate,
        preview.preview,
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(__version__)
def main() -> None:
    """Train an image classifier, score it by cross-validation, and write one deployable file.

    DATA is a directory with one subdirectory per class, a label table, or TFRecord shards.

    \b
    Example:
      ensemblekit train photos --output run
      ensemblekit predict run new_photos
    """
