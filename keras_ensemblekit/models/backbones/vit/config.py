"""The hyperparameters of a vision transformer, and the module names in its checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """The names that one architecture's checkpoint uses. Block modules are relative to `block`."""

    patch_projection: str = "embeddings.patch_embeddings.projection"
    position_embeddings: str = "embeddings.position_embeddings"
    class_token: str | None = "embeddings.cls_token"
    block: str = "encoder.layer.{index}"
    attention_norm: str
    query_key_value: tuple[str, str, str] = (
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
    )
    attention_output: str = "attention.output.dense"
    attention_scale: str | None = None
    mlp_norm: str
    mlp_input: str = "mlp.fc1"
    mlp_output: str = "mlp.fc2"
    mlp_scale: str | None = None
    final_norm: str = "layernorm"
    attention_pooling: str | None = None


@dataclass(frozen=True, kw_only=True)
class VitConfig:
    """The hyperparameters of one vision transformer.

    Attributes:
        pretraining_size: The `(height, width)` that the position embeddings were trained for.
        approximate_gelu: Whether the activation is the tanh approximation of GELU.
    """

    names: ModuleNames
    block_count: int
    head_count: int
    width: int
    mlp_width: int
    patch_size: int
    pretraining_size: tuple[int, int]
    epsilon: float
    approximate_gelu: bool

    @property
    def head_width(self) -> int:
        """The size of each attention head's queries, keys and values."""
        return self.width // self.head_count

    def compute_grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the number of rows and columns of whole patches in an image."""
        return image_size[0] // self.patch_size, image_size[1] // self.patch_size
