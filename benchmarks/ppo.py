"""Times the PPO example and Stable-Baselines3's PPO, with its defaults, until a rollout's episodes average 475."""

import statistics
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import trainer

CONFIG = Path(__file__).parent.parent / "configs" / "ppo.toml"
SEEDS = range(5)


class UntilSolved(BaseCallback):
    """Each game of a rollout counts, as in the example. The run stops as soon as that rollout is over."""

    def _on_rollout_start(self):
        self.returns = []

    def _on_step(self):
        self.returns += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return self.num_timesteps % self.model.n_steps != 0 or statistics.mean(self.returns) < 475


def theirs(seed):
    return PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu").learn(500_000, UntilSolved()).num_timesteps


def ours(seed):
    run = trainer.Trainer.from_config(CONFIG, {"run.seed": seed, "run.epochs": 2500, "hooks.progress.enabled": False})
    return (run.fit()["run.epoch"] // 10 + 1) * 2048


def main():
    trainer.logger.disable("trainer")
    results = {theirs: [], ours: []}
    for seed in SEEDS:
        for train, found in results.items():
            began = time.perf_counter()
            moves = train(seed)
            found.append((time.perf_counter() - began, moves))
    print(f"{torch.get_num_threads()} threads. Medians of {len(SEEDS)} seeds:")
    for name, found in zip(("Stable-Baselines3", "hooktrainer"), results.values(), strict=True):
        seconds, moves = zip(*found, strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{name}: {statistics.median(seconds):.1f} s ({spread}), {statistics.median(moves):,} moves")


if __name__ == "__main__":
    main()
