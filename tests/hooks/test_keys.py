"""The typed keys say the truth about what a run publishes."""

import typing

from pydantic import ConfigDict, TypeAdapter
from support import small_run

from trainer import hooks, keys


def test_each_typed_key_is_a_plain_path_to_a_value_of_its_type():
    types = {
        getattr(keys, name): typing.get_args(annotation)[0]
        for name, annotation in typing.get_type_hints(keys).items()
        if name.isupper()
    }
    types[keys.data("train")] = typing.get_args(typing.get_type_hints(keys.data)["return"])[0]
    assert all(type(path) is str for path in types)
    del types[keys.SWEEP]  # A protocol cannot be checked at run time.
    config = ConfigDict(arbitrary_types_allowed=True, strict=True)
    phases = []

    def check(registry):
        for path, kind in types.items():
            TypeAdapter(tuple[kind], config=config).validate_python((registry[path],))
        assert registry[keys.SWEEP] is None
        phases.append(registry[keys.PHASE])

    run = small_run(out="run")
    run.add_hook(hooks.EMA(export=True))
    run.add_hook(check, every=("1 epoch", "finish"))
    run.fit(epochs=1)
    assert phases == ["update", "finish"]
