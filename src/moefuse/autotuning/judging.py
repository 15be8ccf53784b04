"""Whether a candidate's output is right."""

import torch
from torch import Tensor

from ..formats.activation import ACTIVATION_FORMATS
from .operation import Operation

SAMPLED_TOKENS = 32
# Of any one token's output, relative to its length.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_NARROW_TOLERANCE = {"fp8": 0.12, "nvfp4": 0.25}  # by the activations' format


class Judge:
    """A sample of tokens must match the reference, and every token the first output that did."""

    def __init__(self, operation: Operation) -> None:
        tokens, options = operation.tokens, operation.options
        rows = torch.linspace(0, tokens - 1, min(tokens, SAMPLED_TOKENS), device=operation.device, dtype=torch.float32)
        self._rows = rows.round().long()
        self._expected = operation.expected(self._rows)
        if not (self._expected.isfinite().all() and self._expected.any()):
            raise ValueError("these weights give outputs that are all zero or not finite, so nothing can be checked")
        formats = [*operation.rounded_to(), ACTIVATION_FORMATS.get(options.precision)]
        if options.precision == "auto":  # It may quantize the activations of FP8 weights.
            formats += ["fp8" for matrix in operation.matrices.values() if getattr(matrix, "format", None) == "fp8"]
        self._tolerance = max([_TOLERANCE[operation.dtype], *(_NARROW_TOLERANCE[name] for name in formats if name)])
        self._mutual_tolerance = 0 if options.batch_invariant else 2 * self._tolerance
        self._accepted: Tensor | None = None

    def check(self, out: Tensor) -> None:
        """Raises `ValueError` if it is wrong. May keep `out`."""
        _check_close(out[self._rows], self._expected, self._tolerance, "the reference")
        if self._accepted is not None:
            _check_close(out, self._accepted, self._mutual_tolerance, "an earlier candidate's")
        elif not out.isfinite().all():
            raise ValueError("its output is not finite")
        else:
            self._accepted = out


def _check_close(actual: Tensor, expected: Tensor, tolerance: float, whose: str) -> None:
    lengths = expected.float().norm(dim=1)
    typical = lengths.sum() / lengths.count_nonzero()  # a row that cancels keeps the error of its terms
    error = float(((actual.float() - expected).norm(dim=1) / lengths.clamp(min=typical)).max())
    if not error <= tolerance:
        raise ValueError(f"a token is {error:.1e} away from {whose}, and {tolerance:.1e} is allowed")
