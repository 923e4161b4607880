"""Sort the nodes of a graph into communities, from the labels of one node in ten.

The graph is drawn with known communities. A node's own features are too noisy to tell its
community, so the network has to use its neighbours: first their mean, through a sparse product,
and then a weighted sum whose weights it learns, through attention over the edges.
"""

import numpy as np
import scipy.sparse

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.sparse import segment_softmax, segment_sum

NODES, COMMUNITIES, FEATURES, DEGREE = 1000, 4, 8, 10


def draw_graph():
    """Each node's community and features, and each edge's sender and receiver."""
    rng = np.random.default_rng(0)
    labels = np.arange(NODES) % COMMUNITIES
    features = np.eye(FEATURES)[labels] + rng.normal(size=(NODES, FEATURES))
    receivers = np.repeat(np.arange(NODES), DEGREE)
    anyone = rng.integers(NODES, size=len(receivers))
    same_community = anyone - labels[anyone] + labels[receivers]
    senders = np.where(rng.random(len(receivers)) < 0.7, same_community, anyone)
    return labels, features.astype(np.float32), senders, receivers


class GraphNetwork(nn.Module):
    def __init__(self, senders, receivers, width=16):
        self.senders, self.receivers = senders, receivers
        weights = np.full(len(senders), 1 / DEGREE, np.float32)
        self.mean = scipy.sparse.csr_array((weights, (receivers, senders)), (NODES, NODES))
        self.first, self.second = nn.Linear(FEATURES, width), nn.Linear(width, COMMUNITIES)
        self.keys = nn.Linear(width, 2)

    def forward(self, features):
        hidden = nn.relu(self.mean @ self.first(features))
        keys = self.keys(hidden)
        scores = keys[self.senders, 0] * keys[self.receivers, 1]
        shares = segment_softmax(scores, self.receivers, NODES)
        messages = shares[:, None] * self.second(hidden)[self.senders]
        return segment_sum(messages, self.receivers, NODES)


def train(steps=60):
    """The share of the nodes without a label that it sorts rightly."""
    pad.seed(0)
    labels, features, senders, receivers = draw_graph()
    model, known = GraphNetwork(senders, receivers), NODES // 10
    optimizer = pad.optim.Adam(model.parameters(), lr=0.02)

    @pad.jit
    def step():
        nn.cross_entropy(model(features)[:known], labels[:known]).backward()
        optimizer.step()

    for _ in range(steps):
        step()
    return np.mean(model(features).data.argmax(axis=1)[known:] == labels[known:])


if __name__ == "__main__":
    print(f"{train():.1%} of the other nodes are sorted rightly")
