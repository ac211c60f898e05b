"""Lightning's Trainer with its DDP strategy, which starts the second rank if nothing else has."""

import os

import lightning
import torch
from common import BATCH, DEVICE, FOLDER, RATE, STEPS, loss_of, make_model, make_rows, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()
        self.losses = []

    def training_step(self, rows):
        loss = loss_of(self.model(rows), rows)
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.all_gather(loss.detach()).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


devices = int(os.environ.get("LOCAL_WORLD_SIZE", 2))
trainer = lightning.Trainer(
    accelerator=DEVICE,
    strategy="ddp",
    devices=devices,
    num_nodes=2 // devices,
    max_epochs=1,
    default_root_dir=FOLDER,
    logger=False,
    enable_progress_bar=False,
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader(make_rows(0, 2 * BATCH * STEPS), BATCH))
report(module.losses, module.parameters())
trainer.strategy.barrier()
