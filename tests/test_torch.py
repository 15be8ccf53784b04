"""The layer among torch's other machinery: the compiler, autocast, modes and transforms."""

import pytest
import torch
from support import (
    CPU,
    Target,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    gradients,
    is_float,
    layer_case,
    module_of,
    normal,
    run,
    trainable,
)
from test_experts import VARIANTS
from test_layer import GROUPED, MODELS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moefuse import Routing, route

compilers = pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def no_recompilation():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def assert_compiles_once(target, compiler, case_of):
    function = torch.compile(run, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (7, 3, target.many):
        case = case_of(tokens)
        assert_same_bits(function(trainable(case)[0]), run(case))
        assert_right_gradients(target, case, gradients(function, case))


@compilers
def test_compiled_layer(target, compiler):
    assert_compiles_once(target, compiler, lambda tokens: layer_case(target, tokens, **MODELS["deepseek"]))


@compilers
def test_compiled_experts(compiler):
    def case_of(tokens):
        return experts_case(CPU, tokens, expert_map=torch.tensor([1, -1, 0, 3, 2]), **VARIANTS["gpt-oss"])

    assert_compiles_once(CPU, compiler, case_of)


@compilers
def test_compiled_module_with_its_routing(compiler):
    module = module_of(layer_case(CPU, **MODELS["qwen"]))
    function = torch.compile(module, backend=compiler, fullgraph=True)
    for tokens in (5, 2, 40):
        x = normal(2, tokens, 136).bfloat16()
        torch._dynamo.mark_dynamic(x, 1)
        torch.testing.assert_close(function(x, return_routing=True), module(x, return_routing=True), rtol=0, atol=0)


@compilers
def test_compiled_halves_with_settings_built_inside(compiler):
    def halves(case, logits, out):
        weights, ids = route(logits, Routing(2, scoring="sigmoid", scale=2.5))
        return run(case, weights=weights, ids=ids, activation="geglu", out=out)

    function = torch.compile(halves, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        case, logits = experts_case(CPU, tokens), normal(tokens, 4)
        out = torch.empty_like(case["x"])
        function(case, logits, out)
        assert_same_bits(out, halves(case, logits, None))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    module, x = module_of(layer_case(CPU, **MODELS["deepseek"])), normal(9, 128).bfloat16()
    program = torch.export.export(module, (x[:5],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    assert_same_bits(program.module()(x), module(x))


class OperatorCalls(TorchDispatchMode):
    """Keeps the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moefuse":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def test_opcheck():
    with OperatorCalls() as calls:
        gradients(run, layer_case(CPU, dtype=torch.float32, **MODELS["qwen"]))
        route(normal(5, 16), GROUPED, selection_bias=normal(16))
    assert len(calls.arguments) == 3
    for operator, arguments in calls.arguments.items():
        differentiable = operator.name() in ("moefuse::moe", "moefuse::router")
        leaves = tree_map(lambda t, on=differentiable: t.detach().requires_grad_(on) if is_float(t) else t, arguments)
        assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}


def test_autocast(target):
    narrow = layer_case(target, shared_width=128)
    wide = {name: value.float() if is_float(value) and name != "router" else value for name, value in narrow.items()}
    with torch.autocast(target.device, torch.bfloat16):
        y, routed = run(wide, return_routing=True)
        grads = gradients(run, wide)
    assert_same_bits(y, run(narrow))
    assert_same_bits(routed[0], run(narrow, return_routing=True)[1][0])
    assert all(grad.dtype == wide[name].dtype for name, grad in grads.items())
    assert_right_gradients(target, narrow, {name: grad.bfloat16() for name, grad in grads.items()})


def test_inference_mode(target):
    with torch.inference_mode():
        case = experts_case(target)
        out = torch.empty_like(case["x"])
        assert_right(target, case, run(case, out=out))
        layer = layer_case(target)
        assert_right(target, layer, module_of(layer)(layer["x"]))


def test_a_default_dtype_and_device_change_nothing(target):
    case = layer_case(target, shared_width=128)
    expected = run(case), gradients(run, case, case["x"])["x"]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = run(case), gradients(run, case, case["x"])["x"]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_meta_tensors():
    case = layer_case(Target("auto", "meta"), 5, **MODELS["qwen"])
    y, routed = run(case, return_routing=True)
    assert [(*tensor.shape,) for tensor in (y, *routed) if tensor.is_meta] == [(5, 136), (5, 6), (5, 3), (5, 3), (6,)]
    assert all(grad.shape == case[name].shape for name, grad in gradients(run, case).items())
    assert route(routed[0], case["routing"])[1].shape == (5, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients_bits(target, reentrant):
    case = layer_case(target, shared_width=128)
    trained, leaves = trainable(case)
    checkpoint(lambda x: run(trained, x=x), trained["x"], use_reentrant=reentrant).backward(case["x"])
    for name, expected in gradients(run, case, case["x"]).items():
        assert_same_bits(leaves[name].grad, expected)


def test_vmap():
    case, inputs = layer_case(CPU), normal(3, 4, 128).bfloat16()
    assert_same_bits(torch.vmap(lambda x: run(case, x=x))(inputs), torch.stack([run(case, x=x) for x in inputs]))


def test_batched_gradients():
    (case, leaves), grads = trainable(layer_case(CPU)), normal(3, 4, 128).bfloat16()
    (batched,) = torch.autograd.grad(run(case), leaves["down"], grads, is_grads_batched=True)
    assert_same_bits(batched, torch.stack([gradients(run, case, grad)["down"] for grad in grads]))


def test_torch_func():
    case = layer_case(CPU, dtype=torch.float32, shared_width=128)
    moe, xs = module_of(case), normal(3, 4, 128)

    def loss(parameters, x):
        return torch.func.functional_call(moe, parameters, x).square().sum()

    parameters = dict(moe.named_parameters())
    each = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, xs)
    for index, x in enumerate(xs):
        expected = torch.autograd.grad(loss(parameters, x), list(parameters.values()))
        for name, grad in zip(parameters, expected, strict=True):
            assert_same_bits(each[name][index], grad)
    assert_same_bits(torch.func.grad(loss)(parameters, x)["down"], each["down"][-1])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss, 1)(parameters, x).sum())(x)


@pytest.mark.parametrize("activation", ["swiglu", lambda gate, up: gate * up])
def test_flops_are_counted_as_a_linear_layers_are(activation):
    case, _ = trainable(layer_case(CPU, 5, width=64, shared_width=32))
    forward = 2 * 5 * 128 * (4 + 3 * (2 * 64 + 32))
    with FlopCounterMode(display=False) as counter:
        y = run(case, activation=activation)
        assert counter.get_total_flops() == forward
        y.sum().backward()
    assert counter.get_total_flops() == 3 * forward


@pytest.mark.parametrize("view", [slice(4), slice(4, 8)])
def test_a_freed_weight_is_refused(target, view):
    case = experts_case(target)
    case["down"] = torch.cat([case["down"]] * 2)[view]
    y = run(case, x=case["x"].detach().requires_grad_())
    run(case)
    case["down"].untyped_storage().resize_(0)
    for call in (lambda: run(case), lambda: y.sum().backward()):
        with pytest.raises(RuntimeError, match="it has been freed"):
            call()


def test_a_second_derivative_is_refused():
    case, leaves = trainable(experts_case(CPU))
    (grad,) = torch.autograd.grad(run(case).sum(), leaves["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


def test_forward_mode_derivatives_are_refused():
    case = experts_case(CPU)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(case["x"], torch.ones_like(case["x"]))
        with pytest.raises(ValueError, match="forward-mode"):
            run(case, x=dual)
        assert_right(CPU, case)


def test_autograd_sees_what_is_written_to_out():
    case, leaves = trainable(experts_case(CPU))
    run(case, out=torch.empty_like(case["x"])).backward(case["x"].detach())
    assert_same_bits(leaves["down"].grad, gradients(run, case, case["x"].detach())["down"])

    overwritten = torch.ones_like(case["x"], requires_grad=True)
    run(experts_case(CPU), out=overwritten.clone()).sum().backward()
    assert not overwritten.grad.any()

    saved = torch.ones_like(case["x"])
    product = overwritten * saved
    run(experts_case(CPU), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
