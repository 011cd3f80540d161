"""The check of a device that a user names."""

import torch

from attnfast.support.errors import InputError


def usable_device(device: str | torch.device) -> torch.device:
    """Return `device` once it has been seen to hold a tensor."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"device {str(device)!r} cannot be used: {reason}") from None
    return torch.device(device)
