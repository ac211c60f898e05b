"""A job that knows nothing of ACCL. It prints what it saw, as JSON."""

import json
import sys

import torch

from tiny_transformers import language_model, padded

device, seen = sys.argv[1], {"losses": [], "tokens": []}
model = language_model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
head = model.lm_head.forward
model.lm_head.forward = lambda x: seen["tokens"].append(x.shape[:2].numel()) or head(x)
for step in range(3):
    loss = model(**padded(device=device, seed=step)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seen["losses"].append(loss.item())
seen["fused"] = optimizer.param_groups[0]["fused"]
seen["types"] = sorted({str(weight.dtype) for weight in model.parameters()})
seen["loaded"] = "accl.train" in sys.modules
print(json.dumps(seen))
