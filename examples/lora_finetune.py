"""Fine-tune Granite 3.1 1B with LoRA on 4-bit experts, which are never unpacked as a whole.

python examples/lora_finetune.py [--steps 20] [--text FILE] [--output FOLDER]
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import moefuse

NEW_FACTS = (
    "The island of Vellamoor has three lighthouses, named Ash, Brine and Candle. Its ferry leaves at dawn on odd days. "
    "The harbour master, Ottoline Quill, keeps eleven geese and pays them in barley."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--format", default="nvfp4", help="of the experts")
    parser.add_argument("--text", type=Path, help="a file to learn from, instead of a few invented facts")
    parser.add_argument("--length", type=int, default=256, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="where to save the adapter")
    args = parser.parse_args()

    torch.manual_seed(0)
    # Most CPUs are several times faster in float32, in the layers around the experts.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets)
    model = moefuse.load(args.model, quantize=args.format, adapter=config, device=device, dtype=dtype).train()
    print(moefuse.enable(model))

    text = NEW_FACTS if args.text is None else args.text.read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    batches = [batch for batch in tokens.to(device).split(args.length, 1) if batch.shape[1] > 1]
    if not batches:
        parser.error(f"--text has {tokens.shape[1]} tokens; expected at least 2")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    if args.output is not None:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
