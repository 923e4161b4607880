"""Balance Gymnasium's CartPole with an asynchronous actor-critic (Mnih et al., 2016).

Each thread plays its own game with the shared model, and steps that model every few moves.
"""

import argparse
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import parallel_ad as pad
from parallel_ad import nn

try:
    import gymnasium
except ImportError:
    raise SystemExit("This example needs Gymnasium: pip install '.[examples]'") from None

MOVES, WIDTH, DISCOUNT, SMOOTHING, RECENT_GAMES = 32, 64, 0.98, 0.9, 20
# Roughly the inverse of each observation's range, and of the largest discounted return.
SCALES, REWARD_SCALE = np.array([0.5, 1, 5, 1], np.float32), 0.1


def tower(outputs):
    layers = nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Agent:
    def __init__(self):
        actor, critic = tower(2), tower(1)
        optimizer = pad.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)

        def learn(states, actions, advantages, returns):
            log_p = nn.log_softmax(actor(states))
            gain = ((log_p * actions).sum(axis=1) * advantages).mean()
            entropy = -(np.exp(log_p) * log_p).sum(axis=1).mean()
            (nn.mse_loss(critic(states)[:, 0], returns) - gain - 0.001 * entropy).backward()
            optimizer.step()

        self.learn = pad.jit(learn)
        self.chance_of_left = pad.no_grad()(pad.jit(lambda state: nn.softmax(actor(state))[0]))
        self.values = pad.no_grad()(pad.jit(lambda states: critic(states)[:, 0]))


def advantages_of(errors, ends):
    """Generalised advantage estimates (Schulman et al., 2016)."""
    advantages, later = np.empty_like(errors), 0.0
    for move in reversed(range(MOVES)):
        advantages[move] = later = errors[move] + DISCOUNT * SMOOTHING * later * (not ends[move])
    return advantages


def play(agent, seed, most_moves, scores, goal, stop):
    """Returns the number of moves that this thread made."""
    game, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    state, score, moves = game.reset(seed=seed)[0] * SCALES, 0, 0
    states, next_states = np.empty((2, MOVES, 4), np.float32)
    actions, (fell, ends) = np.empty(MOVES, int), np.empty((2, MOVES), bool)
    while moves < most_moves and not stop.is_set():
        for move in range(MOVES):
            states[move], actions[move] = state, rng.random() > agent.chance_of_left(state)
            seen, reward, fell[move], timed_out, _ = game.step(int(actions[move]))
            next_states[move] = state = seen * SCALES
            ends[move], score = fell[move] or timed_out, score + reward
            if ends[move]:
                scores.append(score)
                state, score = game.reset()[0] * SCALES, 0
        values = agent.values(states)
        errors = REWARD_SCALE + DISCOUNT * agent.values(next_states) * ~fell - values
        advantages = advantages_of(errors, ends)
        chosen = np.eye(2, dtype=np.float32)[actions]
        agent.learn(states, chosen, advantages, advantages + values)
        moves += MOVES
        if sum(scores.copy()) >= goal * RECENT_GAMES:
            stop.set()
    return moves


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--goal", type=float, default=475, help="mean score of the latest games")
    parser.add_argument("--moves", type=int, default=1_000_000, help="the most to make in all")
    arguments = parser.parse_args()
    if not (0 < arguments.threads <= 256 and arguments.moves > 0 and 0 < arguments.goal <= 500):
        parser.error("--threads must be from 1 to 256, --goal up to 500, and --moves at least 1.")

    pad.seed(0)
    agent, scores, stop = Agent(), deque(maxlen=RECENT_GAMES), threading.Event()
    share, start = arguments.moves / arguments.threads, time.perf_counter()
    with ThreadPoolExecutor(arguments.threads) as pool:
        players = [
            pool.submit(play, agent, seed, share, scores, arguments.goal, stop)
            for seed in range(arguments.threads)
        ]
        try:
            moves = sum(player.result() for player in players)
            reached = stop.is_set()
        finally:
            stop.set()
    rate = moves / (time.perf_counter() - start)
    print(f"{moves:,} moves on {arguments.threads} threads, {rate:,.0f} a second")
    print(f"Mean score of the latest {len(scores)} games: {sum(scores) / max(len(scores), 1):.0f}")
    print("The goal is reached." if reached else "The goal is not reached. Allow more --moves.")


if __name__ == "__main__":
    main()
