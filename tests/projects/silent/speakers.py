"""Synthetic speaker data, and the metric for speaker verification."""

import torch
from config import Config
from torch.utils.data import Dataset


class SpeakerClips(Dataset):
    """Each speaker has a spectral envelope, and each clip is a noisy spectrogram with that envelope."""

    def __init__(self, cfg: Config, split: str):
        self.augment = split == "train"
        generator = torch.Generator().manual_seed(cfg.seed + (0 if self.augment else 1000))
        clips = cfg.clips_per_speaker if self.augment else 4
        envelopes = torch.randn(cfg.num_speakers, cfg.num_bands, 1, generator=generator)
        self.labels = torch.arange(cfg.num_speakers).repeat_interleave(clips)
        noise = torch.randn(len(self.labels), cfg.num_bands, cfg.num_frames, generator=generator)
        self.features = envelopes[self.labels] + cfg.noise * noise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int):
        clip = self.features[index]
        if self.augment:
            clip = mask_frames(clip)
        return clip, self.labels[index]


def mask_frames(clip: torch.Tensor, width: int = 4) -> torch.Tensor:
    start = int(torch.randint(clip.size(1) - width, ()))
    clip = clip.clone()
    clip[:, start : start + width] = 0
    return clip


def equal_error_rate(embeddings: torch.Tensor, labels: torch.Tensor) -> float:
    """Score every pair of clips, and find where false accepts are as common as false rejects."""
    first, second = torch.triu_indices(len(labels), len(labels), offset=1)
    scores = (embeddings[first] * embeddings[second]).sum(dim=1)
    same = (labels[first] == labels[second])[scores.argsort(descending=True)].float()
    false_accepts = (1 - same).cumsum(0) / (1 - same).sum()
    false_rejects = 1 - same.cumsum(0) / same.sum()
    best = (false_accepts - false_rejects).abs().argmin()
    return float(false_accepts[best] + false_rejects[best]) / 2
