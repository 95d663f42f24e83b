"""The sum of clipped per-example gradients, without those gradients in memory."""

from jaxattn._core.moved import keep_importable

keep_importable(  # For pickles of `FactoredGrads`.
    __name__,
    {
        "layout": ("factors.layout", "Cut Digit Layout"),
        "modules": ("inputs.modules", "Leaf Structure _ModuleState"),
        "operands": ("jaxpr.operands", "Loop Operand View Windows"),
        "parameters": ("inputs.parameters", "Skeleton"),
        "placement": ("inputs.placement", "Placement"),
        "stacking": ("factors.stacking", "Shared"),
        "terms": ("jaxpr.terms", "Term"),
        "uses": ("jaxpr.uses", "Dense Uses"),
    },
)
