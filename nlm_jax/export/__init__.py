"""A model as ONNX, and its model card."""
