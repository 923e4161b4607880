"""What a step and its caller may do, as templates.

A step has the arguments `x` and `y`. Its statements work on `h`, three float64 numbers of about
size 1, and may add results to the list `out`. `h` is an array or a Tensor, and no statement may
depend on which, since `jit` and `vmap` return a Tensor that has no graph as an array.

| In a template | Stands for |
|---|---|
| `$c`, `$i`, `$far`, `$vector` | A new factor, index below 3, index into a large array, or array |
| `$t`, `$rare` | A threshold that `h` often or seldom passes. No value comes near it by design. |
| `$float`, `$param` and the other KINDS | A variable of that kind, however it is held |
| `$float <- value` | An assignment to it |
| `$kept` | A new array made from `h`, with no graph |
| `$n` | A number that makes a name unique |
| `$block`, `$body`, `$rule` | Statements: in line, as a function's body, or to differentiate |
| `$failure` | One of FAILURES |
| `$declarations` | The `global` and `nonlocal` lines that a function needs to assign variables |
"""

# These change nothing outside the step, and read no value of an array that it computes.
READS = {
    "arithmetic": "h = np.tanh(h) * $c + y",
    "float": "h = h * $float",
    "float in Python": "h = h * math.cos($float) + $float**2",
    "float compared": "h = h * $c if $float > 0.9037 else h - $c",
    "type of a number": "h = h + (type($float) is float) + len(repr($zero)) / 9",
    "sign of zero": "h = h * math.copysign($c, $zero)",
    "int": "h = h + $int / 4",
    "int as an index": "h = h - h[$int] * $c",
    "int as a bound": "h = h + np.tile(h, 2)[$int : $int + 3] * $c",
    "int as a shape": "h = h + h[: $int + 1].mean()",
    "int as a setting": "h = np.roll(h, $int)",
    "flag": "h = h * $c if $flag else np.cos(h)",
    "getattr by a word": "h = getattr(np, $word)(h)",
    "f-string": 'h = h * float(f"{$float:.5f}") + f"{$word}".count("s") + len(f"{$list}") / 50',
    "match a word": "match $word:\n    case 'sin':\n        h = h * $c",
    "match a dict": "match $dict:\n    case {'b': b}:\n        h = h * b",
    "match a list": "match $list:\n    case [a, b]:\n        h = h * a - b",
    "match an object": "match $object:\n    case Scale(by=by):\n        h = h * by",
    "optional": "h = h if $optional is None else h * $c + $optional",
    "array": "h = h * $c + $array",
    "array's element": "h = h + $array[$i]",
    "array in NumPy": "h = h * np.cos($array) + $array.mean()",
    "array in Python": "h = h + max($array.tolist())",
    "array as a mask": "h = np.where($array > $t, h, $c)",
    "array's view": "h = h * $c - $array[::-1]",
    "indices": "h = h[$indices] * $c",
    "large array": "h = h + $large.sum()",
    "large array in Python": "h = h + float($large.max())",
    "large array as an operand": "h = h + (h[0] * $large).sum()",
    "len": "h = h + len($list) / 4",
    "list": "h = h * $list[0] + sum($list) / 4",
    "list as an operand": "h = h * ($list * 3)[:3]",
    "loop over a list": "for item in $list:\n    h = np.sin(h) * item",
    "dict": "h = h * $dict['a'] + $dict.get('b', 0.0)",
    "order of a dict": "h = h * next(iter($dict.values()))",
    "missing key": "try:\n    h = h * $dict['b']\nexcept KeyError:\n    h = h - $c",
    "set": "h = h + ($i in $set) - len($set) / 4",
    "deque": "h = h * $deque[0] + len($deque) / 4",
    "bytes": "h = h + sum($bytes) / 9",
    "object": "h = $object(h) + getattr($object, 'extra', 0.0)",
    "callable": "h = $callable(h)",
    "function": "h = $function[0](h)",
    "singledispatch": "h = $dispatcher[0](1, h)",
    "nested jit": "h = $compiled[0](h)",
    "event": "h = h * $c if $event.is_set() else h + $c",
    "tensor": "h = h * $c + $tensor",
    "buffer": "h = h * $c - $buffer",
    "learning rate": "h = h + $optimizer.param_groups[0]['lr']",
    "requires_grad": "h = h * $c + $param.requires_grad",
    "training": "h = h * $c + $dropout.training",
    "local view": "h = h * $c\nview$n = h[1:]\nview$n *= $c\nh[0] = view$n[1]",
    "local array refilled": "a$n = $vector\nh = h * a$n\na$n[:] = $c\nh = h + a$n",
    "local objects": "a$n = types.SimpleNamespace(v=[h])\na$n.v.append(h * $c)\nh = sum(a$n.v) / 2",
    "operation that reads state": "h = Weighted.apply(h, table=$dict)",
}

# The same, for programs whose floats are new at every call.
SLIDING = {
    "operand": "h = np.where(h > $float, $float, h / $float)",
    "arithmetic": "h = h * (1 - $float / 3) + round($float, 2) % 0.3071713",
    "NumPy": "h = h * np.exp(-$float) + np.sin($vector * $float)",
    "math": "h = h * math.hypot($float, $c) - math.floor($float + 0.0137)",
    "conditions": "h = h * min($float, 0.9037) + ($float > 0.7037)",
    "division": "h = h + 0.01 / ($float > 0.6037) / $float",
    "converted": "h = h * float($float) + np.array([$float, 0, 1])",
    "exponent": "h = (h * h + 1) ** $float / 3",
    "loop": "h = pad.fori_loop(0, 2, lambda k, v: np.sin(v + k * $float) * $float, h)",
    "branch": "h = pad.cond(h[$i] > $t, lambda v: v * $float, lambda v: v - $float, h)",
    "checkpoint": "h = pad.grad(lambda v: pad.checkpoint(np.multiply)(v * v, $float).sum())(h) / 3",
    "differentiated": "h = h * pad.grad(lambda s: np.sin(s * h).sum())($float * 1.0) / 3",
}

# The same, but not in a function that is differentiated.
PLAIN_READS = {
    "isinstance": "h = h + isinstance(x, np.ndarray) - isinstance($float, float)",
    "identity": "h = h + (x is y)",
    "shape and dtype": "h = h + len(x) / 4 + x.dtype.itemsize / 9",
    "inference": "with pad.no_grad():\n    h = np.tanh($linear(h) * $param)",
    "detach": "h = h * $param.detach()",
    "parameter's data": "h = h * $param.data",
    "gradient of weights": "h = pad.grad(lambda w: np.sin(w * h).sum())($param.data)",
}

# These add to the results, so they are not in bodies.
RESULTS = {
    "more results": "out.append({'half': x * 0.5, 'sum': h.sum(), 'float': $float, 'word': $word})",
    "result of any shape": "out.append(h[h > $t])",
    "live result": "live = np.sin(h * $param).sum()",
    "live result of a layer": "live = np.tanh($linear(h)).sum() * $float",
}

# These change nothing, and depend on values.
BRANCHES = {
    "item": "h = h * math.cos(h.sum().item())",
    "tolist": "h = h + sorted(h.tolist())[1]",
    "conditional": "h = h * $c if h[$i] > $t else h + $c",
    "mask": "h = h + h[h > $t].sum() / 2",
    "length of a mask": "h = h + len(h[h > $t]) / 4",
    "shape from values": "h = h + np.ones(int((h > $t).sum())).sum() / 4",
    "nonzero": "h = h + np.nonzero(h > $t)[0].shape[0] / 4",
    "value as an index": "h = h * [$c, $c, $c, $c][(h > $t).sum()]",
    "array indexed by values": "h = h + $array[(h > $t) * 1]",
    "assignment under a mask": "h = h * $c\nh[h > $t] = $c",
    "while": "while abs(h).max() > 0.3071713:\n    h = h * 0.5",
    "NaN": "if np.isnan(np.sqrt(h - $t)).any():\n    h = h * $c",
    "while_loop": "h = pad.while_loop(lambda v: abs(v).max() > 0.3071713, lambda v: v * 0.5, h)",
}

# These may raise, which depends on values.
FAILURES = {
    "cholesky": "h = h * np.linalg.cholesky(np.eye(2) * np.where(h[$i] > $rare, -1.0, $c))[0, 0]",
    "unused cholesky": "np.linalg.cholesky(np.eye(2) * ($rare - h[$i]))",
    "solve": "h = np.linalg.solve(np.eye(3) * (h[$i] < $rare), h)",
    "bad index": "h = h - h[(h[$i] > $rare) * 3] * $c",
    "bad label": "h = h + nn.cross_entropy(h[None], (h[:1] > $rare) * 3) / 4",
    "errstate": "with np.errstate(all='raise'):\n    h = h / np.where(h > $rare, 0.0, $c)",
    "unused in errstate": "with np.errstate(invalid='raise'):\n    np.sqrt($rare - h)",
    "in the caller's errstate": "h = h + np.isnan(np.sqrt($t - h))",
    "division by zero": "h = h + 1 / np.where(h[$i] > $rare, np.inf, 4.0) + 0 / ($int - 2)",
    "bad shape": "h = h + h[h < $rare]",
    "raise": "if h[$i] > $rare:\n    raise ValueError('too large')",
    "raise on state": "if $float > 1.1037:\n    raise KeyError($word)",
    "assert": "assert (h < $rare).all()",
    "operation that raises": "h = Checked.apply(h, limit=$rare)",
}

WRITES = {
    "counter": "$int <- ($int + 1) % 3",
    "decay": "$float <- $float * 0.9\nh = h * $float",
    "warm-up": "$tally['steps'] += 1\nh = h * min(1.0, $tally['steps'] / 5)",
    "toggle": "$flag <- not $flag",
    "word": "$word <- 'cos' if $word == 'sin' else 'sin'",
    "changed and put back": "a$n = $float\n$float <- $c\nh = h * $float\n$float <- a$n",
    "late write": "if next($count) == 4:\n    $float <- $c",
    "write under a flag": "if $flag:\n    $log.append($c)",
    "write on a value": "if h[$i] > $rare:\n    $tally['large'] += 1",
    "best so far": "$float <- max($float, np.sin(h[$i]).item())",
    "first call": "if $optional is None:\n    $optional <- $kept\nh = h * $c + $optional",
    "kept for the next call": "a$n = $array\n$array <- $kept\nh = h * $c + a$n",
    "history": "$log.append($kept)",
    "history of numbers": "$log.append(h.sum().item())",
    "history that is read": "$deque.append($kept.mean())\nh = h * $c + sum($deque) / 4",
    "kept in an object": "$object.last = types.SimpleNamespace(v=$kept)",
    "list": "$list.insert(0, $list.pop())",
    "dict": "$dict['b'] = $dict.get('b', 1.0) * 0.9",
    "set": "$set.symmetric_difference_update({$i})",
    "bytes": "$bytes[$i] ^= 1",
    "array in place": "$array[...] = $array * 0.5 + $kept",
    "array through a view": "view$n = $array[1:]\nview$n += y[:2] * 0.5\nh = h * $c + $array",
    "array through out": "np.multiply(y, $c, out=$array)",
    "array refilled after use": "h = h * $array\n$array[...] = $vector",
    "array used twice": "h = h * $array\n$array[$i] *= -1\nh = h + $array",
    "array that may be an argument": "h = h * x\n$table[$i] = $c\nh = h + x - y",
    "indices refilled after use": "h = h[$indices]\n$indices[...] = np.roll($indices, 1)",
    "queue": "$queue.put($kept)",
    "queue that is read": "if not $queue.empty():\n    h = h * $c + $queue.get()",
    "event": "$event.clear() if $event.is_set() else $event.set()",
    "lock": "with $lock:\n    h = h * $c + $lock.locked()",
    "stream": "$stream.write(f'{h[0].item():.2f} ')",
    "iterator": "h = h + next($iterator) / 9",
    "loop over an iterator": "for item in itertools.islice($iterator, 2):\n    h = h + item / 9",
    "count": "h = h * $c + next($count) % 3",
    "generator": "h = h * next($generator)",
    "clock": "h = h + math.sin($clock())",
    "lru_cache": "h = h + $cached[0]($int) / 4",
    "random.Random": "h = h * $random.uniform(0.5, 1.0)",
    "random": "h = h + random.random()",
    "branch on a draw": "if $random.random() < 0.5:\n    h = h * $c",
    "np.random": "h = h + np.random.rand(3)",
    "Generator": "h = h + $rng.normal(size=3) / 4",
    "mixup": "a$n = $rng.beta(2, 2)\nh = a$n * h + (1 - a$n) * h[$rng.permutation(3)]",
    "shuffle": "$rng.shuffle($indices)\nh = h[$indices]",
    "dropout": "h = $dropout(h)",
    "dropout from a Generator": "h = nn.dropout(h, 0.3, rng=$rng)",
    "mode": "$dropout.train(not $dropout.training)",
    "buffer": "$buffer[...] *= 0.5\n$buffer[...] += $kept",
    "tensor": "$tensor[$i] = $kept[0]",
    "operation with a counter": "h = Counted.apply(h, tally=$tally)",
}

_LOSS = "loss$n = np.sin(h * $param).sum()\n"
_BACKWARD = _LOSS + "loss$n.backward()\n"
# These write too, and are not in a function that is differentiated.
PLAIN_WRITES = {
    "argument": "x[$i] = h[0] * 0.9\nh = h + y",
    "argument in place": "np.multiply(x, 0.5, out=x)\nh = h * $c + y + $table",
    "argument through a view": "view$n = y[::-1]\nview$n[:2] += $c\nh = h * $c + x",
    "argument kept": "a$n = $optional\n$optional <- y\nh = h if a$n is None else h + a$n",
    "large array refilled after use": "h = h + (h[0] * $large).sum()\n$large[$far] = $c / 9",
    "float()": "$float <- math.cos(float(h[$i]))",
    "asarray": "$log.append(np.asarray(h * $c))",
    "backward": _BACKWARD,
    "backward twice": _LOSS + "loss$n.backward(retain_graph=True)\n(loss$n * $c).backward()",
    "backward of a freed graph": _BACKWARD + "if $flag:\n    loss$n.backward()",
    "backward after a refill": "loss$n = ($param * $array).sum()\n"
    "$array[$i] = $c\nloss$n.backward()",
    "backward after a step": _LOSS + "$optimizer.step()\nloss$n.backward()",
    "backward in the next call": "$pending and $pending.pop().backward()\n"
    + _LOSS
    + "$pending.append(loss$n)",
    "backward with a counter": "Counted.apply(h * $param, tally=$tally).sum().backward()",
    "hook": "remove$n = $param.register_hook(lambda grad: $log.append(grad * 1))\n"
    + _BACKWARD
    + "remove$n()",
    "local leaf": "a$n = pad.Tensor($vector, requires_grad=True)\n"
    "np.sin(a$n * h).sum().backward()\nh = a$n.grad",
    "step": _BACKWARD + "$optimizer.step()\nh = h + loss$n.detach() / 4",
    "step of a layer": "np.tanh($linear(h) * $param).sum().backward()\n$optimizer.step()",
    "step under a lock": _BACKWARD + "with $lock:\n    $optimizer.step()\n    h = h + $param.data",
    "step with clipping": _BACKWARD + "$optimizer.step(clip_norm=0.5)\n"
    "$log.append($optimizer.grad_norm)",
    "skipped step": _LOSS + "if loss$n.item() < $t:\n    loss$n.backward()\n    $optimizer.step()",
    "accumulation": _BACKWARD + "if next($count) % 3 == 2:\n    $optimizer.step()",
    "schedule": _BACKWARD + "$optimizer.step()\n$schedule.step()",
    "learning rate": "$optimizer.param_groups[0]['lr'] *= 0.9",
    "zero_grad": "$optimizer.zero_grad()",
    "grad": "if $param.grad is not None:\n    h = h + np.tanh($param.grad)",
    "grad scaled": _BACKWARD + "if $param.grad is not None:\n    $param.grad *= 0.5",
    "manual step": _BACKWARD + "if $param.grad is not None:\n    with pad.no_grad():\n"
    "        $param[...] -= 0.1 * $param.grad\n    $param.grad = None",
    "clamping": "with pad.no_grad():\n    $param[...] = np.clip($param, -0.4137, 0.4137)",
    "clamping data": "$param.data = np.clip($param.data * 1.2, -0.7137, 0.7137)",
    "freezing": "$param.requires_grad = not $param.requires_grad",
    "loss in a history": _BACKWARD + "$log.append(loss$n)",
    "batch norm": "h = $norm(np.stack([h, y, h * y]))[0].detach()",
    "batch norm trained": "np.sin($norm(np.stack([h, y]))).sum().backward()",
    "value handed to a thread": "h = h + $pool.submit(lambda v: v.sum().item(), h).result() / 4",
    "thread that writes": "h = h * $float + $array\ndef write$n():\n    $declarations\n"
    "    $float <- $c\n    $array[$i] = $c\n$pool.submit(write$n).result()\n"
    "h = h * $float - $array",
    "thread that steps": _BACKWARD + "$pool.submit($optimizer.step).result()\nh = h + $param.data",
    "handshake": "there$n, back$n = queue.SimpleQueue(), queue.SimpleQueue()\n"
    "def serve$n():\n    try:\n        $array[...] = there$n.get() * 0.5\n"
    "    finally:\n        back$n.put(None)\n"
    "h = h * $array\nthreading.Thread(target=serve$n, daemon=True).start()\n"
    "there$n.put(h)\nback$n.get()\nh = h + $array",
}

# Threads may run these at once. They commute, and the numbers are whole, so no order rounds.
_WHOLE = "np.floor(y * 8)"
COMMUTING = {
    "counter": "with $lock:\n    $tally['calls'] += 1",
    "count": "next($count)",
    "list": f"$bag.append({_WHOLE})",
    "array": f"with $lock:\n    $total[...] += {_WHOLE}",
    "read and write": f"with $lock:\n    $total[...] = $total + {_WHOLE}",
    "buffer": f"a$n = $sums\na$n += {_WHOLE}",
    "weights": f"with pad.no_grad():\n    a$n = $weights\n    a$n -= {_WHOLE}",
    "backward": f"($weights * {_WHOLE}).sum().backward()\n$descent.step()",
    "step under a lock": f"with $lock:\n    ($weights * {_WHOLE}).sum().backward()\n"
    "    $descent.step()",
}

_CAUGHT = "(ArithmeticError, AssertionError, LookupError, ValueError)"
BLOCKS = {
    "if on state": "if $flag:\n    $block\nelse:\n    $block",
    "for": "for _ in range($int + 1):\n    $block",
    "try": f"try:\n    $block\n    $failure\n    $block\nexcept {_CAUGHT}:\n    $block",
    "finally": "try:\n    $failure\n    $block\nfinally:\n    $block",
    "suppress": f"with contextlib.suppress{_CAUGHT}:\n    $failure\n    $block",
    "before and after a failure": "$block\n$failure\n$block",
    "helper": "def f$n(h):\n    $body\n    return h\nh = f$n(h)",
    "generator": "def f$n(h):\n    $body\n    yield h\nh = next(f$n(h))",
}

TRANSFORMS = {
    "jit made in the call": "def f$n(h):\n    $body\n    return h * $c\nh = jit(f$n)(h)",
    "scan": "def f$n(h, row):\n    $body\n    return np.sin(h) + row, h.sum()\n"
    "h, rows$n = pad.scan(f$n, h, $vector)\nh = h + rows$n / 9",
    "fori_loop": "def f$n(k, h):\n    $body\n    return np.sin(h) + k / 4\n"
    "h = pad.fori_loop(0, $int + 1, f$n, h)",
    "while_loop": "def f$n(k, h):\n    $body\n    return k + 1, np.sin(h)\n"
    "ends$n = (h > $t).sum()\n"
    "h = pad.while_loop(lambda s: s[0] < ends$n, lambda s: f$n(*s), (0, h))[1]",
    "cond": "def f$n(h):\n    $body\n    return h * $c\ndef g$n(h):\n    $body\n    return h + $c\n"
    "h = pad.cond(h[$i] > $t, f$n, g$n, h)",
    "vmap": "def f$n(h):\n    $body\n    return h * $c\nh = vmap(f$n)(np.stack([h, y])).mean(0)",
    "grad": "def f$n(h):\n    $rule\n    return np.sin(h).sum()\nh = np.sin(pad.grad(f$n)(h))",
    "per_sample_grad": "def f$n(h, row):\n    h = h + row\n    $rule\n    return np.sin(h).sum()\n"
    "h = np.sin(per_sample_grad(f$n)(h, np.stack([h, y]))).mean(0)",
}

BRANCHING_BLOCKS = {
    "if on a value": "if h.sum() > $t:\n    $block\nelse:\n    $block",
    "for until a value": "for _ in range(3):\n    $block\n    if h[$i] > $t:\n        break",
}

PLAIN_BLOCKS = {
    "context manager": "with noting($log):\n    $block\n    $failure",
    "no_grad": "with pad.no_grad():\n    h = h * $param\n$block",
    "on a thread": "def f$n(h):\n    $body\n    return h\nh = at_once(lambda: f$n(h))[0]",
}

# What the caller does to the arguments, or with the last result.
ARGUMENTS = {
    "integers": "x = np.array([$i, -1, $i])",
    "refilled in place": "y[...] = $vector",
    "one array twice": "x = y",
    "overlapping": "x = y[::-1]",
    "float32": "x = $vector.astype(np.float32)",
    "another shape": "x = $vector[:1]",
    "strided": "x = np.repeat($vector, 2)[::2]",
    "read-only": "x = $vector\nx.flags.writeable = False",
    "last result": "if last:\n    x = np.array(last[0])",
    "result overwritten": "if last:\n    last[0][...] = 0",
}

# How the caller calls. `{0}` is the call with `x`, and `{1}` the call with `v` in its place.
CALLS = {
    "plainly": "{0}",
    "under no_grad": "inside(pad.no_grad(), lambda: {0})",
    "under errstate": "inside(np.errstate(invalid='raise'), lambda: {0})",
    "in a new context": "contextvars.copy_context().run(lambda: {0})",
    "on another thread": "at_once(lambda: {0})[0]",
    "under grad": "(pad.grad(lambda v: {1}[0].sum())(x * np.ones(3)), [], None)",
    "from three threads": "sum(at_once(*[lambda: {0} + {0}] * 3), ())",
}

# What is compiled. `{0}` is the parameters, and `{1}` the statements.
_FUNCTION = "def step({0}):\n{1}\nself = types.SimpleNamespace()\n"
FRAMES = {
    "function": _FUNCTION + "target = step",
    "decorated": _FUNCTION + "target = decorated(step)",
    "partial": _FUNCTION + "target = functools.partial(step)",
    "method": "def step(self, {0}):\n{1}\nself = type('Trainer', (), dict(step=step))()\n"
    "target = self.step",
    "callable": "def step(self, {0}):\n{1}\n"
    "target = self = type('Trainer', (), dict(__call__=step))()",
    "Module": "def step(self, {0}):\n{1}\n"
    "target = self = type('Model', (nn.Module,), dict(forward=step))()",
}
