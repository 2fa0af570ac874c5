"""Networks that were pretrained on photographs: their published weights, and the same networks in Keras layers."""
