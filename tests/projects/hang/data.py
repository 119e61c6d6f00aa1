"""Turn a text file into batches of character windows."""

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Vocabulary:
    def __init__(self, text):
        self.chars = sorted(set(text))
        self.index = {char: i for i, char in enumerate(self.chars)}

    def __len__(self):
        return len(self.chars)

    def encode(self, text):
        return torch.tensor([self.index[char] for char in text], dtype=torch.long)

    def decode(self, tokens):
        return "".join(self.chars[i] for i in tokens.tolist())


class WindowDataset(Dataset):
    """Each item is a window of tokens, and the same window shifted by one."""

    def __init__(self, tokens, block_size, stride):
        self.tokens = tokens
        self.block_size = block_size
        self.stride = stride

    def __len__(self):
        return (len(self.tokens) - self.block_size - 1) // self.stride + 1

    def __getitem__(self, index):
        start = index * self.stride
        window = self.tokens[start : start + self.block_size + 1]
        return window[:-1], window[1:]


def build_loaders(path, block_size, batch_size, val_fraction=0.15):
    with open(path, encoding="utf-8") as f:
        text = f.read()
    vocab = Vocabulary(text)
    tokens = vocab.encode(text)
    split = int(len(tokens) * (1 - val_fraction))
    train_set = WindowDataset(tokens[:split], block_size, stride=4)
    val_set = WindowDataset(tokens[split:], block_size, stride=block_size)
    train_loader = DataLoader(train_set, batch_size, sampler=DistributedSampler(train_set), drop_last=True)
    val_loader = DataLoader(val_set, batch_size, sampler=DistributedSampler(val_set, shuffle=False))
    return train_loader, val_loader, vocab
