"""Fine-tunes distilgpt2 with LoRA under accelerate. Arguments: `cpu` or `npu`, and the folder."""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

device, folder = sys.argv[1:]
accelerator = Accelerator(
    cpu=device == "cpu", gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(split_batches=True)
)
assert accelerator.device.type == device
torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
model = get_peft_model(base, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-3, eps=1e-4)
loader = torch.utils.data.DataLoader(torch.randint(50000, (8, 12)), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for ids in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(ids, labels=ids).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state(f"{folder}/state")
accelerator.wait_for_everyone()
accelerator.load_state(f"{folder}/state")
accelerator.unwrap_model(model).save_pretrained(f"{folder}/final", is_main_process=accelerator.is_main_process)
accelerator.end_training()
