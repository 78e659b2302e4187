"""A configurable vision transformer, built from built-in Keras layers.

Between attention operations, the tokens of a batch are the rows of one matrix. Each dense layer
is then a plain matrix product, which exporters and quantizers handle best.
"""

import math

import keras
from keras import KerasTensor, layers, ops

from keras_ensemblekit.models.backbones.spec import BuildOptions, Network, Stage, WeightSources
from keras_ensemblekit.models.backbones.vit.config import VitConfig

_STAGE_COUNT = 4  # The number of evenly spaced blocks whose outputs are exposed.

# Weights that are derived from several tensors of the attention pooling module.
POOLING_SCORES_LAYER_NAME = "pooling_scores"
POOLING_VALUES_LAYER_NAME = "pooling_values"


def build_vit(config: VitConfig, images: KerasTensor, options: BuildOptions) -> Network:
    """Apply a new transformer to normalized images.

    As in `transformers`, pixels beyond the last whole patch are ignored.
    """
    builder = _VitBuilder(config, config.compute_grid(images.shape[1:3]), options)
    tokens = builder.embed_patches(images)
    block_outputs = []
    for index in range(config.block_count):
        tokens = builder.build_block(index)(tokens)
        block_outputs.append(tokens)
    step = max(1, config.block_count // _STAGE_COUNT)
    stages = builder.build_stages(block_outputs[::-step][:_STAGE_COUNT])
    return Network(
        embedding=stages[0].summary, stages=stages, weight_sources=builder.weight_sources
    )


class _VitBuilder:
    """Creates the layers of one transformer, and records the source of their weights."""

    def __init__(self, config: VitConfig, grid: tuple[int, int], options: BuildOptions) -> None:
        self.config = config
        self.names = config.names
        self.grid = grid
        self.class_token_count = int(config.names.class_token is not None)
        self.token_count = self.class_token_count + math.prod(grid)
        # Sampling random weights only to replace them would slow every build and load.
        self.initializer = "zeros" if options.pretrained else "glorot_uniform"
        self.weight_sources: WeightSources = {}

    def embed_patches(self, images: KerasTensor) -> KerasTensor:
        patch_size, width = self.config.patch_size, self.config.width
        rows, columns = self.grid
        if images.shape[1:3] != (rows * patch_size, columns * patch_size):
            images = images[:, : rows * patch_size, : columns * patch_size]
        x = ops.reshape(images, (-1, patch_size, columns, patch_size * 3))
        x = ops.transpose(x, (0, 2, 1, 3))
        patches = ops.reshape(x, (-1, rows * columns, patch_size * patch_size * 3))
        # The bias of each token is its position embedding. An all-zero patch is prepended for the
        # class token, which is then part of the bias too.
        if self.class_token_count:
            patches = layers.ZeroPadding1D((1, 0))(patches)
        embedding = layers.EinsumDense(
            "btp,pw->btw",
            (self.token_count, width),
            bias_axes="tw",
            kernel_initializer=self.initializer,
            bias_initializer=self.initializer,
            name="embedding",
        )
        self.weight_sources[embedding] = (self.names.patch_projection,)
        return ops.reshape(embedding(patches), (-1, width))

    def build_block(self, index: int) -> keras.Model:
        """Build a block as a nested model. On PyTorch, a model keeps all of its activations."""
        names, name = self.names, f"block_{index}"

        def qualify(*modules: str | None) -> list[str]:
            return [f"{names.block.format(index=index)}.{module}" for module in modules if module]

        inputs = keras.Input((self.config.width,))
        x = self._create_norm(f"{name}_attention_norm", *qualify(names.attention_norm))(inputs)
        x = self._create_dense(
            f"{name}_query_key_value", 3 * self.config.width, *qualify(*names.query_key_value)
        )(x)
        tokens = inputs + self._create_dense(
            f"{name}_attention_out",
            self.config.width,
            *qualify(names.attention_output, names.attention_scale),
        )(self._apply_attention(x))
        x = self._create_norm(f"{name}_mlp_norm", *qualify(names.mlp_norm))(tokens)
        x = self._apply_mlp(
            x, name, qualify(names.mlp_input), qualify(names.mlp_output, names.mlp_scale)
        )
        return keras.Model(inputs, tokens + x, name=name)

    def build_stages(self, block_outputs: list[KerasTensor]) -> list[Stage]:
        """Normalize each block's tokens, and split them into a feature map and a summary."""
        width = self.config.width
        final_norm = self._create_norm("final_norm", self.names.final_norm)
        stages: list[Stage] = []
        for block_output in block_outputs:
            tokens = ops.reshape(final_norm(block_output), (-1, self.token_count, width))
            if self.class_token_count:
                summary, patches = tokens[:, 0], tokens[:, 1:]
            else:
                summary, patches = None if stages else self._pool_by_attention(tokens), tokens
            stages.append(Stage(ops.reshape(patches, (-1, *self.grid, width)), summary))
        return stages

    def _apply_attention(self, projections: KerasTensor) -> KerasTensor:
        config = self.config
        x = ops.reshape(
            projections, (-1, self.token_count, 3 * config.head_count, config.head_width)
        )
        # `dot_product_attention` is not used, because its einsums export as many small nodes.
        queries, keys, values = ops.split(ops.transpose(x, (0, 2, 1, 3)), 3, axis=1)
        scores = ops.matmul(queries * config.head_width**-0.5, ops.transpose(keys, (0, 1, 3, 2)))
        x = ops.transpose(ops.matmul(ops.softmax(scores), values), (0, 2, 1, 3))
        return ops.reshape(x, (-1, config.width))

    def _apply_mlp(
        self, x: KerasTensor, name: str, input_modules: list[str], output_modules: list[str]
    ) -> KerasTensor:
        x = self._create_dense(f"{name}_mlp_in", self.config.mlp_width, *input_modules)(x)
        if self.config.approximate_gelu:
            x = ops.gelu(x, approximate=True)
        else:  # Keras's exact GELU uses `erfc`, which is slower, and which ONNX Runtime lacks.
            x = (x * 0.5) * (ops.erf(x * math.sqrt(0.5)) + 1.0)
        return self._create_dense(f"{name}_mlp_out", self.config.width, *output_modules)(x)

    def _pool_by_attention(self, tokens: KerasTensor) -> KerasTensor:
        """Apply SigLIP's head. Its query is constant, so its scores are linear in the tokens."""
        config, module = self.config, str(self.names.attention_pooling)
        flat_tokens = ops.reshape(tokens, (-1, config.width))
        by_head = (-1, self.token_count, config.head_count)
        scores = self._create_dense(POOLING_SCORES_LAYER_NAME, config.head_count, module)
        values = self._create_dense(POOLING_VALUES_LAYER_NAME, config.width, module)
        weights = ops.softmax(ops.reshape(scores(flat_tokens), (*by_head, 1)), axis=1)
        x = ops.sum(weights * ops.reshape(values(flat_tokens), (*by_head, config.head_width)), 1)
        pooled = self._create_dense("pooling_out", config.width, f"{module}.attention.out_proj")(
            ops.reshape(x, (-1, config.width))
        )
        x = self._create_norm("pooling_norm", f"{module}.layernorm")(pooled)
        return pooled + self._apply_mlp(x, "pooling", [f"{module}.mlp.fc1"], [f"{module}.mlp.fc2"])

    def _create_dense(self, name: str, units: int, *modules: str) -> keras.Layer:
        layer = layers.Dense(units, kernel_initializer=self.initializer, name=name)
        self.weight_sources[layer] = modules
        return layer

    def _create_norm(self, name: str, module: str) -> keras.Layer:
        layer = layers.LayerNormalization(epsilon=self.config.epsilon, name=name)
        self.weight_sources[layer] = (module,)
        return layer
