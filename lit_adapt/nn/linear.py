"""Linear layers with few operator calls: one matrix product for several layers, and one cast per update.

Under autocast, each `nn.Linear` casts its input, weight and bias, and the backward pass casts the three
gradients back. Here, layers that read the same input share one concatenated copy of their parameters in the
compute dtype, and a `WeightCache` refreshes all such copies in one call. The parameters themselves, and so
the saved model and the optimizer's state, are unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lit_adapt.nn.kernels import onednn


class _Operands(NamedTuple):
    """The values that a linear layer computes with. They have no gradient."""

    weight: Tensor  # (outputs, inputs)
    transposed_weight: Tensor
    bias: Tensor | None
    output_sizes: tuple[int, ...]
    """The output size of each layer that is concatenated in `weight`."""


class _Linear(torch.autograd.Function):
    """`rows @ operands.transposed_weight + operands.bias`, with gradients for `parameters`.

    Those are each layer's weight and then each layer's bias. With `is_transposed`, the one weight is stored
    as (inputs, outputs).
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, operands: _Operands, is_transposed: bool, *parameters: Tensor
    ) -> Tensor:
        rows = rows.to(operands.weight.dtype)
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[3:]) else None)
        ctx.operands = operands
        ctx.is_transposed = is_transposed
        ctx.parameter_dtype = parameters[0].dtype
        return onednn.matmul(rows, operands.transposed_weight, operands.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        weight, _, bias, output_sizes = ctx.operands
        rows_gradient = onednn.matmul(gradient, weight) if ctx.needs_input_grad[0] else None
        if rows is None:
            return rows_gradient, *[None] * (len(ctx.needs_input_grad) - 1)
        # The gradient has the weight's memory layout, so that autograd does not copy it.
        weight_gradient = (
            onednn.matmul(rows.T, gradient) if ctx.is_transposed else onednn.matmul(gradient.T, rows)
        )
        gradients = [weight_gradient.to(ctx.parameter_dtype)]
        if bias is not None:
            gradients.append(gradient.sum(dim=0, dtype=ctx.parameter_dtype))
        if len(output_sizes) > 1:
            gradients = [chunk for fused in gradients for chunk in fused.split(output_sizes)]
        return rows_gradient, None, None, *gradients


class WeightCache:
    """One model's concatenated and cast parameters, which are reused until the optimizer's next step."""

    def __init__(self) -> None:
        self._operands: dict[tuple[nn.Module, torch.dtype], _Operands] = {}
        self._copies: list[Tensor] = []
        self._parameters: list[Tensor] = []

    def __reduce__(self) -> tuple:
        return WeightCache, ()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Refresh the copies, and let `apply_linear` use them. The parameters must not change meanwhile."""
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._parameters)
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)

    def get_operands(self, layers: Sequence[Any], dtype: torch.dtype) -> _Operands:
        """Return the parameters of `layers`, concatenated in `dtype`."""
        key = layers[0], dtype
        if key not in self._operands:
            output_sizes = tuple(layer.out_features for layer in layers)
            weight = self._concatenate_parameters([layer.weight for layer in layers], dtype)
            has_bias = layers[0].bias is not None
            bias = self._concatenate_parameters([layer.bias for layer in layers], dtype) if has_bias else None
            self._operands[key] = _Operands(weight, weight.T, bias, output_sizes)
        return self._operands[key]

    def _concatenate_parameters(self, parameters: list[Tensor], dtype: torch.dtype) -> Tensor:
        if len(parameters) == 1 and parameters[0].dtype == dtype:
            return parameters[0].detach()
        fused = torch.cat([parameter.detach().to(dtype) for parameter in parameters])
        self._copies += fused.split([len(parameter) for parameter in parameters])
        self._parameters += parameters
        return fused


_active_cache: ContextVar[WeightCache | None] = ContextVar("weight_cache", default=None)


def _is_unhooked_linear(layer: Any) -> bool:
    """Return whether calling `layer` is only `F.linear`: it is no LoRA layer, and has no hook."""
    return type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)


def apply_linear(rows: Tensor, *layers: Any) -> Tensor:
    """Return the outputs of `layers` for `rows` (tokens, inputs), concatenated along the last dimension."""
    has_biases = {getattr(layer, "bias", None) is not None for layer in layers}
    is_supported = all(map(_is_unhooked_linear, layers)) and len(has_biases) == 1
    if torch.compiler.is_compiling() or not (is_supported and torch.is_grad_enabled()):
        return layers[0](rows) if len(layers) == 1 else torch.cat([layer(rows) for layer in layers], dim=-1)
    parameters = [layer.weight for layer in layers] + [layer.bias for layer in layers if True in has_biases]
    device_type = rows.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else parameters[0].dtype
    operands = (_active_cache.get() or WeightCache()).get_operands(layers, dtype)
    return _Linear.apply(rows, operands, False, *parameters)


def find_projections(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers inside the transformer layers of `model`, by name."""
    stack_prefixes = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    )
    return {
        name: module
        for name, module in model.named_modules()
        if name.startswith(stack_prefixes) and isinstance(module, nn.Linear | Conv1D)
    }


def cast_frozen_projections(model: nn.Module, dtype: torch.dtype) -> None:
    """Store the frozen projections of `model` in `dtype`, to which autocast would cast them at each use."""
    for layer in find_projections(model).values():
        if not any(parameter.requires_grad for parameter in layer.parameters()):
            layer.to(dtype)


def _apply_onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    matrix = weight.detach().T if is_transposed else weight.detach()
    operands = _Operands(matrix, matrix.T, None if bias is None else bias.detach(), (len(matrix),))
    return _Linear.apply(rows, operands, is_transposed, weight, *([] if bias is None else [bias]))


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and onednn.should_use_onednn(args[0], args[1].T):
            rows = _apply_onednn_linear(args[0].flatten(0, -2), args[1], (*args, None)[2], False)
            return rows.unflatten(0, args[0].shape[:-1])
        if (
            function is torch.addmm
            and not kwargs
            and args[0].ndim == 1
            and onednn.should_use_onednn(*args[1:])
        ):
            return _apply_onednn_linear(args[1], args[2], args[0], True)  # GPT-2's layers
        return function(*args, **kwargs or {})


@contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """Route any model's float32 linear layers through `matmul`, on processors where that is faster."""
    is_disabled = torch.is_autocast_enabled("cpu") or torch.cuda.is_initialized()
    with _OneDnnMode() if onednn.prefers_onednn() and not is_disabled else nullcontext():
        yield
