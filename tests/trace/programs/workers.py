"""Loads its data in two worker processes, started in the way that the command line names."""

import sys

import torch


class Tiles(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((3,), float(index)).cos()


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Tiles(), num_workers=2, multiprocessing_context=sys.argv[1])
    print(sum(batch.sin().sum().item() for batch in loader))
