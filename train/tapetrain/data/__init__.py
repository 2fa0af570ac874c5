"""From files to batches. Only `stream` imports TensorFlow."""
