"""Transformers' own expert parallelism, with moefuse as each rank's experts."""

import torch.distributed as dist

import moefuse


def check_like_one_process(folder):
    import transformers
    from tiny_models import EXPERTS, EXPERTS_ONLY, assert_match, blocks_of, fused_calls, results, tiny_model
    from transformers.distributed import DistributedConfig

    for model_type in ("qwen3_moe", "gpt_oss"):
        whole = tiny_model(model_type)
        whole.save_pretrained(folder / model_type)  # rank 0 writes
        dist.barrier()
        config = DistributedConfig(tp_size=2, enable_expert_parallel=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / model_type, distributed_config=config)
        for loaded, saved in zip(blocks_of(model), blocks_of(whole), strict=True):
            if hasattr(saved.experts, "limit"):  # `tiny_model` lowers it, and no file keeps it
                loaded.experts.limit = saved.experts.limit
        assert len(blocks_of(model)[0].experts.down_proj.to_local()) == EXPERTS // 2
        assert {tuple(layer.fused) for layer in moefuse.enable(model).layers} == {EXPERTS_ONLY}
        with fused_calls() as calls:
            actual = results(model)
        assert calls == [EXPERTS_ONLY] * 2
        actual = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in actual.items()}
        assert_match(actual, results(whole))
    dist.barrier()
