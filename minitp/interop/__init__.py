"""minitp beside the rest of PyTorch: a model of your own, torch.compile, optimisers, PEFT and transformers."""

from . import lora, optimisers

lora.install()
optimisers.install()
