import inspect

import zoo


def test_public_functions_can_be_inspected():
    functions = {name: value for name in zoo.__all__ if inspect.isfunction(value := getattr(zoo, name))}
    signatures = {name: inspect.signature(function) for name, function in functions.items()}
    assert list(signatures["register_encoder"].parameters) == ["name", "factory"]
    assert "public" in signatures["push"].parameters
