"""A training loop under Accelerate."""

import torch
from accelerate import Accelerator
from common import BATCH, DEVICE, RATE, STEPS, loss_of, make_model, make_rows, report

accelerator = Accelerator(cpu=DEVICE == "cpu")
model = make_model()
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=RATE),
    torch.utils.data.DataLoader(make_rows(0, 2 * BATCH * STEPS), BATCH),
)
losses = []
for rows in loader:
    loss = loss_of(model(rows), rows)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()).mean())
accelerator.wait_for_everyone()
report(losses, model.parameters())
accelerator.end_training()
