"""Trains a tiny Llama with Trainer, and knows nothing of Hetra. FOLDER gets the weights."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    learning_rate=1e-2,
    eval_strategy="epoch",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:10])
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), f"{sys.argv[1]}/weights.pt")
