"""Trains a small network with Lightning, and knows nothing of Hetra. FOLDER gets the weights."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
        self.network = torch.nn.Sequential(*layers)

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


lightning.seed_everything(0)
x, model = torch.randn(128, 8), Regression()
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, num_workers=1)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=sys.argv[1]
)
trainer.fit(model, loader)
if trainer.is_global_zero:
    torch.save(model.state_dict(), f"{sys.argv[1]}/weights.pt")
