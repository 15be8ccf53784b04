"""Granite 3.1 1B answers a question, with its experts dealt out among the processes.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py "What is the capital of France?"
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from moefuse import MoE
from moefuse.parallel import ExpertParallel, Placement

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--init-method", default="env://", help="how the processes find each other")
    arguments = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=ranks)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    placement = Placement(experts=model.config.num_local_experts, ranks=ranks, rank=rank)
    for index, layer in enumerate(model.model.layers):
        own = MoE.from_pretrained(MODEL, layer=index, device=device, placement=placement)
        layer.block_sparse_moe = ExpertParallel(own)
    model.to(device)
    held = len(placement.local_experts)
    print(f"rank {rank} holds {held} of each layer's {placement.experts} experts", flush=True)

    # Every rank runs the rest of the model on the same tokens, and decodes greedily, so they stay in step.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    ids = model.generate(**prompt, max_new_tokens=arguments.max_new_tokens, do_sample=False)
    if rank == 0:
        print("answer:", tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
