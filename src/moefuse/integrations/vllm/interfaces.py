"""Lists what the plug-in uses of vLLM, most of which is not public, and checks that a release still has it."""

import inspect
from pkgutil import resolve_name

_MOE = "vllm.model_executor.layers.fused_moe"
_KERNEL, _METHOD = f"{_MOE}.modular_kernel", f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_RUNNER, _LAYER = f"{_MOE}.runner.moe_runner:MoERunner", f"{_MOE}.routed_experts:RoutedExperts"
_SHARED, _ROUTERS = f"{_MOE}.runner.shared_experts:SharedExperts", f"{_MOE}.router"
_ONLINE_FP8 = "vllm.model_executor.layers.quantization.online.fp8:_Fp8OnlineMoEBase"

# A method that the plug-in overrides must have exactly these parameters, since it would ignore a new one.
OVERRIDDEN = {
    f"{_LAYER}._get_quant_method": "prefix quant_config moe_config",
    f"{_RUNNER}.forward": "hidden_states router_logits input_ids shared_experts_input",
    f"{_RUNNER}._forward_impl": "hidden_states router_logits shared_experts_input input_ids",
    f"{_METHOD}.apply": "layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.get_fused_moe_quant_config": "layer",
    f"{_METHOD}.process_weights_after_loading": "layer",
    f"{_METHOD}.maybe_roundup_sizes": "hidden_size intermediate_size_per_partition act_dtype moe_parallel_config",
    f"{_ONLINE_FP8}._setup_kernel": "layer w13 w2 w13_scale w2_scale w13_input_scale w2_input_scale",
    f"{_KERNEL}:FusedMoEExpertsModular.apply": "output hidden_states w1 w2 topk_weights topk_ids activation "
    "global_num_experts expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
    "apply_router_weight_on_input",
}
# A function that it calls must take these, and need no others.
CALLED = {
    f"{_MOE}.all2all_utils:maybe_make_prepare_finalize": "moe quant_config routing_tables allow_new_interface",
    f"{_MOE}.config:FusedMoEQuantConfig.make": "quant_dtype block_shape",
    f"{_KERNEL}:FusedMoEKernel": "prepare_finalize fused_experts",
    f"{_KERNEL}:FusedMoEExperts": "moe_config quant_config max_num_tokens num_dispatchers",
    f"{_KERNEL}:FusedMoEKernel.apply": "hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
    "expert_map apply_router_weight_on_input shared_experts shared_experts_input",
    f"{_LAYER}._expert_routing_tables": "",
    f"{_SHARED}.maybe_forward_async": "shared_experts_input",
    f"{_SHARED}.forward": "shared_experts_input order",
    f"{_SHARED}.wait": "",
    "vllm.model_executor.model_loader.utils:get_model_cls": "model_config",
    "vllm.model_executor.utils:replace_parameter": "layer param_name new_tensor",
}
# A module or a class must have these attributes, or the class's constructor must set them.
ATTRIBUTES = {
    _RUNNER: "gate router routed_experts shared_experts shared_expert_gate routed_input_transform "
    "routed_output_transform routed_scaling_factor _forward_entry",
    _LAYER: "expert_map apply_router_weight_on_input swiglu_limit swiglu_alpha swiglu_beta _loaded_expert_biases",
    _METHOD: "moe moe_kernel moe_quant_config is_monolithic skip_forward_padding has_unpadded_output supports_eplb",
    _SHARED: "_layer output",
    f"{_ROUTERS}.base_router:BaseRouter": "top_k capture_fn eplb_state _routing_replay_out",
    f"{_ROUTERS}.fused_topk_router:FusedTopKRouter": "scoring_func renormalize",
    f"{_ROUTERS}.fused_topk_bias_router:FusedTopKBiasRouter": "scoring_func renormalize routed_scaling_factor "
    "e_score_correction_bias num_fused_shared_experts _hash_indices_table bias_vl",
    f"{_ROUTERS}.grouped_topk_router:GroupedTopKRouter": "scoring_func renormalize routed_scaling_factor "
    "e_score_correction_bias num_fused_shared_experts num_expert_group topk_group",
    f"{_MOE}.config:FusedMoEConfig": "moe_backend is_lora_enabled hidden_dim_unpadded max_num_tokens",
    f"{_MOE}.config:FusedMoEParallelConfig": "use_all2all_kernels use_passthrough_all2all all2all_backend pcp_size",
    "vllm.forward_context:ForwardContext": "is_padding",
    "vllm.envs": "VLLM_BATCH_INVARIANT VLLM_MOE_SKIP_PADDING",
}


def first_difference() -> str | None:
    """Return how this vLLM differs from what the plug-in expects, or None."""
    try:
        for path, names in {**OVERRIDDEN, **CALLED}.items():
            found = {n: p for n, p in inspect.signature(resolve_name(path)).parameters.items() if n != "self"}
            needed = {
                name for name, parameter in found.items() if path in OVERRIDDEN or parameter.default is parameter.empty
            }
            if not needed <= set(names.split()) <= set(found):
                return f"{path.partition(':')[2]} takes ({', '.join(found)}); expected ({', '.join(names.split())})"
        for path, names in ATTRIBUTES.items():
            if missing := sorted(set(names.split()) - _attributes(resolve_name(path))):
                return f"{path.rpartition(':')[2]} has no {missing[0]}"
        return resolve_name(f"{__package__}.layers:obstacle")()
    except (ImportError, AttributeError) as error:
        return str(error)


def _attributes(owner: object) -> set[str]:
    bases = getattr(owner, "__mro__", ())[:-1]
    constructors = (inspect.unwrap(vars(base)["__init__"]) for base in bases if "__init__" in vars(base))
    return {*dir(owner), *(name for constructor in constructors for name in constructor.__code__.co_names)}
