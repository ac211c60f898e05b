"""Transformers' Trainer on a small GPT-2, with evaluation and a checkpoint."""

import torch
from common import BATCH, DEVICE, FOLDER, STEPS, report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
config = GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=2, **no_dropout)
model = GPT2LMHeadModel(config)
texts = [{"input_ids": row, "labels": row} for row in torch.randint(16, (2 * BATCH * STEPS, 32))]
arguments = TrainingArguments(
    output_dir=FOLDER / "output",
    use_cpu=DEVICE == "cpu",
    ddp_backend="gloo" if DEVICE == "cpu" else "nccl",
    per_device_train_batch_size=BATCH,
    max_steps=STEPS,
    optim="sgd",
    learning_rate=0.5,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:20])
trainer.train()
history = trainer.state.log_history
losses = [entry[key] for key in ("loss", "eval_loss") for entry in history if key in entry]
report(losses, model.parameters())
