"""A mixture of experts on 4 ranks, each of which holds one. Tokens travel by all-to-all.

The router is data-parallel. Its choices make the splits uneven, and with few tokens some are empty.
"""

import torch
import torch.distributed as dist
from common import RATE, STEPS, WIDTH, join, loss_of, make_model, make_rows, report
from torch.distributed._functional_collectives import all_to_all_single_autograd

TOKENS = (512, 3)  # In the two batches of a step.

device = join(bind=True)
rank, size = dist.get_rank(), dist.get_world_size()
expert = make_model(blocks=size)[rank].to(device)
router = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, size).to(device))


def mixture(rows):
    gates, chosen = router(rows).softmax(-1).max(-1)
    order = chosen.argsort(stable=True)
    counts = chosen.bincount(minlength=size)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = counts.tolist(), arriving.tolist()
    tokens = all_to_all_single_autograd(rows[order], received, sent, dist.group.WORLD)
    answers = all_to_all_single_autograd(expert(tokens), sent, received, dist.group.WORLD)
    return answers[order.argsort()] * gates[:, None]


weights = [*expert.parameters(), *router.parameters()]
optimizer = torch.optim.SGD(weights, lr=RATE)
losses = []
for step in range(STEPS):
    for count in TOKENS:
        # As below another layer, so that gradients go back through both exchanges.
        rows = make_rows(size * step + rank, count).to(device).requires_grad_()
        loss = loss_of(mixture(rows), rows.detach())
        loss.backward()
        if count == TOKENS[0]:
            losses.append(loss.detach())
    optimizer.step()
    optimizer.zero_grad()
report(losses, [*weights, rows.grad])
dist.destroy_process_group()
