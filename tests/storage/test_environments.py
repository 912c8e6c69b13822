"""An environment that a hook plays in goes on, after a resume, where an unbroken run's would be."""

import gymnasium
import pytest
from support import refused, small_run

from trainer import Hook


def normalised():
    wrappers = gymnasium.wrappers
    return wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1")))


class Play(Hook):
    every = "1 step"

    def __init__(self, game):
        self.game = game
        game.reset(seed=0)
        game.action_space.seed(1)
        self._seen = []

    def invoke(self, registry):
        for _ in range(10):
            observation, _, has_ended, is_cut, _ = self.game.step(self.game.action_space.sample())
            self._seen.append(repr(observation))
            if not isinstance(self.game, gymnasium.vector.VectorEnv) and (has_ended or is_cut):
                self.game.reset()


def played(game, out, steps):
    (run := small_run(out=out)).add_hook(hook := Play(game))
    run.fit(steps=steps, resume=True)
    return hook._seen


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=25),
        lambda: gymnasium.make("FrozenLake-v1"),
        normalised,
        lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"),
    ],
    ids=["time limit", "discrete", "wrappers", "vector"],
)
def test_a_hooks_environment_resumes_exactly(make):
    played(make(), "broken", 3)
    assert played(make(), "broken", 8) == played(make(), "whole", 8)


def test_an_environment_whose_state_is_hidden_refuses_the_resume():
    def simulated():
        game = gymnasium.make("CartPole-v1")
        game.unwrapped.simulator = memoryview(bytearray(8))
        return game

    played(simulated(), "run", 3)
    with refused("hooks.play.game.env.env.env", "could not be saved"):
        played(simulated(), "run", 8)
