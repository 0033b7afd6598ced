"""Train TodyNet's drop-in `GNNStack` under Lightning, on the data set that ships in the package.

pip install lightning
python examples/todynet_under_lightning.py
"""

import lightning
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from klink_fast.data import Dataset, demo_data
from klink_fast.dropin import GNNStack


class Classifier(lightning.LightningModule):
    def __init__(self, sensors: int, length: int, classes: int, width: int) -> None:
        super().__init__()
        # The authors' class and arguments: only the import differs.
        self.network = GNNStack(
            gnn_model_type="dyGIN2d",
            num_layers=3,
            groups=4,
            pool_ratio=0.2,
            kern_size=[9, 5, 3],
            in_dim=width,
            hidden_dim=2 * width,
            out_dim=4 * width,
            seq_len=length,
            num_nodes=sensors,
            num_classes=classes,
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        return cross_entropy(self.network(x), y)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        x, y = batch
        self.log("accuracy", (self.network(x).argmax(1) == y).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def batches(data: Dataset, classes: np.ndarray, shuffle: bool) -> DataLoader:
    x = torch.tensor(data.X)[:, None]  # GNNStack takes (cases, 1, sensors, time).
    y = torch.tensor(classes.searchsorted(data.y))
    return DataLoader(TensorDataset(x, y), batch_size=16, shuffle=shuffle)


def main(epochs: int = 20, width: int = 32) -> float:
    """Train, and return the test accuracy of the last epoch's weights."""
    torch.manual_seed(0)
    train, test = demo_data()
    classes = np.unique(train.y)
    model = Classifier(*train.X.shape[1:], len(classes), width)
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, batches(train, classes, shuffle=True))
    return trainer.test(model, batches(test, classes, shuffle=False))[0]["accuracy"]


if __name__ == "__main__":
    main()
