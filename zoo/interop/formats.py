"""The export formats. To add one, write its module and list it here; the command line reads this without torch.

A format's module defines two functions:

- `has_format(path) -> bool`: whether an existing file has this format, so that an export may replace it.
- `serialize(program, module, metadata, **options) -> (bytes, Runtime)`: the file's content for the traced `program`
  of the `NamedPolicy` `module`, and a function that runs that content, for `check_export`.
"""

FORMATS = {"onnx": "zoo.interop.onnx_format", "pt2": "zoo.interop.pt2_format"}
"""The module of each format, by name. The name is also the file suffix."""
