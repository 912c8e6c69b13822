"""The typed keys say the truth about what a run publishes."""

import typing
from types import UnionType

from support import small_run

from trainer import hooks, keys


def has_type(value, kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        return any(has_type(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (tuple, list, dict) and isinstance(value, origin):
        items = value.values() if origin is dict else value
        return all(has_type(item, arguments[origin is dict]) for item in items)
    return kind is typing.Any or isinstance(value, (int | float) if kind is float else origin or kind)


def test_each_typed_key_is_a_plain_path_to_a_value_of_its_type():
    types = {
        getattr(keys, name): typing.get_args(annotation)[0]
        for name, annotation in typing.get_type_hints(keys).items()
        if name.isupper()
    }
    types[keys.data("train")] = typing.get_args(typing.get_type_hints(keys.data)["return"])[0]
    assert all(type(path) is str for path in types)
    del types[keys.SWEEP]  # A protocol cannot be checked at run time.
    phases = []

    def check(registry):
        for path, kind in types.items():
            assert has_type(registry[path], kind), path
        assert registry[keys.SWEEP] is None
        phases.append(registry[keys.PHASE])

    run = small_run(out="run")
    run.add_hook(hooks.EMA(export=True))
    run.add_hook(check, every=("1 epoch", "finish"))
    run.fit(epochs=1)
    assert phases == ["update", "finish"]
