import copy
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space

from nca_envs import BatchVecEnv
from nca_envs.jit import threads

NO_DAMAGE_ACTION = np.float32([0.3, 0.4, 0, 0, -1])


def test_steward_step_matches_specification():
    env = gym.make("NCA/Substrate-v0")
    env.reset(seed=0)
    rewards = [env.step(np.float32([1 / 3, 0, 0, 0, -1]))[1] for _ in range(40)]
    world = env.unwrapped.world
    assert (world.mutate_prob, world.inherit_prob, world.generation) == pytest.approx((0.1, 0.1, 160))
    observation, reward, _, _, info = env.step(np.float32([0, -1, -0.75, 0.75, 1]))
    assert not world.alive[world.disc(8, 56, 14)].any()
    assert world.alive[~world.disc(8, 56, 17)].mean() > 0.5
    metrics = world.diversity()
    assert reward == pytest.approx((metrics["gep"] * metrics["ghc"] / 4096) ** 0.5)
    assert info["score"] == pytest.approx((sum(rewards) + reward) / 100)
    assert observation[[0, 3, 6]] == pytest.approx([metrics["alive"] / 4096, metrics["gep"], 0.41])
    life, genomes = observation[7:].reshape(2, 4, 4)
    np.testing.assert_array_equal(life, world.alive.reshape(4, 16, 4, 16).mean((1, 3)))
    assert genomes[2, 1] * 256 == len(np.unique(world.genomes[32:48, 16:32][world.alive[32:48, 16:32]], axis=0)) > 1


def test_attack_clears_zone_until_wounds_run_out():
    env = gym.make(
        "NCA/SubstrateAttack-v0", wounds=1, founders=1, head_start=0, inherit_prob=0, board_activation="sigmoid"
    )
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.array(7))
    assert np.flatnonzero(observation[8:24] == 0).tolist() == [6]
    assert observation[7] == 0
    assert reward == 1 - env.unwrapped.world.alive.mean()
    assert env.step(16)[0][23] > 0


def test_attack_extinction_terminates_and_rewards_remaining_steps():
    env = gym.make("NCA/SubstrateAttack-v0", zones=1)
    env.reset(seed=0)
    first = env.step(0)[1]
    _, reward, terminated, _, info = env.step(1)
    assert terminated
    assert reward == 99
    assert info["score"] == (first + 99) / 100


@pytest.mark.parametrize(
    ("env_id", "valid_action", "invalid_actions"),
    [
        ("NCA/Substrate-v0", np.zeros(5), [np.full(5, np.nan), np.zeros(4)]),
        ("NCA/SubstrateAttack-v0", 3, [17, -1, 0.5, [1]]),
    ],
)
def test_invalid_input_raises_and_preserves_episode(env_id, valid_action, invalid_actions):
    env = gym.make(env_id)
    env.reset(seed=0)
    twin = copy.deepcopy(env)
    for action in invalid_actions:
        with pytest.raises(ValueError, match="the action must"):
            env.step(action)
    assert data_equivalence(env.step(valid_action), twin.step(valid_action), exact=True)
    with pytest.raises(ValueError, match="budgit"):
        gym.make(env_id, budgit=3)


def make_blighted_env(**kwargs):
    """Return an env with one blight that has grown for one step, its `Blights` and its observation."""
    env = gym.make("NCA/Substrate-v1", **{"blight_rate": 1, "blight_speeds": (3, 3)} | kwargs)
    env.reset(seed=0)
    observation = env.step(NO_DAMAGE_ACTION)[0]
    blights = env.unwrapped.episodes.blights[0]
    blights.rate = 0
    return env, blights, observation


def test_blight_grows_until_damage_covers_source():
    env, blights, _ = make_blighted_env()
    world = env.unwrapped.world
    row, col = blights.active[0].source

    def make_damage_action(row, col, radius):
        return np.float32([0.3, 0.4, row % 48 / 24 - 1, col / 24 - 1, radius / 12])

    observation = env.step(make_damage_action(row + 5, col, 4))[0]
    covered = world.disc(row, col, 6)
    assert (blights.covered == covered).all()
    assert not world.genomes[covered].any()
    assert world.alive.any()
    np.testing.assert_allclose(observation[-16:] ** 2, covered.reshape(4, 12, 4, 12).mean((1, 3)).ravel(), atol=1e-6)
    assert not env.step(make_damage_action(row + 3, col, 4))[0][-16:].any()
    for _ in range(12):
        env.step(NO_DAMAGE_ACTION)
    assert world.alive[covered].mean() > 0.3


def test_unstopped_blight_terminates_episode():
    env, *_ = make_blighted_env()
    # The farthest cell lies 24·√2 from the source, or twelve steps.
    assert [env.step(NO_DAMAGE_ACTION)[2] for _ in range(11)][-4::3] == [False, True]


def test_reset_samples_budget_and_blight_speed_per_world():
    envs = gym.make_vec("NCA/Substrate-v1", 24)
    envs.reset(seed=0)
    episodes = envs.batch.episodes
    speeds = [blights.speed for blights in episodes.blights.values()]
    assert {world.settings["budget"] for world in episodes.worlds} == {6, 12, 24, None}
    assert 2 <= min(speeds) < 2.5
    assert 3.5 < max(speeds) <= 4


def test_image_observation_planes_match_world():
    env, blights, image = make_blighted_env(observation="image")
    world = env.unwrapped.world
    different_neighbors = sum(
        np.roll(world.alive, step, axis) & (np.roll(world.genomes, step, axis) != world.genomes).any(-1)
        for step in (-1, 1)
        for axis in (0, 1)
    )
    assert image in env.observation_space
    assert image.shape == (4, 48, 48)
    assert is_image_space(env.observation_space)
    np.testing.assert_allclose(image[0], 255 * world.state[0].astype(float).round(1), atol=0.6)
    np.testing.assert_array_equal(image[1], 255 * different_neighbors * world.alive // 4)
    np.testing.assert_array_equal(image[2], 255 * blights.covered)
    assert (image[3] == 3).all()

    attack = gym.make("NCA/SubstrateAttack-v0", observation="image", wounds=3)
    attack.reset(seed=0)
    assert (attack.step(1)[0][3] == 170).all()
    assert PPO("CnnPolicy", attack, n_steps=64).predict(attack.reset()[0])[0] in attack.action_space


def test_action_masks_allow_only_effective_actions():
    kwargs = {"wounds": 2, "founders": 0.002, "head_start": 0, "generations": 1, "board_activation": "sigmoid"}
    env = gym.make("NCA/SubstrateAttack-v0", **kwargs).unwrapped
    batch = gym.make_vec("NCA/SubstrateAttack-v0", 2, **kwargs)
    env.reset(seed=1)
    batch.reset(seed=0)

    def has_effect(action):
        episodes = copy.deepcopy(env.episodes)
        env.apply_action(episodes, 0, action)
        return (episodes.worlds[0].genomes != env.world.genomes).any()

    mask = env.action_masks()
    assert mask.tolist() == [True, *map(has_effect, range(1, 17))]
    assert 2 < mask.sum() < 17
    np.testing.assert_array_equal(batch.action_masks()[1], mask)
    env.step(1)
    env.step(2)
    assert np.flatnonzero(env.action_masks()).tolist() == [0]


@pytest.mark.parametrize("make", [gym.make, lambda *args, **kwargs: BatchVecEnv(*args, 2, **kwargs)])
def test_maskable_ppo_selects_only_valid_actions(make):
    model = MaskablePPO("MlpPolicy", make("NCA/SubstrateAttack-v0", wounds=3), n_steps=16, batch_size=16, seed=0)
    actions = model.learn(16).rollout_buffer.actions
    assert np.count_nonzero(actions) == 3 * model.n_envs


def test_vector_env_is_independent_of_thread_count(monkeypatch):
    def run_rollout(available):
        monkeypatch.setattr(threads, "_get_max_threads", lambda: available)
        envs = gym.make_vec("NCA/Substrate-v1", 12)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        return [envs.step(envs.action_space.sample()) for _ in range(20)]

    assert data_equivalence(run_rollout(1), run_rollout(3), exact=True)


def test_run_parallel_prevents_nesting_and_propagates_errors(monkeypatch):
    monkeypatch.setattr(threads, "_get_max_threads", lambda: 2)
    barrier = threading.Barrier(2, timeout=30)
    nested = []

    def run_job(item):
        barrier.wait()
        nested.append(threads.choose_thread_count(10**6, 10**6))
        if threading.current_thread() is not caller:
            raise KeyError(item)

    caller = threading.current_thread()
    with pytest.raises(KeyError):
        threads.run_parallel(run_job, 2, 10**9)
    assert nested == [1, 1]
    assert threads.choose_thread_count(10**6, 10**6) == 2


@pytest.mark.parametrize(
    "kwargs",
    [{"budgets": []}, {"budgets": [0]}, {"budget": 4}, {"blight_speeds": (3, 2)}, {"observation": "rgb"}],
)
def test_steward_invalid_kwarg_raises(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        gym.make("NCA/Substrate-v1", **kwargs)
