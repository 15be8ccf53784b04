"""A stand-in for a CUDA graph on the CPU. It freezes what a capture does: Python's values, branches and addresses."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moefuse.integrations.transformers import decoding

# On a GPU these read a value on the host, or copy one from it.
_WAITS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "lift_fresh"}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.waited = [], [], False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.waited |= name in _WAITS or by_mask
        for position, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(argument.name)
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(written) if tensor is not None]
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result


class RecordedGraph:
    def __init__(self, device):
        self.calls, self.replays = None, 0

    def warm_up(self, call):
        with _Recorder() as recorder:
            return call(), recorder.waited

    def capture(self, call):
        """Like a real capture, it leaves every tensor as it was, and its outputs hold nothing yet."""
        with _Recorder() as recorder:
            self.outputs = call()
        assert not recorder.waited
        for tensor, before in reversed(recorder.overwritten):
            tensor.copy_(before)
        self.calls = recorder.calls
        self.outputs.logits.fill_(torch.nan)
        return self.outputs

    def replay(self):
        made = {}

        def current(tensor):
            return made.get(tensor, tensor)

        for operator, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
            pairs = zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True)
            made |= {old: new for old, new in pairs if isinstance(old, torch.Tensor)}
        for output in tree_leaves(self.outputs):
            if isinstance(output, torch.Tensor):
                output.copy_(made[output])
        self.replays += 1


@contextmanager
def recorded_graphs():
    """Let `generate` treat the CPU as it does a GPU, and list the graphs that it makes."""
    from transformers import GenerationMixin

    graphs, criteria = [], GenerationMixin._valid_auto_compile_criteria

    def make(device):
        graphs.append(RecordedGraph(device))
        return graphs[-1]

    def on_a_gpu(model, *arguments):
        with mock.patch.object(type(model), "device", torch.device("cuda")):
            return criteria(model, *arguments)

    with (
        mock.patch.dict(decoding.GRAPHS, cpu=make),
        mock.patch.object(GenerationMixin, "_valid_auto_compile_criteria", on_a_gpu),
    ):
        yield graphs
