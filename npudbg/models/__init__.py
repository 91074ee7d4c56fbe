"""The model compiler: from an ONNX file to a graph, and from a graph and its input shapes to a schedule."""
