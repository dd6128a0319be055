"""Each DataLoader worker makes one NaN, which it hides again."""

import sys

import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([-1.0, index]).sqrt().nan_to_num()  # @item


if __name__ == "__main__":
    loader = DataLoader(Rows(), num_workers=1, multiprocessing_context=sys.argv[1])
    for _ in range(int(sys.argv[2])):
        print("sum", sum(batch.sum().item() for batch in loader))
