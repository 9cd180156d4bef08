"""Notice an export to ONNX, which has none of the custom operators.

Each operator raises during one. ``normalize`` with a fixed ``n_iter`` calls none then, and runs as
``algorithm.softmaxes``.
"""

import torch

_REFUSAL = (
    "otbatch's solver cannot be exported to ONNX, since its iterations depend on the data. That "
    "goes for solve, the losses, divergence, barycenter, gromov, normalize(n_iter=None) and any "
    "call with a group. For a plan, call otbatch.normalize(-cost, a, b, temperature=reg, n_iter=k) "
    "with a fixed k. For solve's other outputs, pass engine='reference', tol=0, check='ignore' "
    "and a small n_iter. Or leave the loss out of the exported model."
)


def is_exporting() -> bool:
    """Whether either of the exporters behind ``torch.onnx.export`` is tracing the call."""
    if torch.compiler.is_compiling():
        from . import onnx_flag

        return onnx_flag.is_set()
    return torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()


def refuse_export() -> None:
    """Raise during an export. The tracer of the older exporter would record a constant."""
    if is_exporting():
        raise NotImplementedError(_REFUSAL)
