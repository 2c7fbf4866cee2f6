"""Which kind of forward pass a lookup is in: one that trains, one that activation checkpointing repeats, or a trace."""

import inspect
from typing import NoReturn

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import BackwardCFunction

from lastseen_core.errors import InvalidInput


def is_repeated() -> bool:
    """Whether this forward pass runs inside a backward one, so that its lookups have been made before."""
    return torch._C._current_graph_task_id() != -1


def will_get_gradients() -> bool:
    """Whether gradients are on, or are off only until reentrant checkpointing repeats this pass."""
    if torch.is_grad_enabled():
        return True
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # `no_grad` leaves forward mode on
        return False
    # This is the forward of an autograd function. Only its context knows whether it has a place in a graph.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            context = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(context, BackwardCFunction) and context.next_functions:
                return True
    return False


def check_untraced(ids: object) -> None:
    """A trace cannot see the id map, and would keep the example's rows for every input."""
    if torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    ):
        refuse_tracing()
    if torch._C._are_functorch_transforms_active():
        raise InvalidInput(
            "ids cannot be looked up inside torch.func's grad or vmap; find module.rows(ids) outside it, "
            "and index the weight with those"
        )
    if type(ids) is not torch.Tensor:
        if isinstance(ids, fx.Proxy) or is_fake(ids):
            refuse_tracing()
        if getattr(ids, "is_nested", False):
            raise InvalidInput("input is a nested tensor; pass its values() and, to a bag, its offsets()")


def refuse_tracing() -> NoReturn:
    raise InvalidInput(
        "a lastseen module keeps its id map outside torch, so it cannot be traced, scripted or exported; "
        "do that to the copy that lastseen.freeze(model) returns"
    )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_uncaptured(device: torch.device) -> None:
    """A CUDA graph would replay the example's rows for every input."""
    if is_capturing(device):
        raise InvalidInput(
            "a lastseen module finds rows on the host, so a CUDA graph cannot capture it; "
            "capture the rest of the model, or the copy that lastseen.freeze(model) returns"
        )
