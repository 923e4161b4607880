"""The examples' models against PyTorch's, on the published weights: outputs, then gradients."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad

pytest.importorskip("huggingface_hub")
torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize("compiled", [False, True])]
TEXTS = ["A list is a mutable sequence of any objects.", "Tuples never change."]


@pytest.fixture
def example(monkeypatch):
    """Gives an example's module, and the folder of its model."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "pretrained")

    def imported(name):
        module = importlib.import_module(name)
        try:
            paths = [
                module.hub.fetch(module.MODEL, x) for x in ("config.json", "model.safetensors")
            ]
        except OSError as error:
            pytest.skip(f"{module.MODEL} cannot be fetched: {error}")
        return module, paths[0].parent

    return imported


def assert_close(ours, theirs, name="output"):
    error = np.linalg.norm(ours - np.asarray(theirs))
    assert error <= 1e-3 * np.linalg.norm(theirs) + 1e-6, name


def backward(loss, compiled, *inputs):
    """`loss` gives itself and an output, and the output is returned."""

    def run(*inputs):
        value, output = loss(*inputs)
        value.backward()
        return output.detach()

    return np.asarray((pad.jit(run) if compiled else run)(*inputs))


def assert_same_gradients(model, expected):
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert_close(parameter.grad, expected[name], name)


def test_minilm(example, compiled):
    minilm, folder = example("minilm_routing")
    theirs = pytest.importorskip("transformers").BertModel.from_pretrained(folder).eval()
    ours = minilm.load(minilm.MODEL)
    tokens, padding = minilm.encoded(minilm.hub.tokenizer_of(minilm.MODEL), TEXTS)
    kept = torch.tensor(~padding)
    hidden = theirs(torch.tensor(tokens), kept).last_hidden_state
    expected = F.normalize((hidden * kept[..., None]).sum(1))
    (expected[0] @ expected[1]).backward()

    def loss(*batch):
        return (y := ours(*batch))[0] @ y[1], y

    assert_close(backward(loss, compiled, tokens, padding), expected.detach())
    gradients = {k: x.grad.numpy() for k, x in theirs.named_parameters() if x.grad is not None}
    gradients = minilm.renamed(gradients, len(ours.layers))
    assert_same_gradients(ours, {k: x.T if "layers" in k else x for k, x in gradients.items()})


def test_gpt2_with_adapters(example, compiled):
    gpt2, folder = example("gpt2_lora")
    theirs = pytest.importorskip("transformers").GPT2LMHeadModel.from_pretrained(folder).eval()
    ours, twins = gpt2.load(gpt2.MODEL), {}
    theirs.requires_grad_(False)
    for name, weight in gpt2.adapt(ours).items():
        pad.nn.init.normal_(weight, std=0.03)
        twins[name] = torch.tensor(weight.data, requires_grad=True)
    for name, layer in theirs.transformer.named_modules():
        if f"{name}.up.weight" in twins:
            change = twins[f"{name}.down.weight"] @ twins[f"{name}.up.weight"]
            layer.register_forward_hook(lambda _, args, y, change=change: y + args[0] @ change)
    rows = np.array([gpt2.hub.tokenizer_of(gpt2.MODEL).encode(" ".join(TEXTS)).ids])
    expected = theirs(torch.tensor(rows), labels=torch.tensor(rows))
    expected.loss.backward()

    logits = backward(lambda rows: (gpt2.loss_of(ours, rows), ours(rows)[0]), compiled, rows)
    assert_close(logits, expected.logits.detach())
    assert_same_gradients(ours, {name: twin.grad for name, twin in twins.items()})
    with pad.no_grad():
        decode, cache = pad.jit(ours) if compiled else ours, ours(rows[:, :-3])[1]
        for k in range(rows.shape[1] - 3, rows.shape[1]):
            logits, cache = decode(rows[:, k, None], cache)
            assert_close(np.asarray(logits)[:, 0], expected.logits.detach()[:, k])


def resnet_in_pytorch(state, x):
    def convolved(x, convolution, norm, stride=1):
        weight = state[f"{convolution}.weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(state[f"{norm}.{part}"] for part in parts))

    x = F.max_pool2d(convolved(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{k}" for stage in range(1, 5) for k in range(2)):
        shortcut = f"{block}.downsample.0", f"{block}.downsample.1"
        stride = 1 + (f"{shortcut[0]}.weight" in state)
        y = convolved(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = convolved(y, f"{block}.conv2", f"{block}.bn2")
        x = (y + (convolved(x, *shortcut, stride) if stride > 1 else x)).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_resnet(example, compiled):
    resnet, folder = example("resnet_head")
    ours = resnet.load(resnet.MODEL)
    state = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    weights = {name: state[name].requires_grad_() for name, _ in ours.named_parameters()}
    images, labels = np.random.default_rng(0).standard_normal((2, 3, 64, 64), "f"), np.array([3, 7])
    expected = resnet_in_pytorch(state, torch.tensor(images))
    F.cross_entropy(expected, torch.tensor(labels)).backward()

    def loss(images):
        return pad.nn.cross_entropy(y := ours(images), labels), y

    assert_close(backward(loss, compiled, images), expected.detach())
    gradients = {name: x.grad.T if x.ndim == 2 else x.grad for name, x in weights.items()}
    assert_same_gradients(ours, gradients)
