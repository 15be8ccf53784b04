"""Whether a candidate's output is right."""

import torch
from torch import Tensor

from .. import reference
from ..formats.rows import format_for
from ..problem import Problem

SAMPLED_TOKENS = 32
# Of any one token's output, relative to its length.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_NARROW_TOLERANCE = {"fp8": 0.12, "nvfp4": 0.25}  # by the activations' format


class Judge:
    """A sample of tokens must match the reference, and every token the first output that did."""

    def __init__(self, problem: Problem) -> None:
        p, tokens = problem, problem.x.shape[0]
        rows = torch.linspace(0, tokens - 1, min(tokens, SAMPLED_TOKENS), device=p.x.device, dtype=torch.float32)
        self._rows = rows.round().long()
        sample = {name: t[self._rows] for name in ("x", "weights", "ids") if (t := getattr(p, name)) is not None}
        if p.x.dtype == torch.float32 and not p.x.is_mps:  # torch's own float32 products may be set to TF32
            sample["x"] = sample["x"].double()
        self._expected = reference.layer(p._replace(**sample))[0]
        if not (self._expected.isfinite().all() and self._expected.any()):
            raise ValueError("these weights give outputs that are all zero or not finite, so nothing can be checked")
        precision = "a8" if p.options.precision == "auto" else p.options.precision
        formats = [format for weight in p.quantized if (format := format_for(precision, weight))]
        self._tolerance = _NARROW_TOLERANCE[formats[0]] if formats else _TOLERANCE[p.x.dtype]
        self._mutual_tolerance = 0 if p.options.batch_invariant else 2 * self._tolerance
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
