"""The names of an exported model's signatures. They are stored with it, and so never change."""

DEFAULT_SIGNATURE = "serving_default"
REST_SIGNATURE = "serving_rest"  # Takes int32 in place of uint16.
MASKS_SIGNATURE = "serving_with_masks"  # Also gives HEAD + MASK: true at the positions that count.
MASK = "/mask"  # No output's own name has a slash.
