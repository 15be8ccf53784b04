"""Find out what the block of a new architecture computes, by running its code beside what moefuse would compute.

A probe runs on a float32 replica on the CPU, with random weights. Real ones would hide what is idle in them, such as a
bias of zeros or a clamp that is seldom reached. It leaves the model and torch's random state alone.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ...activations import Activation
from ...formats import QuantizedWeight
from ...functional import fused_experts
from ...routing import SCORINGS, Routing, choose
from ...settings import options
from .blocks import BLOCKS, UNFUSED, Block, block_key
from .experts import DIFFERS, experts_arguments, unsupported_storage
from .gates import GATES, INTERLEAVED, PROBED_GATE, gate_of
from .guards import stock_method

_TOKENS = (2, 24)  # a batch and a length
_WIDTH = 8  # of a replica's experts
_ALLOWED = 1e-4  # the relative error of each token
_NOT_COPIED = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


class Match(NamedTuple):
    """This says where a block keeps its parts and what it computes, as long as its `settings` stay as they were."""

    router: str
    projection: str | None
    selection_bias: str | None  # a path from the block
    routing: Routing
    float_logits: bool
    shared: str | None
    shared_gate: str | None
    shared_takes_rows: bool
    shared_activation: Activation | str
    settings: tuple[tuple[str, Any], ...]  # the path and value of each number, flag and activation
    classes: tuple[type[nn.Module], ...]  # of the submodules whose code the probe ran

    def block(self) -> Block:
        settings = [(path, path.split("."), value) for path, value in self.settings]
        bias = None if self.selection_bias is None else self.selection_bias.split(".")

        def routing(b: Any, r: Any) -> Routing | str:
            for path, steps, value in settings:
                if _follow(b, steps) != value:
                    return f"{path} has changed since the probe, which enable repeats"
            return self.routing

        return Block(
            routing,
            router=self.router,
            projection=self.projection,
            selection_bias=lambda b, r: None if bias is None else _follow(b, bias).flatten(),
            float_logits=self.float_logits,
            shared=self.shared,
            shared_activation=lambda m: self.shared_activation,
            shared_gate=self.shared_gate,
            shared_takes_rows=self.shared_takes_rows,
        )


def _follow(module: Any, steps: list[str]) -> Any:
    for step in steps[:-1]:
        module = module._modules[step]
    return getattr(module, steps[-1])


def is_new(cls: type) -> bool:
    """Tell whether a block is of no listed class. Whoever derives from a listed one means their own code to run."""
    return not any(block_key(base) in BLOCKS or block_key(base) in UNFUSED for base in cls.__mro__)


def match_experts(experts: Any, new: bool) -> None:
    """Note which known gate an unknown `_apply_gate` equals, and whether `new` experts do more than they declare."""
    vars(experts).pop(PROBED_GATE, None)
    vars(experts).pop(DIFFERS, None)
    # The model's code may raise anything on a replica. The decorator's contract then stands unchecked.
    if experts.has_gate and stock_method(experts, "_apply_gate") not in GATES and "_apply_gate" not in vars(experts):
        with suppress(Exception), _probing():
            if key := _known_gate(_replica(experts, _is_stack)):
                vars(experts)[PROBED_GATE] = type(experts)._apply_gate, key
    if new and not (isinstance(experts, FP8Experts) or unsupported_storage(experts)):
        with suppress(Exception), _probing():
            if not _experts_agree(experts):
                vars(experts)[DIFFERS] = f"{type(experts).__name__} computed something else on a probe"


def match_block(block: Any, experts: Any) -> Match | str:
    """Return what the block computes, or the reason why it is none of the usual structures."""
    if len(inspect.signature(block.forward).parameters) != 1:
        return "it takes more than the hidden states"
    try:
        with _probing():
            return _match(block, experts)
    except Exception as error:  # The model's code may raise anything on a replica.
        return f"its probe raised {type(error).__name__}: {error}"


@contextmanager
def _probing() -> Iterator[None]:
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        options(backend="reference", precision="a16"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _random(*shape: int) -> Tensor:
    """Draw a matrix of unit gain, or a vector that is large enough to change a router's choice."""
    return torch.randn(shape, dtype=torch.float32) * (shape[-1] ** -0.5 if sum(n > 1 for n in shape) > 1 else 0.3)


def _replica(module: nn.Module, skipped: Callable[[Any], bool] = lambda part: False) -> Any:
    """Copy a module's code and settings, with random tensors and no hooks. Parts that are `skipped` are left out."""
    replica: Any = object.__new__(type(module))
    nn.Module.__init__(replica)
    vars(replica).update({name: value for name, value in vars(module).items() if name not in _NOT_COPIED})
    held: Any
    for held, copies in ((module._parameters, replica._parameters), (module._buffers, replica._buffers)):
        for name, tensor in held.items():
            if tensor is None or skipped(tensor):
                copies[name] = None
            else:
                copies[name] = _random(*tensor.shape) if tensor.is_floating_point() else tensor.to("cpu", copy=True)
    for name, child in module._modules.items():
        if not isinstance(child, QuantizedWeight):
            replica._modules[name] = None if child is None or skipped(child) else _replica(child, skipped)
    return replica


def _is_stack(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() == 3


def _spread(rows: int, columns: int) -> Tensor:
    """Draw rows from small to so large that they reach any clamp."""
    return _random(rows, columns) * columns**0.5 * torch.logspace(-1, 3, rows, dtype=torch.float32)[:, None]


def _agree(actual: Any, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= _ALLOWED * expected.norm(dim=-1)).all())


def _known_gate(replica: Any) -> str | None:
    projected = _spread(_TOKENS[1], 8 * _WIDTH)
    expected = replica._apply_gate(projected.clone())
    for key, read in GATES.items():
        with suppress(AttributeError, TypeError, ValueError):  # The experts lack what this gate reads.
            activation = read(replica)
            if isinstance(activation, Activation) and _agree(activation(projected, key == INTERLEAVED), expected):
                return key
    return None


def _experts_agree(experts: Any) -> bool:
    """Compare the experts' eager forward with `fused_experts`, on narrow stacks whose experts overlap in memory."""
    replica, live = _replica(experts, _is_stack), experts_arguments(experts)
    if isinstance(live, str):
        return True
    count, hidden, _ = live["down"].shape
    first, rows = ("gate_up_proj", 2 * _WIDTH) if experts.has_gate else ("up_proj", _WIDTH)
    gate_up = _random(count + rows, hidden).as_strided((count, rows, hidden), (hidden, hidden, 1))
    down = _random(count + hidden, _WIDTH).as_strided((count, hidden, _WIDTH), (_WIDTH, _WIDTH, 1))
    replica._parameters[first] = gate_up.mT if experts.is_transposed else gate_up
    replica._parameters["down_proj"] = down.mT if experts.is_transposed else down
    if experts.has_bias:
        replica._parameters[f"{first}_bias"] = _random(count, rows)
    x, (weights, ids) = _spread(_TOKENS[1], hidden), torch.rand(_TOKENS[1], count, dtype=torch.float32).topk(2)
    arguments: Any = experts_arguments(replica)
    expected = inspect.unwrap(type(replica).forward)(replica.eval(), x.clone(), ids, weights.clone())
    return _agree(fused_experts(x, weights=weights, ids=ids, **arguments), expected)


def _match(block: Any, experts: Any) -> Match | str:
    children = {name: child for name, child in block._modules.items() if child is not None}
    router = next((name for name in ("gate", "router") if name in children), None)
    shared_gate = next((name for name in children if "shared" in name and name.endswith("gate")), None)
    shared = next((name for name in children if "shared" in name and name != shared_gate), None)
    if router is None or children.keys() - {router, shared, shared_gate} != {"experts"}:
        return f"its submodules are {', '.join(children)}, where a router, experts and a shared expert are usual"
    replica = _replica(block, lambda part: part is children["experts"] or part is children.get(shared))
    holders = replica._modules[router].named_modules()
    projection, holder = next(((name, m) for name, m in holders if m._parameters.get("weight") is not None), ("", None))
    if holder is None or "." in projection or holder.weight.shape[0] != experts.num_experts:
        return "its router is not one projection with a row for each expert"
    trial = _Trial(replica, experts, router, holder, shared, shared_gate)
    if reason := trial.run():
        return reason
    found = next((guess for guess in _guesses(replica, router, trial.top_k) if trial.fits(*guess)), None)
    if found is None:
        return "no routing of moefuse's gave its results on a probe"
    mlp = children.get(shared)
    others = [module for name, child in children.items() if name != "experts" for module in child.modules()]
    own = (type(block).__module__, "transformers.", "torch.nn.modules.")  # An adapter may be off during the probe.
    classes = [type(module) for module in others if type(module).__module__.startswith(own)]
    if isinstance(experts, FP8Experts) or hasattr(type(experts).forward, "__wrapped__"):
        classes.append(type(experts))
    return Match(
        router,
        projection or None,
        *found,
        trial.float_logits(),
        shared,
        shared_gate,
        trial.shared_takes_rows,
        "" if mlp is None else _shared_activation(mlp, gate_of(experts)[0]),
        tuple(_settings(block, [router] if shared is None else [router, shared])),
        tuple(dict.fromkeys(classes)),
    )


def _settings(block: nn.Module, children: list[str]) -> Iterator[tuple[str, Any]]:
    for prefix, module in (("", block), *((f"{name}.", block.get_submodule(name)) for name in children)):
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and name != "training" and not name.startswith("_"):
                yield prefix + name, value
        for name, child in module._modules.items():
            if prefix and child is not None and not [*child.parameters()]:  # It may be an activation.
                yield f"{prefix}{name}.__class__", type(child)


def _guesses(replica: Any, router: str, top_k: int) -> Iterator[tuple[str | None, Routing]]:
    """Yield each selection bias and routing that the block's tensors and settings suggest, simplest first."""
    experts = replica.experts.num_experts
    tensors = (*replica.named_parameters(), *replica.named_buffers())
    biases = [name for name, tensor in tensors if tensor.numel() == experts and not name.endswith(".bias")]
    settings = [(path.rpartition(".")[2], value) for path, value in _settings(replica, [router])]
    numbers = [(name, value) for name, value in settings if type(value) in (int, float)]
    scales = dict.fromkeys([1.0, *(value for name, value in numbers if "scal" in name)])
    counts = {value for name, value in numbers if "group" in name and isinstance(value, int) and value > 0}
    groupings = [
        (1, 1, "auto"),
        *((n, top, by) for top, n in itertools.combinations(sorted(counts), 2) for by in ("top2", "max")),
    ]
    selections = [(None, "scores"), *itertools.product(biases, ("scores", "logits"))]
    for (groups, top, by), (bias, on), scoring, renormalize, scale in itertools.product(
        groupings, selections, SCORINGS, (True, False), scales
    ):
        if experts % groups == 0 and top_k <= experts // groups * top:
            grouping = {"groups": groups, "top_groups": top, "group_score": by}
            yield bias, Routing(top_k, scoring=scoring, renormalize=renormalize, scale=scale, bias_on=on, **grouping)


class _Trial:
    """This runs a block's replica with cheap stand-ins for its experts, and tries routings against the results."""

    def __init__(
        self, replica: Any, experts: Any, router: str, projection: Any, shared: str | None, shared_gate: str | None
    ) -> None:
        self.replica, self.projection, self.shared, self.shared_gate = replica, projection, shared, shared_gate
        self.table = _random(*projection.weight.shape) * projection.weight.shape[1] ** 0.5
        self.x = (_random(*_TOKENS, self.table.shape[1]) * 2 * self.table.shape[1] ** 0.5).requires_grad_()
        self.grad, self.top_k, self.shared_takes_rows = torch.randn_like(self.x), 0, False
        self.router_output: Any = None
        replica._modules["experts"] = _stand_in(experts, self._experts)
        if shared is not None:
            replica._modules[shared] = _stand_in(nn.Module(), self._shared)
        replica._modules[router].register_forward_hook(self._keep_logits)

    def _experts(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.top_k = top_k_index.shape[-1]
        outputs = (hidden_states[:, None] * self.table[top_k_index.long()]).sin()
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _shared(self, x: Tensor) -> Tensor:
        self.shared_takes_rows = x.dim() == 2
        return x.cos() / 8

    def _keep_logits(self, module: nn.Module, args: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        wide = (own for own in outputs if isinstance(own, Tensor) and own.shape[-1:] == self.table.shape[:1])
        self.router_output = next(wide, None)

    def _results(self, y: Tensor) -> Tensor:
        """Put y beside x's gradient, which shows a step that is detached."""
        return torch.stack([y.detach(), *torch.autograd.grad(y, self.x, self.grad)])

    def _logits(self) -> Tensor:
        return F.linear(self.x.flatten(0, 1), self.projection.weight, self.projection._parameters.get("bias"))

    def run(self) -> str | None:
        """Run the block in both modes. Return the reason why no routing can fit, if there is one."""
        state = {name: tensor.clone() for name, tensor in self.replica.state_dict().items()}
        names = [set(vars(module)) for module in self.replica.modules()]
        results = []
        for training in (True, False):
            y = self.replica.train(training)(self.x.clone())
            if not isinstance(y, Tensor) or y.shape != self.x.shape:
                return "it returns more than the hidden states"
            results.append(self._results(y))
        self.expected = results[1]
        after = self.replica.state_dict()
        same_state = after.keys() == state.keys() and all(torch.equal(after[name], state[name]) for name in state)
        if not same_state or names != [set(vars(module)) for module in self.replica.modules()]:
            return "it keeps state from call to call"
        if not _agree(results[0], results[1]):
            return "it computes something else in training"
        return None if _agree(self.router_output, self._logits()) else "its router does not return plain logits"

    def fits(self, selection_bias: str | None, routing: Routing) -> bool:
        bias = None if selection_bias is None else attrgetter(selection_bias)(self.replica).flatten()
        weights, ids = choose(self._logits(), routing, bias)
        rows = self.x.flatten(0, 1)
        y = self._experts(rows, ids, weights)
        if self.shared is not None:
            gate = 1 if self.shared_gate is None else self.replica._modules[self.shared_gate](rows).sigmoid()
            y = y + gate * rows.cos() / 8
        y = y.view_as(self.x)
        return _agree(y, self.expected[0]) and _agree(self._results(y), self.expected)

    def float_logits(self) -> bool:
        """Tell whether the router's logits are float32 for 16-bit tokens. This casts the replica."""
        with suppress(RuntimeError):  # A router that mixes dtypes needs its float32 weight.
            self.replica.bfloat16()(self.x.detach().bfloat16())
        return self.router_output.dtype == torch.float32


def _stand_in(module: nn.Module, forward: Callable[..., Tensor]) -> nn.Module:
    """Return a module with that one's plain attributes, and this forward."""
    stand_in = nn.Module()
    vars(stand_in).update({name: value for name, value in vars(module).items() if name not in _NOT_COPIED})
    vars(stand_in)["forward"] = forward
    return stand_in


def _shared_activation(mlp: nn.Module, routed: Any) -> Activation | str:
    """Return the routed experts' activation if the shared expert is a plain MLP with it, or else a reason."""
    names = [name for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj") if name in mlp._modules]
    if isinstance(routed, Activation) and all(type(mlp._modules[name]) is nn.Linear for name in names):
        with suppress(Exception):  # It is then called beside.
            replica = _replica(mlp)
            *first, down = (partial(F.linear, weight=replica._modules[name].weight) for name in names)
            x = _spread(_TOKENS[1], replica.down_proj.out_features)
            expected = down(routed(torch.cat([project(x) for project in first], -1)))
            if all(_agree(replica.train(training)(x.clone()), expected) for training in (True, False)):
                return routed
    return "on a probe, it was not a plain MLP with the routed experts' activation"
