"""What a PyTorch user would compile for tensors on a GPU. Sums are float32, as xent's are."""

import torch

compiled = torch.compile(dynamic=False)


@compiled
def softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.softmax(-1)


@compiled
def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")


@compiled
def loss_and_gradient(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    at_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return -log_p.gather(1, labels[:, None]), (log_p.exp() - at_label.float()).to(logits.dtype)


@compiled
def kl(reference: torch.Tensor, candidate: torch.Tensor) -> torch.Tensor:
    log_p, log_q = (logits.log_softmax(-1, dtype=torch.float32) for logits in (reference, candidate))
    return (log_p.exp() * (log_p - log_q)).sum(-1)
