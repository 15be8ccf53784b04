"""vLLM's own models with one small layer, built from a config.json and filled by their own loaders."""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
from support import Target, allowance, assert_close, exact, layer_case
from vllm_checkpoints import SCHEMES, gpt_oss_experts, separate_experts
from vllm_worker import DEVICE

# isort: split
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from moefuse import Activation, Routing
from moefuse.routing import choose

HIDDEN, EXPERTS, TOP_K, SHARED = 256, 8, 2, 128
GPT_OSS = Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0)
COMMON = {"num_hidden_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 4}
COMMON |= {"head_dim": 64, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"}
COMMON |= {"num_experts_per_tok": TOP_K, "hidden_act": "silu", "max_position_embeddings": 4096}
RENORMALIZED = Routing(TOP_K, renormalize=True)


def shared_tensors(case, prefix):
    gate, up = case["shared_gate_up"].chunk(2)
    return {
        f"{prefix}.{name}_proj.weight": w for name, w in (("gate", gate), ("up", up), ("down", case["shared_down"]))
    }


def qwen3(case_of, scheme, width, shared=False):
    case = case_of(routing=RENORMALIZED, shared_width=SHARED * shared, shared_gate=shared)
    tensors, case = separate_experts(case, scheme)
    tensors["gate.weight"] = case["router"]
    if shared:
        tensors |= {**shared_tensors(case, "shared_expert"), "shared_expert_gate.weight": case["shared_gate"][None]}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": EXPERTS}
    config |= {
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": SHARED * shared,
    }
    return config, "mlp", tensors, case


def qwen3_shared(case_of, scheme, width):
    return qwen3(case_of, scheme, width, shared=True)


def mixtral(case_of, scheme, width):
    tensors, case = separate_experts(case_of(routing=RENORMALIZED), scheme, ("w1", "w3", "w2"))
    config = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": EXPERTS}
    return config | {"intermediate_size": width}, "block_sparse_moe", tensors | {"gate.weight": case["router"]}, case


def gpt_oss(case_of, scheme, width):
    case = case_of(routing=RENORMALIZED, activation=GPT_OSS, interleaved=True, bias=True, router_bias=True)
    tensors, case = gpt_oss_experts(case, scheme)
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_local_experts": EXPERTS}
    tensors |= {"router.weight": case["router"], "router.bias": case["router_bias"]}
    return config | {"intermediate_size": width}, "mlp", tensors, case


def deepseek(case_of, scheme, width):
    routing = Routing(TOP_K, scoring="sigmoid", renormalize=True, groups=4, top_groups=2, scale=2.5)
    tensors, case = separate_experts(case_of(routing=routing, shared_width=width, selection_bias=True), scheme)
    tensors |= {"gate.weight": case["router"], "gate.e_score_correction_bias": case["selection_bias"]}
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "n_routed_experts": EXPERTS}
    config |= {"moe_intermediate_size": width, "first_k_dense_replace": 0, "n_shared_experts": 1, "n_group": 4}
    config |= {"topk_group": 2, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "routed_scaling_factor": 2.5}
    config |= {"q_lora_rank": None, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0}
    return config, "mlp", tensors | shared_tensors(case, "shared_experts"), case


class Served:
    """Holds a model, its MoE block, and the case whose float64 result that block must give."""

    def __init__(
        self,
        family=qwen3,
        scheme="bf16",
        width=256,
        *,
        loaded=True,
        parallel=None,
        online=None,
        dtype=torch.bfloat16,
        **engine,
    ):
        self.dtype = dtype
        self.family, self.scheme, self.width = family, SCHEMES.get(scheme) if isinstance(scheme, str) else scheme, width
        config, self.name, tensors = self.seeded(0)
        config = COMMON | config | ({"quantization_config": self.scheme.config} if self.scheme.config else {})
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            options = {"skip_tokenizer_init": True, "max_model_len": 2048, "enforce_eager": True}
            model = ModelConfig(model=folder, dtype=dtype, **options, **online or {})
            self.config = VllmConfig(model_config=model, **engine)
        with self.building():
            if parallel:
                vars(self.config.parallel_config).update(parallel)
                destroy_model_parallel()
                initialize_model_parallel(self.config.parallel_config.tensor_parallel_size)
            with torch.device(DEVICE):
                self.model = initialize_model(self.config)
            self.block = getattr(self.model.model.layers[0], self.name)
            self.runner, self.experts = self.block.experts, self.block.experts.routed_experts
            if loaded:
                self.model.load_weights(tensors)
                process_weights_after_loading(self.block, model, torch.device(DEVICE))

    @contextlib.contextmanager
    def building(self):
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.dtype):
            yield

    def seeded(self, seed):
        """Return the config, the block's name and its tensors, and make theirs the case."""

        def case_of(**keywords):
            sizes = {"hidden": HIDDEN, "width": self.width, "experts": EXPERTS, "dtype": torch.bfloat16}
            return layer_case(Target("auto", "cpu"), 1, seed=seed, **sizes, **keywords)

        with set_default_torch_dtype(torch.float32):
            config, name, tensors, self.case = self.family(case_of, self.scheme, self.width)
        return config, name, [(f"model.layers.0.{name}.{key}", tensor.clone()) for key, tensor in tensors.items()]

    def tokens(self, count, seed=0):
        """Return tokens whose choice of experts no rounding of the logits changes, and their exact result."""
        x = torch.randn(4 * count + 16, HIDDEN, generator=torch.Generator().manual_seed(seed)).round().bfloat16()
        y, routed = exact(self.case, x=x, return_routing=True)
        steady = torch.ones(len(x), dtype=torch.bool)
        for noise in torch.cat([torch.eye(EXPERTS), -torch.eye(EXPERTS)]).double() / 16:
            _, ids = choose(routed.logits + noise, self.case["routing"], self.case.get("selection_bias"))
            steady &= (ids.sort().values == routed.ids.sort().values).all(1)
        return x[steady][:count].to(DEVICE, self.dtype), y[steady][:count]

    @torch.inference_mode()
    def __call__(self, x, block=None, **context):
        with set_forward_context(None, self.config, **context):
            return (self.block if block is None else block)(x)

    def assert_right(self, count):
        x, expected = self.tokens(count)
        assert len(x) == count
        assert_close(self(x), expected, allowance(torch.bfloat16))
