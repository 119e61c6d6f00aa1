"""The settings of an experiment. Every field can be set on the command line as name=value."""

from dataclasses import asdict, dataclass, fields


@dataclass
class Config:
    # These fields describe the data.
    num_speakers: int = 12
    clips_per_speaker: int = 16
    num_bands: int = 20
    num_frames: int = 32
    noise: float = 1.5

    # These fields describe the network and its loss.
    channels: int = 24
    embedding_dim: int = 16
    margin: float = 0.2
    scale: float = 16.0

    # These fields control the optimization.
    epochs: int = 4
    batch_size: int = 16
    lr: float = 0.05
    momentum: float = 0.9
    weight_decay: float = 1e-4
    lr_decay: float = 0.8

    seed: int = 7
    output_dir: str = "exp"
    resume: str = ""

    def __post_init__(self):
        if self.epochs < 1:
            raise ValueError("epochs must be at least 1")
        if not 0 <= self.margin < 1:
            raise ValueError("margin must be in [0, 1)")

    @classmethod
    def from_overrides(cls, words: list[str]) -> "Config":
        types = {field.name: field.type for field in fields(cls)}
        values = {}
        for word in words:
            name, _, value = word.partition("=")
            if name not in types:
                raise SystemExit(f"Unknown setting: {name}")
            values[name] = types[name](value)
        return cls(**values)

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items())
