"""Describes each public name of the public modules, with the members of the classes among them."""

import importlib
import inspect
import json


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def describe(name, value):
    if inspect.isroutine(value):
        yield name, {"parameters": parameters(value)}
    elif inspect.isclass(value):
        yield name, {"bases": {base.__name__: True for base in value.__mro__}}
        for member in {*dir(value), *getattr(value, "__dataclass_fields__", ())}:
            inner = getattr(value, member, None)
            public = not member.startswith("_") or member in ("__init__", "__enter__")
            if public and (inspect.isfunction(inner) or not hasattr(Exception, member)):
                yield from describe(f"{name}.{member}", inner)
    else:
        yield name, {"value": value} if isinstance(value, int | str) else {}


found = {}
for module_name in ("client", "sandbox", "errors", "lab"):
    module = importlib.import_module(f"ebpf_egress.{module_name}")
    for name in getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")]):
        found.update(describe(f"{module_name}.{name}", getattr(module, name)))
print(json.dumps(found))
