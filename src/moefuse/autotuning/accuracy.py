"""Compares a candidate's output with the reference's."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.activation import ACTIVATION_FORMATS
from .operations import Operation

_SAMPLED_TOKENS = 32
# These bound the error of any one token's output, relative to its norm, by the activations' dtype or format.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, "int8": 0.02, "fp8": 0.12}
_TOLERANCE |= {"nvfp4": 0.25, "mxfp4": 0.3}


def checker(operation: Operation) -> Callable[[Tensor], float]:
    """Return a check that a sample of an output matches the reference, and all of it the first output that passed.

    The check returns the sample's worst error, or raises ValueError.
    """
    tokens, options, accepted = operation.tokens, operation.options, list[Tensor]()
    rows = torch.linspace(0, tokens - 1, min(tokens, _SAMPLED_TOKENS), device=operation.device, dtype=torch.float32)
    expected = operation.expected(rows := rows.round().long())
    if not (expected.isfinite().all() and expected.any()):
        raise ValueError("these weights give outputs that are all zero or not finite, so nothing can be checked")
    tolerance = tolerance_of(operation)

    def check(out: Tensor) -> float:
        error = check_close(out[rows], expected, tolerance, "the reference")
        if accepted:
            check_close(out, accepted[0], 0 if options.batch_invariant else 2 * tolerance, "an earlier candidate's")
        elif not out.isfinite().all():
            raise ValueError("its output is not finite")
        else:
            accepted.append(out)
        return error

    return check


def tolerance_of(operation: Operation) -> float:
    precision = operation.options.precision
    kinds = [operation.dtype, operation.h_format, *ACTIVATION_FORMATS.get(precision, ())]
    if precision == "auto":  # It may quantize the activations of FP8 weights.
        kinds += ["fp8" for matrix in operation.matrices.values() if getattr(matrix, "format", None) == "fp8"]
    return max(_TOLERANCE[kind] for kind in kinds if kind)


def check_close(actual: Tensor, expected: Tensor, tolerance: float, whose: str) -> float:
    """Return the worst row's relative error, or raise ValueError if that is over `tolerance`."""
    norms = expected.float().norm(dim=1)
    typical = norms.sum() / norms.count_nonzero()  # A row that cancels keeps the error of its terms.
    error = float(((actual.float() - expected).norm(dim=1) / norms.clamp(min=typical)).max())
    if not error <= tolerance:
        raise ValueError(f"a token is {error:.1e} away from {whose}, and {tolerance:.1e} is allowed")
    return error
