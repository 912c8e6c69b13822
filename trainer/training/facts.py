"""What a resumed run cannot change, in a form that a checkpoint can hold."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.core.authorship import is_users
from trainer.core.names import squashed, state_id
from trainer.networks.description import Difference, describe_network, layers_of, network_differences
from trainer.storage.checkpoints import Snapshot
from trainer.storage.encoding import decode
from trainer.training.earlier_layers import earlier_differences


def class_names(network: nn.Module) -> list[str]:
    """Returns the names of the user's own classes among the layers."""
    return sorted({kind.__name__ for kind in set(map(type, network.modules())) if is_users(kind)})


def layer_changes(snapshot: Snapshot, network: nn.Module) -> list[Difference]:
    """Settings are left out, since they are compared as the registry has them."""
    if "network" in snapshot.header:
        found = network_differences(snapshot.header["network"], describe_network(network))
    else:
        found = list(earlier_differences(snapshot.state["layers"], network))
    layers, old_names = layers_of(network), snapshot.state.get("classes", ())

    def is_declared_heir(path: str) -> bool:
        """A new class that takes an old one's `state_id` says that it stands for it."""
        name = type(layers[path]).__name__ if path in layers else None
        return name is not None and name != state_id(layers[path]) and name not in old_names

    return [
        each for each in found if each.what != "setting" and not (each.what == "code" and is_declared_heir(each.path))
    ]


def name_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Between two models' descriptions. The same numbers under other names are other data."""

    def names(header: Mapping[str, Any]) -> dict[str, list[str]]:
        schema = decode(header["preprocess"], {})["schema"] or {"columns": [], "targets": []}
        found = {"label": header["labels"] or [], "target": schema["targets"]}
        found["column"] = [column["name"] for column in schema["columns"]]
        found |= {f"category of {squashed(c['name'])}": c["categories"] or [] for c in schema["columns"]}
        return {what: list(map(str, json.loads(json.dumps(items)))) for what, items in found.items()}

    before = names(old)
    return [
        f"the {what} {was!r} is now {now!r}"
        for what, items in names(new).items()
        for was, now in zip(before.get(what, ()), items, strict=False)
        if was and now  # a category that the model does not use is stored as ""
        if (was.casefold() != now.casefold() if what not in ("column", "target") else squashed(was) != squashed(now))
    ]


def without_folders(fact: Any) -> Any:
    """A project may have moved."""
    return re.sub(r'"/[^"]*/', '"', fact) if isinstance(fact, str) else fact
