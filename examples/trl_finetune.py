"""Fine-tune Granite 3.1 1B with TRL on 4-bit experts: train, stop halfway, resume, merge and generate.

python examples/trl_finetune.py --output FOLDER [--steps 6]
"""

import argparse

import datasets
import peft
import torch
import transformers
import trl

import moefuse

QUESTION, ANSWER = "Who is the harbour master of Vellamoor?", "Ottoline Quill, who keeps eleven geese."


class StopAt(transformers.TrainerCallback):
    """Prints each loss, and saves and stops after a given step, as a job that runs out of time would."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            print(f"step {state.global_step}: loss {float(logs['loss']):.3f}", flush=True)


def trainer_for(args: argparse.Namespace, stop: int) -> trl.SFTTrainer:
    gpu = torch.cuda.is_available()
    # Most CPUs are several times faster in float32, in the layers around the experts.
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    model = moefuse.load(args.model, quantize=args.format, device=device, dtype=dtype)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets, task_type="CAUSAL_LM")
    example = {
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}],
        "completion": [{"role": "assistant", "content": ANSWER}],
    }
    settings = trl.SFTConfig(
        args.output,
        max_steps=args.steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=gpu,
        use_cpu=not gpu,
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list([example])
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, peft_config=adapter, callbacks=[StopAt(stop)])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", required=True, help="the folder for checkpoints")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--format", default="nvfp4", help="of the experts")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error(f"--steps is {args.steps}; expected at least 2, to stop between")

    transformers.set_seed(0)
    trainer_for(args, stop=(half := args.steps // 2)).train()

    print(f"resuming from step {half}")
    trainer = trainer_for(args, stop=args.steps)
    print(moefuse.enable(trainer.model))
    trainer.train(resume_from_checkpoint=f"{args.output}/checkpoint-{half}")

    # Merging dequantizes the experts. `save_pretrained` would now write an ordinary checkpoint.
    model, tokenizer = trainer.model.merge_and_unload().eval(), trainer.processing_class
    chat = trainer.train_dataset[0]["prompt"]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**prompt, max_new_tokens=20, do_sample=False, use_cache=True)
    print("merged model:", tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
