"""The backends, and the vocabulary that they share: typed operators and arrays, never ONNX."""

if __name__ != "quantkit.backends":
    # A source checkout also exposes this folder at the top level, where every class would exist twice.
    raise ImportError("Import this package as quantkit.backends.")
