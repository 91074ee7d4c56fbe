"""Trains a small Llama with transformers' Trainer, stops at a checkpoint, resumes, and saves the weights.

The arguments are `cpu` or `npu`, the folder, and perhaps `fsdp`. All ranks together see 8 rows in each step.
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

device, folder, *more = sys.argv[1:]
rows = torch.randint(96, (64, 16), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row} for row in rows]


class StopHalfway(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


def new_trainer(callbacks):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    arguments = TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=6,
        save_steps=3,
        logging_steps=2,
        eval_strategy="steps",
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
        gradient_accumulation_steps=2,
        report_to=[],
        disable_tqdm=True,
        **({"fsdp": True} if more else {}),
    )
    assert arguments.device.type == device
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=data, eval_dataset=data[:8], callbacks=callbacks)


new_trainer([StopHalfway]).train()
trainer = new_trainer([])
trainer.train(resume_from_checkpoint=True)
assert trainer.state.global_step == 6
trainer.save_model(f"{folder}/final")
