"""Whether ``torch.onnx.export`` is running, in a form that Dynamo evaluates.

Dynamo replaces torch's own function by False. The exporter tries Dynamo after an error, and reports
that error only if Dynamo fails too. Like ``compiler``, this is imported only while code is traced.
"""

import torch


@torch.compiler.assume_constant_result
def is_set() -> bool:
    return torch.onnx.is_in_onnx_export()
