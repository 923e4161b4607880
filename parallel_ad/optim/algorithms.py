"""The update rules. An output may be an input too, so each is written after its last use."""

import math

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.kernels.elementwise import adam
from parallel_ad.optim.groups import Params, Settings
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.optim.rows import RowAlgorithm, RowRule
from parallel_ad.optim.tiles import Rule

_SGD, _ADAM = 1, 2  # As in native/python/updates.c.


def _add_scaled(base: Array, scale: float, term: Array, out: Array) -> Array:
    """`base + scale * term`, with no temporary."""
    np.multiply(term, scale, out)
    out += base
    return out


def _widening_halves(rule: Rule) -> Rule:
    """Runs a rule on float16 in float32, since `eps` and the squares of gradients do not fit."""

    def widened(*arrays: Array) -> None:
        if arrays[1].itemsize > 2:
            return rule(*arrays)
        count = len(arrays) // 2 + 1
        grad, weight = (array.astype(np.float32) for array in arrays[:2])
        new_weight = np.empty(weight.shape, np.float32)
        rule(grad, weight, *arrays[2:count], new_weight, *arrays[count + 1 :])
        arrays[count][...] = new_weight

    return widened


def _refuse_decay(owner: str, settings: Settings) -> None:
    if settings["weight_decay"]:
        raise ValueError(
            f"{owner} cannot take a sparse gradient with weight_decay, which moves every row. Put "
            "the table in a group with weight_decay=0, or make it with sparse=False."
        )


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (dampening or not momentum):
            raise ValueError("SGD: nesterov needs a momentum above 0 and no dampening.")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        return ("momentum_buffer",) if settings["momentum"] else ()

    def _rule(self, settings: Settings, count: int) -> Rule:
        lr, momentum, decay = settings["lr"], settings["momentum"], settings["weight_decay"]
        dampening, nesterov = settings["dampening"] if count > 1 else 0, settings["nesterov"]

        def plain(grad: Array, weight: Array, new_weight: Array) -> None:
            _add_scaled(weight, -lr, grad + decay * weight if decay else grad, new_weight)

        def with_momentum(
            grad: Array, weight: Array, velocity: Array, new_weight: Array, new_velocity: Array
        ) -> None:
            grad = grad + decay * weight if decay else grad
            push = (1 - dampening) * grad if dampening else grad
            direction = _add_scaled(push, momentum, velocity, new_velocity)
            if nesterov:
                direction = grad + momentum * new_velocity
            _add_scaled(weight, -lr, direction, new_weight)

        return _widening_halves(with_momentum if momentum else plain)

    def _native_rule(self, settings: Settings, count: int) -> tuple[object, ...]:
        push = 1 - settings["dampening"] if count > 1 else 1
        scalars = -settings["lr"], settings["momentum"], push, bool(settings["nesterov"])
        return _SGD, settings["weight_decay"], scalars

    def _row_rule(self, settings: Settings, count: int) -> RowRule | None:
        _refuse_decay("SGD", settings)
        return None if settings["momentum"] else RowRule(RowAlgorithm.SGD, settings["lr"])


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far (Duchi et al., 2011)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        return ("sum",)

    def _start(self, settings: Settings) -> float:
        return float(settings["initial_accumulator_value"])

    def _step_size(self, settings: Settings, count: int) -> float:
        return float(settings["lr"] / (1 + (count - 1) * settings["lr_decay"]))

    def _rule(self, settings: Settings, count: int) -> Rule:
        step_size = self._step_size(settings, count)
        decay, eps = settings["weight_decay"], settings["eps"]

        def rule(
            grad: Array, weight: Array, squares: Array, new_weight: Array, new_squares: Array
        ) -> None:
            grad = grad + decay * weight if decay else grad
            root = np.sqrt(np.add(squares, grad * grad, out=new_squares))
            _add_scaled(weight, -step_size, grad / (root + eps), new_weight)

        return _widening_halves(rule)

    def _row_rule(self, settings: Settings, count: int) -> RowRule:
        _refuse_decay("Adagrad", settings)
        return RowRule(RowAlgorithm.ADAGRAD, self._step_size(settings, count), settings["eps"])


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
        )

    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if settings["amsgrad"] else 2]

    def _decay_and_scalars(self, settings: Settings, count: int) -> tuple[float, tuple[float, ...]]:
        """The weight decay that is added to the gradient, and the scalars of the Adam kernel."""
        lr, (beta1, beta2), eps = settings["lr"], settings["betas"], settings["eps"]
        # PyTorch's Adam has this setting, so a group or a state may bring it.
        decoupled = self._decoupled or settings.get("decoupled_weight_decay")
        decay = 0.0 if decoupled else settings["weight_decay"]
        keep = 1 - lr * settings["weight_decay"] if decoupled else 1.0
        step_size, root_scale = lr / (1 - beta1**count), 1 / math.sqrt(1 - beta2**count)
        return decay, (1 - beta1, 1 - beta2, step_size, root_scale, eps, keep)

    def _native_rule(self, settings: Settings, count: int) -> tuple[object, ...] | None:
        if settings["amsgrad"]:
            return None
        return _ADAM, *self._decay_and_scalars(settings, count), adam.ufunc

    def _rule(self, settings: Settings, count: int) -> Rule:
        decay, scalars = self._decay_and_scalars(settings, count)
        *_, step_size, root_scale, eps, keep = scalars
        # Converting the scalars costs more than a small update, so it is done once a step.
        typed: dict[DType, list[Array]] = {}

        def plain(grad: Array, weight: Array, mean: Array, square: Array, *new: Array) -> None:
            grad = grad + decay * weight if decay else grad
            if adam.ufunc is None or (dtype := weight.dtype).char not in "fd":
                adam(weight, grad, mean, square, *scalars, out=new)
                return
            if dtype not in typed:
                typed[dtype] = [np.array(scalar, dtype) for scalar in scalars]
            adam.ufunc(weight, grad, mean, square, *typed[dtype], *new)

        def amsgrad(
            grad: Array, weight: Array, mean: Array, square: Array, peak: Array, *new: Array
        ) -> None:
            new_weight, new_mean, new_square, new_peak = new
            plain(grad, weight, mean, square, new_weight, new_mean, new_square)
            root = np.sqrt(np.maximum(peak, new_square, out=new_peak))
            _add_scaled(keep * weight, -step_size, new_mean / (root * root_scale + eps), new_weight)

        return _widening_halves(amsgrad if settings["amsgrad"] else plain)


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)


class SparseAdam(Optimizer):
    """Adam for sparse gradients. Rows that a step does not touch keep their running averages."""

    _takes_dense = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _rule(self, settings: Settings, count: int) -> Rule:
        _, step_size, eps, *rates = self._row_rule(settings, count)

        def rule(grad: Array, weight: Array, mean: Array, square: Array, *new: Array) -> None:
            adam(weight, grad, mean, square, *rates, step_size, 1.0, eps, 1.0, out=new)

        return _widening_halves(rule)

    def _row_rule(self, settings: Settings, count: int) -> RowRule:
        beta1, beta2 = settings["betas"]
        step_size = settings["lr"] * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        return RowRule(RowAlgorithm.ADAM, step_size, settings["eps"], 1 - beta1, 1 - beta2)


class RMSprop(Optimizer):
    """Divides each gradient by a running root mean square, or if `centered` by its deviation."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        mean = ("grad_avg",) if settings["centered"] else ()
        return ("square_avg", *mean, *(("momentum_buffer",) if settings["momentum"] else ()))

    def _rule(self, settings: Settings, count: int) -> Rule:
        lr, alpha, eps = settings["lr"], settings["alpha"], settings["eps"]
        decay, momentum = settings["weight_decay"], settings["momentum"]
        centered, kept = settings["centered"], len(self._buffers(settings))

        def rule(grad: Array, weight: Array, *arrays: Array) -> None:
            old, new_weight, new = arrays[:kept], arrays[kept], arrays[kept + 1 :]
            grad = grad + decay * weight if decay else grad
            square = _add_scaled((1 - alpha) * grad * grad, alpha, old[0], new[0])
            if centered:
                mean = np.add(old[1], (1 - alpha) * (grad - old[1]), out=new[1])
                # A variance below the rounding of its terms is noise, and may even be negative.
                square = np.maximum(square - mean * mean, np.finfo(square.dtype).eps * square)
            direction = grad / (np.sqrt(square) + eps)
            if momentum:
                direction = _add_scaled(direction, momentum, old[-1], new[-1])
            _add_scaled(weight, -lr, direction, new_weight)

        return _widening_halves(rule)
