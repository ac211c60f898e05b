"""Small models of transformers and diffusers, built from configs."""

import torch
import transformers

WORDS, PAD = 64, 1


def language_model(family="llama", head="ForCausalLM", attention="sdpa", **changes):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "vocab_size": WORDS, "initializer_range": 0.2}
    shape |= {"pad_token_id": PAD, "bos_token_id": 2, "eos_token_id": 3}
    if family in ("bert", "roberta", "electra"):
        shape |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    elif family == "gpt2":
        shape |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        shape |= {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, **shape | changes)
    torch.manual_seed(0)
    builder = getattr(transformers, f"AutoModel{head}")
    return builder.from_config(config, attn_implementation=attention).train()


def padded(lengths=(9, 3, 12, 1), side="right", device="cpu", seed=0):
    """As a collator makes it."""
    columns, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (columns if side == "right" else columns.flip(0)) < lengths
    words = torch.randint(4, WORDS, mask.shape, generator=torch.Generator().manual_seed(seed))
    batch = {
        "input_ids": words.where(mask, PAD),
        "attention_mask": mask.long(),
        "labels": words.where(mask, -100),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def gradients(model, batch):
    model.zero_grad()
    outputs = model(**batch)
    outputs.loss.backward()
    return outputs, {name: weight.grad for name, weight in model.named_parameters()}
