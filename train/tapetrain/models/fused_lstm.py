from tapetrain.models.fused_layers import fused

__all__ = ["fused"]
