"""`tf.data`, which can feed any backend. Nothing here imports TensorFlow."""

import sys


def is_in_tf_data() -> bool:
    """Return whether the caller is being traced as part of a `tf.data` function."""
    tf = sys.modules.get("tensorflow")
    if tf is None or tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None
