"""Turn our ops into TensorRT layers."""
