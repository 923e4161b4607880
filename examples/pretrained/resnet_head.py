"""Retrain the last layer of an ImageNet ResNet-18 to read handwritten digits. The rest is frozen.

The images are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the
UCI Machine Learning Repository, as scikit-learn ships them.
"""

import hub
import numpy as np
from tqdm import tqdm

import parallel_ad as pad
from parallel_ad import nn

MODEL = "timm/resnet18.a1_in1k"
BATCH, SIDE = 32, 64


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(y + self.downsample(x))


def resnet18(classes):
    """With timm's names for the layers that have weights."""
    return nn.Sequential(
        {
            "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            "bn1": nn.BatchNorm2d(64),
            "relu": nn.ReLU(),
            "maxpool": nn.MaxPool2d(3, 2, 1),
            "layer1": nn.Sequential(Block(64, 64), Block(64, 64)),
            "layer2": nn.Sequential(Block(64, 128), Block(128, 128)),
            "layer3": nn.Sequential(Block(128, 256), Block(256, 256)),
            "layer4": nn.Sequential(Block(256, 512), Block(512, 512)),
            "pool": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            "fc": nn.Linear(512, classes),
        }
    )


def load(name):
    model = resnet18(hub.config_of(name)["num_classes"])
    model.load_state_dict(hub.weights_of(name), layout="torch")
    return model.eval()  # Batch normalisation keeps ImageNet's statistics.


def as_photographs(config):
    """A loader's transform, from small grey images to what the model was trained on."""
    mean, deviation = (np.float32(config[name])[:, None, None] for name in ("mean", "std"))

    def transform(batch, rng):
        images, labels = batch
        return (nn.interpolate(images[:, None], SIDE, mode="bilinear") - mean) / deviation, labels

    return transform


def make_step(model, optimizer):
    @pad.jit
    def step(images, labels):
        loss = nn.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pad.no_grad()
def accuracy(model, batches):
    return np.concatenate([model(x).data.argmax(axis=1) == labels for x, labels in batches]).mean()


def main():
    parser = hub.parser_for(__doc__, MODEL)
    parser.add_argument("--epochs", type=hub.positive, default=2)
    options = parser.parse_args()
    pad.seed(options.seed)
    model = load(options.model).requires_grad_(False)
    model["fc"] = head = nn.Linear(512, 10)

    digits = hub.required("sklearn.datasets").load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target
    held = np.random.default_rng(options.seed).permutation(len(images)) < len(images) // 4
    transform = as_photographs(hub.config_of(options.model)["pretrained_cfg"])
    batches = pad.DataLoader((images[~held], labels[~held]), BATCH, True, transform=transform)
    tests = pad.DataLoader((images[held], labels[held]), BATCH, transform=transform)

    print(f"Before: {accuracy(model, tests):.1%} of {held.sum()} held-out images right")
    step = make_step(model, pad.optim.AdamW(head.parameters(), lr=1e-2))
    for epoch in range(options.epochs):
        for batch in (progress := tqdm(batches, f"epoch {epoch + 1}", unit="step")):
            progress.set_postfix(loss=f"{step(*batch):.3f}", refresh=False)
    print(f"After: {accuracy(model, tests):.1%} of {held.sum()} held-out images right")
    if options.out:
        pad.save(options.out, head.state_dict(layout="torch"))


if __name__ == "__main__":
    hub.run(main)
