"""Lets the kernels for products, which are float32's, serve bfloat16 where the processor has no products for that."""

from collections.abc import Callable
from typing import Any

import torch

from trainer.native.graph import Node, View, map_views, views_in
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import require
from trainer.native.tensors import has_bfloat16_products


def in_float32(rule: Callable[..., None]) -> Callable[..., None]:
    """Gives a rule only float32 tensors. It widens those in bfloat16 and rounds the results, as a processor would."""

    def apply(builder: Builder, node: Node, *args: Any, **kwargs: Any) -> None:
        views = views_in((args, kwargs, node.outputs))
        require(not node.mutated and all(view.numel for view in views))
        dtypes = {view.dtype for view in views}
        if dtypes == {torch.float32}:
            return rule(builder, node, *args, **kwargs)
        require(dtypes <= {torch.float32, torch.bfloat16} and not has_bfloat16_products())

        def twin(view: View) -> View:
            return view if view.dtype is torch.float32 else builder.temporary(view.shape, torch.float32, view.order)

        def widened(view: View) -> View:
            return view if view.dtype is torch.float32 else builder.store(twin(view), builder.load(view))

        outputs = map_views(twin, node.outputs)
        rule(builder, node._replace(outputs=outputs), *map_views(widened, args), **map_views(widened, kwargs))
        for result, output in zip(views_in(node.outputs), views_in(outputs), strict=True):
            if result != output:
                wide = builder.locate(output)
                builder.store(builder.place(result, wide.order), builder.load(wide))
        return None

    return apply
